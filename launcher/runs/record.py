"""What each launch leaves in the log folder: its settings, command, versions and git state; and events."""

import os
import platform
import socket
import subprocess
import time
from typing import Any

import launcher
from launcher.config.settings import Settings
from launcher.errors import InputError
from launcher.runs.paths import RunPaths
from launcher.storage import Json, append_line, read_json, read_lines, write_json

RECORDED_PACKAGES = ("torch", "transformers", "tokenizers", "numpy")


def make_folders(paths: RunPaths) -> None:
    try:
        for folder in (paths.control, paths.logs / "launches"):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {paths.logs}: {error.strerror}.", "Choose another --work_dir.") from None


def record_launch(paths: RunPaths, settings: Settings, plan: Json) -> None:
    """`plan` is what a dry run would print. Of the environment it holds only what fmlaunch sets."""
    record = {
        **plan,
        "given": settings.to_stored().to_json(),
        "directory": os.getcwd(),
        "host": socket.gethostname(),
        "time": time.time(),
        "versions": _versions(),
        "git": _git_state(),
    }
    write_json(paths.logs / "launches" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.json", record)
    write_json(paths.record, record)


def restore_record(paths: RunPaths) -> bool:
    """After a refusal: makes the last launch that trained the run's record again. Returns whether that changed it."""
    starts = [event["time"] for event in read_lines(paths.trainer_events) if event["event"] == "started"]
    launches = filter(None, map(read_json, (paths.logs / "launches").glob("*.json")))
    earlier = [launch for launch in launches if starts and launch["time"] <= starts[-1]]
    record = max(earlier, key=lambda launch: launch["time"], default=None)
    if not record or record == read_json(paths.record):
        return False
    write_json(paths.record, record)
    return True


def read_record(paths: RunPaths) -> Json:
    record = read_json(paths.record)
    if not record or "given" not in record:
        raise InputError(f"{paths.record} is damaged.", f"Copy the newest file of {paths.logs}/launches over it.")
    return record


def add_event(paths: RunPaths, event: str, **details: Any) -> Json:
    line = {"event": event, "time": time.time(), **details}
    append_line(paths.events, line)
    return line


def read_events(paths: RunPaths) -> list[Json]:
    return list(read_lines(paths.events))


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"fmlaunch": launcher.__version__, "python": platform.python_version()}
    for name in RECORDED_PACKAGES:
        versions.update((name, found.version) for found in metadata.distributions(name=name))
    return versions


def _git_state() -> Json | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=2).decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None
    head = dict(line.split(" ", 2)[1:] for line in lines.splitlines() if line.startswith("# branch."))
    dirty = any(not line.startswith("#") for line in lines.splitlines())
    return {"commit": head.get("branch.oid"), "branch": head.get("branch.head"), "dirty": dirty}
