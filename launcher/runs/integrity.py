"""Whether a folder's files are still those that were written. Only a file that can be read is ever called damaged."""

import zlib
from collections.abc import Callable
from pathlib import Path

from launcher.retry import retrying
from launcher.runs.manifest import FileChecksums
from launcher.shared_fs import drop_cached_pages, fresh_stat, open_fresh

READ_BYTES = 2**23


def size_and_checksum(
    path: Path, from_disk: bool = False, on_block: Callable[[], None] | None = None
) -> tuple[int, int]:
    """`from_disk` passes over this machine's cache of the file. Raises StorageError if it cannot be read."""

    def read() -> tuple[int, int]:
        checksum = 0
        with open_fresh(path) as file:
            if from_disk:
                drop_cached_pages(file.fileno())
            while block := file.read(READ_BYTES):
                checksum = zlib.crc32(block, checksum)
                if on_block:
                    on_block()
            return file.tell(), checksum

    return retrying(read, f"read {path}")


def size_damage(folder: Path, files: FileChecksums) -> str | None:
    """A quick look: what is wrong with the first of `files` that is missing or has another size."""
    return next(filter(None, (_size_damage(folder, name, size) for name, (size, _) in files.items())), None)


def checksum_damage(
    folder: Path, files: FileChecksums, on_block: Callable[[], None] | None = None, from_disk: bool = False
) -> dict[str, str]:
    """What is wrong with each of `files` that is damaged, by its name."""
    problems = {}
    for name, expected in files.items():
        problem = _size_damage(folder, name, expected[0])
        # It may have been the read that went wrong, so a mismatch is read again.
        reads = (size_and_checksum(folder / name, passing_cache, on_block) for passing_cache in (from_disk, True))
        if problem or expected not in reads:
            problems[name] = problem or f"{name} fails its checksum"
    return problems


def _size_damage(folder: Path, name: str, size: int) -> str | None:
    try:
        found = retrying(lambda: fresh_stat(folder / name).st_size, f"read {folder / name}")
    except OSError:
        return f"{name} is missing"
    return None if found == size else f"{name} has {found} bytes, not {size}"
