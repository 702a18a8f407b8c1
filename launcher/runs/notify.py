"""Running the user's `on_event` command."""

import json
import shlex
import subprocess
import threading
import time

from launcher.console import warn
from launcher.runs.paths import RunPaths
from launcher.storage import Json

TIMEOUT_S = 30
NAMES = {"finished": "finish", "failed": "failure", "stopped": "stop"}


def notify(command: str, paths: RunPaths, ended: Json) -> None:
    """In the background, so that it delays no restart; the process waits for it before it exits."""
    if command:
        name = "restart" if ended.get("next") else NAMES[ended["outcome"]]
        event = {
            "event": name,
            "run_id": paths.run_id,
            "time": time.time(),
            "logs": str(paths.absolute().logs),
        }
        threading.Thread(target=_run, args=[command, event | ended]).start()


def _run(command: str, event: Json) -> None:
    try:
        text = json.dumps(event).encode() + b"\n"
        subprocess.run(shlex.split(command), input=text, stdout=2, timeout=TIMEOUT_S, check=True)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        warn(f"on_event failed: {error}")
