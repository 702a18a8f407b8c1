"""A request to stop is a file that every node watches. No process is ever signalled by a stored id."""

import contextlib
import os

from launcher.runs.paths import RunPaths
from launcher.storage import write_text

USER, NOW = "user", "now"
"""Reasons besides the names of signals: `fmlaunch stop`, and `stop --now` or a second Ctrl-C."""
# A later request replaces an earlier one only if it is more final: what a user stopped is not requeued.
FINALITY = {"TERM": 1, "USR1": 2, "INT": 3, USER: 3, NOW: 4}


def request_stop(paths: RunPaths, reason: str) -> None:
    write_text(paths.stop_request, f"{reason} {os.urandom(4).hex()}\n", durable=False)


def read_request(paths: RunPaths) -> str:
    with contextlib.suppress(OSError):
        return paths.stop_request.read_text()
    return ""


def more_final(one: str, other: str) -> str:
    return max(one, other, key=lambda reason: FINALITY.get(reason, 0))
