"""Running the user's `on_event` command."""

import json
import logging
import shlex
import subprocess
import threading
import time

from launcher.runs.events import Ended, RunState
from launcher.runs.paths import RunPaths

logger = logging.getLogger(__name__)

TIMEOUT_S = 30
STDERR = 2
EVENT_NAMES = {RunState.FINISHED: "finish", RunState.FAILED: "failure", RunState.STOPPED: "stop"}


def notify(command: str, paths: RunPaths, ended: Ended) -> None:
    """In the background, so that it delays no restart; the process waits for it before it exits."""
    if not command:
        return
    message = {
        "event": "restart" if ended.next else EVENT_NAMES[ended.outcome],
        "run_id": paths.run_id,
        "time": time.time(),
        "logs": str(paths.absolute().logs),
        **ended.model_dump(include={"outcome", "next", "step", "diagnosis"}),
    }
    threading.Thread(target=_run, args=[command, json.dumps(message)]).start()


def _run(command: str, line: str) -> None:
    try:
        subprocess.run(shlex.split(command), input=f"{line}\n".encode(), stdout=STDERR, timeout=TIMEOUT_S, check=True)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        logger.warning(f"on_event failed: {error}")
