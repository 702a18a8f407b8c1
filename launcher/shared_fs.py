"""Seeing what another host has just written. NFS and FUSE remember sizes, times and missing names for a minute."""

import contextlib
import ctypes
import os
import tempfile
from pathlib import Path
from typing import BinaryIO

AT_EMPTY_PATH, AT_STATX_FORCE_SYNC = 0x1000, 0x2000
STATX_BASIC_STATS, STATX_BYTES = 0x7FF, 256

_statx = getattr(ctypes.CDLL(None), "statx", None)


def open_fresh(path: Path) -> BinaryIO:
    """For reading, as the server has it now."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        if not _turns_up(path):
            raise
        file = path.open("rb")
    if _statx:
        flags = AT_EMPTY_PATH | AT_STATX_FORCE_SYNC
        _statx(file.fileno(), b"", flags, STATX_BASIC_STATS, ctypes.create_string_buffer(STATX_BYTES))
    return file


def list_fresh(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        if not _turns_up(folder):
            raise
        return os.listdir(folder)


def _turns_up(path: Path) -> bool:
    """Whether a path that was not found exists after all. If so, it is found from now on."""
    try:
        # A listing is never answered from the memory of missing names, and it makes NFS forget them.
        if path == path.parent or path.name not in list_fresh(path.parent):
            return False
    except (FileNotFoundError, PermissionError):
        return False
    # FUSE looks a name up again only if it is to be created. A hard link to a folder never can be.
    with contextlib.suppress(OSError):
        os.link(path.parent, path)
    return True


def fresh_stat(path: Path) -> os.stat_result:
    with open_fresh(path) as file:
        return os.fstat(file.fileno())


def drop_cached_pages(descriptor: int) -> None:
    """The next read then comes from the disk or the server, if the file has been synced."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def file_system_time(folder: Path) -> float | None:
    """The time that a file changed there now would get. None where nothing can be written."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".now-") as probe:
            return os.fstat(probe.fileno()).st_mtime
    except OSError:
        return None


def changed_at(path: Path) -> float:
    """By the file system's clock. 0 if it is missing or cannot be read."""
    try:
        return fresh_stat(path).st_mtime
    except OSError:
        return 0.0


def age_of(path: Path) -> float | None:
    """Seconds since it was changed, with both times from the file system. None where nothing can be written."""
    changed = fresh_stat(path).st_mtime
    now = file_system_time(path.parent)
    return None if now is None else now - changed
