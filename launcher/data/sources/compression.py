"""Compressed files. A file is taken as compressed by its first bytes, whatever its name says."""

import contextlib
import gzip
import io
import itertools
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

from typing_extensions import Buffer

from launcher.errors import InputError, first_line

COMPRESSED_ENDINGS = (".gz", ".bz2", ".zst", ".zstd", ".xz")
# By the name that pyarrow has for each codec.
SIGNATURES = {
    "gzip": (b"\x1f\x8b",),
    # "BZh" could begin a text, so the mark of the first block, or of the end, has to follow.
    "bz2": tuple(b"BZh%d%s" % (level, mark) for level in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P")),
    # pzstd begins with a frame that holds no data.
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),
    "xz": (b"\xfd7zXZ\0",),
}
SIGNATURE_BYTES = 10
PACKED_BYTES = 2**16


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn a failure to read, unpack or decode the file into an error that names it."""
    try:
        yield
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        hint = "Is it damaged, or cut short?"
        # pyarrow raises the same bare OSError, with no errno, for this as for damage. Only the hint depends on it.
        if "too much memory" in str(error):
            hint = "It was packed with a long window. Pack it anew: zstd -dc --long=31 FILE | zstd -o NEW.zst"
        raise InputError(f"Cannot read {path}: {first_line(error)}", hint) from None


def detect_compression(path: str) -> str | None:
    """The file's codec, or None if it is not compressed."""
    with reading(path), open(path, "rb") as file:
        start = file.read(SIGNATURE_BYTES)
    return next((codec for codec, signatures in SIGNATURES.items() if start.startswith(signatures)), None)


class _XzStreams(io.RawIOBase):
    """`lzma.open` ends without a word at the padding between two streams, and at a later one whose start is damaged."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._stream = lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view, content = memoryview(buffer), b""
        while not content:
            packed = b""
            if self._stream.eof:
                blocks = itertools.chain([self._stream.unused_data], iter(lambda: self._file.read(PACKED_BYTES), b""))
                packed = next(filter(None, (block.lstrip(b"\0") for block in blocks)), b"")
                if not packed:
                    return 0
                self._stream = lzma.LZMADecompressor()
            elif self._stream.needs_input and not (packed := self._file.read(PACKED_BYTES)):
                raise EOFError("it ends before its end mark")
            content = self._stream.decompress(packed, len(view))
        view[: len(content)] = content
        return len(content)


@contextlib.contextmanager
def open_unpacked(path: str, codec: str | None) -> Iterator[IO[bytes]]:
    """The file's content. If it is compressed, it can only be read from start to end."""
    with reading(path), open(path, "rb") as file:
        if codec is None:
            yield file
        elif codec == "gzip":  # pyarrow refuses the zeros with which tapes and some uploads pad a file.
            with gzip.open(file) as unzipped:
                yield cast(IO[bytes], unzipped)
        elif codec == "xz":  # pyarrow has no such codec.
            with io.BufferedReader(_XzStreams(file)) as stream:
                yield stream
        else:
            import pyarrow

            with pyarrow.CompressedInputStream(file, codec) as stream:
                yield stream


@contextlib.contextmanager
def open_seekable(path: str, codec: str | None) -> Iterator[IO[bytes]]:
    """The file's content, for a reader that jumps about. A compressed file is unpacked into a temporary one."""
    with open_unpacked(path, codec) as content:
        if codec is None:
            yield content
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(content, copy)
            copy.seek(0)
            yield copy
