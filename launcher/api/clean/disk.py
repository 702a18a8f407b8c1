"""Sizes, and the things that could go. No link is ever followed."""

import contextlib
import os
from pathlib import Path

from launcher.storage import Record


class Removable(Record):
    path: str
    bytes: int
    reason: str
    run_id: str | None = None


def disk_bytes(path: Path) -> int:
    """What it takes on the disk; 0 for what has just gone."""
    total = 0
    with contextlib.suppress(OSError):
        total = path.lstat().st_blocks * 512
        if not path.is_symlink() and path.is_dir():
            total += sum(map(disk_bytes, path.iterdir()))
    return total


def entries_of(folder: Path) -> list[Path]:
    """Empty if there is no such folder."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_behind_link(path: Path, work_dir: str) -> bool:
    """Whether it, or a folder between it and the work folder, is one."""
    return os.path.realpath(path) != os.path.join(os.path.realpath(work_dir), os.path.relpath(path, work_dir))
