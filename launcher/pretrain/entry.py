"""Starting and ending a worker process. It reports before the slow imports, so that it is watched from the start."""

import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Callable

from launcher import console, progress
from launcher.config.trainer_args import parse_trainer_args
from launcher.errors import LaunchError
from launcher.process import die_with_parent

logger = logging.getLogger(__name__)


def main(args: list[str]) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    is_tool = args and not args[0].startswith("-")
    return reporting_errors(lambda: _use_tool(args) if is_tool else _train(args))


def reporting_errors(work: Callable[[], None]) -> int:
    """Returns the exit status, having told the supervisor of any error that has a plain cause."""
    console.attach(tag_levels=progress.CONTROL_VARIABLE in os.environ)
    try:
        work()
    except LaunchError as error:
        account = {"kind": error.kind, "cause": error.message, "hint": error.hint, "retry": error.retryable}
        logger.error(str(error))
        progress.report(phase=progress.FAILED, error=account)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _use_tool(args: list[str]) -> None:
    from launcher.pretrain.tools.main import run_tool

    run_tool(args[0], json.loads(args[1]))


def _train(args: list[str]) -> None:
    die_with_parent()
    progress.report(phase=progress.STARTING)
    entry = parse_trainer_args(args)
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.path.abspath(os.path.join(entry.paths.cache_dir, "compile")))
    # The imports make millions of objects that never die; collecting among them costs a tenth of the start.
    gc.disable()
    from launcher.pretrain.build import run

    gc.freeze()
    gc.enable()
    run(entry)
    progress.report(phase=progress.DONE)
    # All is on disk. Tearing torch down takes a second, and can abort in gloo's destructors.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
