"""Running the user's `on_event` command."""

import dataclasses
import json
import logging
import shlex
import subprocess
import threading
import time
from collections.abc import Mapping

from launcher.runs.events import Alert, Ended, RunState
from launcher.runs.paths import RunPaths

logger = logging.getLogger(__name__)

TIMEOUT_S = 30
STDERR = 2
EVENT_NAMES = {RunState.FINISHED: "finish", RunState.FAILED: "failure", RunState.STOPPED: "stop"}


def notify(command: str, paths: RunPaths, ended: Ended) -> None:
    fields = ended.model_dump(include={"outcome", "next", "step", "diagnosis"})
    _send(command, paths, "restart" if ended.next else EVENT_NAMES[ended.outcome], fields)


def notify_of_alert(command: str, paths: RunPaths, alert: Alert) -> None:
    fields = {"outcome": RunState.RUNNING, "next": None, "step": alert.step}
    _send(command, paths, alert.diagnosis.kind, fields | {"diagnosis": dataclasses.asdict(alert.diagnosis)})


def _send(command: str, paths: RunPaths, event: str, fields: Mapping[str, object]) -> None:
    """In the background, so that it delays no restart; the process waits for it before it exits."""
    if command:
        message = {"event": event, "run_id": paths.run_id, "time": time.time(), "logs": str(paths.absolute().logs)}
        threading.Thread(target=_run, args=[command, json.dumps({**message, **fields})]).start()


def _run(command: str, line: str) -> None:
    try:
        subprocess.run(shlex.split(command), input=f"{line}\n".encode(), stdout=STDERR, timeout=TIMEOUT_S, check=True)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        logger.warning(f"on_event failed: {error}")
