"""A little room that node 0 keeps on the disk, so that a run can still record that the disk is full."""

import contextlib
import os

from launcher.runs.paths import RunPaths

RESERVE_BYTES = 2**17


def keep_reserve(paths: RunPaths) -> None:
    with contextlib.suppress(OSError):
        paths.reserve.write_bytes(os.urandom(RESERVE_BYTES))  # Zeros would take no room where files are compressed.


def release_reserve(paths: RunPaths) -> None:
    with contextlib.suppress(OSError):
        paths.reserve.unlink()
