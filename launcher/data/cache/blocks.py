"""The cache's binary files: a payload, and after it a CRC-32 for each of its blocks, checked whenever that is read."""

import contextlib
import functools
import os
import threading
import zlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from typing_extensions import Buffer

from launcher.errors import FailureKind, LaunchError
from launcher.retry import StorageError, retrying
from launcher.shared_fs import drop_cached_pages, open_fresh

# Small, since a row's pieces are short and lie anywhere.
BLOCK_BYTES = 4096
CHECKSUM = np.dtype("<u4")
SCAN_BYTES = 2**23
# For all sources together, and far below the usual limit of 1,024.
OPEN_FILES = 128


class CacheError(LaunchError):
    """A file of the cache is damaged, gone or unreadable. The next start makes good what it can."""

    def __init__(
        self, message: str, hint: str = "", kind: FailureKind | None = None, retryable: bool = True, path: str = ""
    ) -> None:
        """`path` is that of a file that is damaged."""
        super().__init__(message, hint, kind or FailureKind.DAMAGE, retryable)
        self.path = path


def table_bytes(payload_bytes: int) -> int:
    return -(-payload_bytes // BLOCK_BYTES) * CHECKSUM.itemsize


class BlockWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._checksums = array("I")
        self._rest = b""

    def write(self, data: Buffer) -> None:
        self._file.write(data)
        content = self._rest + bytes(data)
        whole = len(content) - len(content) % BLOCK_BYTES
        self._checksums.extend(_checksums(memoryview(content)[:whole], len(self._checksums)))
        self._rest = content[whole:]

    def finish(self) -> None:
        self._checksums.extend(_checksums(memoryview(self._rest), len(self._checksums)))
        self._file.write(np.array(self._checksums, CHECKSUM).tobytes())


def _checksums(blocks: memoryview, first_number: int) -> list[int]:
    """Each starts from its block's number, so that a block in the wrong place fails too."""
    starts = range(0, len(blocks), BLOCK_BYTES)
    return [zlib.crc32(blocks[at : at + BLOCK_BYTES], number) for number, at in enumerate(starts, first_number)]


@dataclass(frozen=True, eq=False)
class BlockFile:
    """Reads with pread: unlike a mapping it adds nothing to the process's memory, and fails with an error."""

    path: Path
    payload_bytes: int | None
    """None for a file of version 1, which has no checksums."""

    def read(self, offset: int, size: int) -> bytes:
        """Safe in any thread. Raises CacheError."""
        try:
            # It may have been the read that went wrong, or the file may have been made again since it was opened.
            for reopen in (False, True):
                content = retrying(functools.partial(self._read, offset, size, reopen), f"read {self.path}")
                if content is not None:
                    return content
        except OSError:
            raise CacheError(f"The token cache's {self.path} is gone.", "The next start makes it again.") from None
        except StorageError as error:
            raise CacheError(error.message, error.hint, error.kind, error.retryable) from None
        problem = f"The token cache's {self.path} is damaged."
        raise CacheError(problem, "The next start makes it again.", path=str(self.path))

    def is_damaged(self, on_chunk: Callable[[], None] = lambda: None) -> bool:
        """Reads all of it. Raises CacheError if it is gone or unreadable."""
        size = self.payload_bytes or 0
        self.close()
        try:
            for offset in range(0, size, SCAN_BYTES):
                self.read(offset, min(SCAN_BYTES, size - offset))
                on_chunk()
        except CacheError as error:
            if not error.path:
                raise
            return True
        return False

    def close(self) -> None:
        _descriptors.forget(self)

    def _read(self, offset: int, size: int, reopen: bool) -> bytes | None:
        """None if it is not what was written."""
        if reopen:
            self.close()
        file = _descriptors.open(self)
        try:
            if reopen:
                drop_cached_pages(file.descriptor)
            return self._checked(file.descriptor, offset, size)
        except OSError:
            self.close()  # On NFS a descriptor goes stale for good.
            raise

    def _checked(self, descriptor: int, offset: int, size: int) -> bytes | None:
        if self.payload_bytes is None:
            content = os.pread(descriptor, size, offset)
            return content if len(content) == size else None
        first, end = offset // BLOCK_BYTES, -(-(offset + size) // BLOCK_BYTES)
        start = first * BLOCK_BYTES
        blocks = os.pread(descriptor, max(0, min(end * BLOCK_BYTES, self.payload_bytes) - start), start)
        table = os.pread(descriptor, (end - first) * CHECKSUM.itemsize, self.payload_bytes + first * CHECKSUM.itemsize)
        content = blocks[offset - start : offset - start + size]
        is_same = np.array(_checksums(memoryview(blocks), first), CHECKSUM).tobytes() == table
        return content if is_same and len(content) == size else None


@dataclass
class _OpenFile:
    """Closed only once no thread is reading from it."""

    descriptor: int

    # `os` may be gone by the time that the interpreter's exit calls this.
    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


class _Descriptors:
    """The files that were opened last. By reader, since a later one may find another file under the same path."""

    def __init__(self) -> None:
        self._files: dict[BlockFile, _OpenFile] = {}
        self._lock = threading.Lock()

    def open(self, reader: BlockFile) -> _OpenFile:
        file = self._files.get(reader)
        if file is None:
            with open_fresh(reader.path) as opened:
                file = _OpenFile(os.dup(opened.fileno()))
            with self._lock:
                if len(self._files) >= OPEN_FILES:
                    del self._files[next(iter(self._files))]
                self._files[reader] = file
        return file

    def forget(self, reader: BlockFile) -> None:
        with self._lock, contextlib.suppress(KeyError):
            del self._files[reader]


_descriptors = _Descriptors()
