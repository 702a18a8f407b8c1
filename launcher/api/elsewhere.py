"""Calling a function in another working directory, without changing that of this process and its threads."""

import logging
import logging.handlers
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from launcher.errors import LaunchError

Argument = TypeVar("Argument")
Result = TypeVar("Result")
# Without the first entry of the path, which is that directory and could shadow a module.
CHILD_CODE = f"import sys; del sys.path[0]; from {__name__} import serve; serve()"


def call_in_directory(directory: str, function: Callable[[Argument], Result], argument: Argument) -> Result:
    """Unless that is where we are, in a child process. Its result, its error and its log records all come back."""
    if os.path.samefile(directory, os.curdir):
        return function(argument)
    command = [sys.executable, "-c", CHILD_CODE]
    done = subprocess.run(command, input=pickle.dumps((function, argument)), cwd=directory, capture_output=True)
    if done.returncode:
        raise LaunchError(f"A process in {directory} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    result: Result
    result, error, records = pickle.loads(done.stdout)
    for record in records:
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)
    if error:
        raise error
    return result


def serve() -> None:
    """The child's side."""
    function, argument = pickle.load(sys.stdin.buffer)
    records: queue.Queue[logging.LogRecord] = queue.Queue()
    logger = logging.getLogger("launcher")
    logger.addHandler(logging.handlers.QueueHandler(records))
    logger.setLevel(logging.DEBUG)
    result, error = None, None
    try:
        result = function(argument)
    except (LaunchError, OSError) as raised:
        error = raised
    pickle.dump((result, error, list(records.queue)), sys.stdout.buffer)
