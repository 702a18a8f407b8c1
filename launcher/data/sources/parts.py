"""A part of a file that can be read independently of the others, and its text."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING

from launcher.config.dataset import DataSource
from launcher.config.encodings import UNICODE, describe_guess
from launcher.data.sources.compression import open_unpacked
from launcher.data.sources.records import MAX_RECORD_CHARS
from launcher.errors import InputError
from launcher.strenum import StrEnum

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# A part's first and last byte are in the names of its shards, so other cuts would orphan every cache.
PARTS_PER_FILE = 32
SMALLEST_PART, LARGEST_PART = 2**20, 2**28
# In these the byte 0x0A is always a line's end, and no state carries over it. Not so in UTF-16 or ISO-2022.
LINE_SAFE_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "gb18030")
# As safe. But where data_encoding names one of these, caches hold the file as one part.
LINE_SAFE_IF_DETECTED = ("cp949", "cp932", "euc_jis_2004", "big5hkscs")
# At least as much as the encoding was detected from, so that a character beyond ASCII is among them.
GUESS_SHOWN_WITHIN_CHARS = 2**22
MAX_BLANK_LINES = 2**20


class FileFormat(StrEnum):
    """Each has a row in `readers.FORMATS`."""

    JSON_LINES = "JSON Lines"
    JSON = "JSON"
    TEXT = "text"
    CSV = "CSV"
    PARQUET = "Parquet"
    ARROW = "Arrow"


@dataclass(frozen=True)
class FilePart:
    path: str
    format: FileFormat
    start: int
    end: int
    """In bytes; for Parquet, in row groups."""
    size: int
    """Its bytes on the disk, by which the work is shared and its progress shown."""
    compression: str | None = None
    encoding: str | None = None
    """None for a binary format."""


def keep_whole(whole: FilePart, source: DataSource) -> list[FilePart]:
    """For a format in which only reading from the start tells where a record begins."""
    return [whole]


def split_at_lines(whole: FilePart, source: DataSource) -> list[FilePart]:
    """The cuts depend on the file alone, so that every node and every launch finds the same shards."""
    is_detected = not source.options.data_encoding
    line_safe = whole.encoding in LINE_SAFE_ENCODINGS or (is_detected and whole.encoding in LINE_SAFE_IF_DETECTED)
    if whole.compression or not line_safe:
        return [whole]
    part_bytes = min(max(whole.size // PARTS_PER_FILE, SMALLEST_PART), LARGEST_PART)
    starts = [0]
    with open_unpacked(whole.path, None) as file:
        while starts[-1] + part_bytes < whole.size:
            file.seek(starts[-1] + part_bytes)
            rest_of_line = file.readline(4 * MAX_RECORD_CHARS)
            if not rest_of_line.endswith(b"\n") or file.tell() >= whole.size:
                break
            starts.append(file.tell())
    ends = [*starts[1:], whole.size]
    return [replace(whole, start=start, end=end, size=end - start) for start, end in zip(starts, ends, strict=True)]


class _ByteRange(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        file.seek(start)
        self.file = file
        self.left = end - start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        chunk = self.file.read(min(len(view), self.left))
        view[: len(chunk)] = chunk
        self.left -= len(chunk)
        return len(chunk)


@contextlib.contextmanager
def open_text(part: FilePart) -> Iterator[IO[str]]:
    """Every line end reads as `\\n`. Undecodable bytes become surrogates, which spoil only their own record."""
    with open_unpacked(part.path, part.compression) as file:
        content = file if part.compression else io.BufferedReader(_ByteRange(file, part.start, part.end), 2**16)
        yield io.TextIOWrapper(content, part.encoding, "surrogateescape")


def numbered_lines(part: FilePart) -> Iterator[tuple[int, str]]:
    """The part's lines with their ends, counted from 1 at the start of the part."""
    with open_text(part) as text:
        lines = iter(lambda: text.readline(MAX_RECORD_CHARS + 1), "")
        blank_lines = blank_chars = 0
        for number, line in enumerate(lines, 1):
            if line.isspace():
                blank_lines += 1
                blank_chars += len(line)
                if blank_lines > MAX_BLANK_LINES or blank_chars > MAX_RECORD_CHARS:
                    raise too_blank(part, number - blank_lines + 1)
            else:
                blank_lines = blank_chars = 0
            if len(line) > MAX_RECORD_CHARS:
                raise too_large(part, number)
            # Files that were joined with cat keep their byte-order marks.
            yield number, line.lstrip("\ufeff")


def describe_encoding(first_part: FilePart, source: DataSource) -> str | None:
    """If the file's encoding was detected, and is not Unicode: which it is, and the first line that it affects."""
    path, encoding = first_part.path, first_part.encoding
    if source.options.data_encoding or encoding is None or encoding in UNICODE:
        return None
    with open_unpacked(path, first_part.compression) as file:
        text = io.TextIOWrapper(file, encoding, "replace").read(GUESS_SHOWN_WITHIN_CHARS)
    return describe_guess(path, encoding, text)


def locate(part: FilePart, line: int) -> str:
    """`file:line`. The lines before a part are counted only here, when there is an error to report."""
    if part.encoding is None:
        return f"{part.path}, row {line}"
    with open(part.path, "rb") as file:
        before = _ByteRange(file, 0, part.start)
        lines_before = sum(block.count(b"\n") for block in iter(lambda: before.read(2**22), b""))
    return f"{part.path}:{lines_before + line}"


def too_blank(part: FilePart, line: int) -> InputError:
    limits = f"{MAX_BLANK_LINES:,} lines or {MAX_RECORD_CHARS:,} characters"
    return InputError(
        f"{locate(part, line)}: white space goes on for over {limits}.", "Is it the right file? If so, remove that."
    )


def too_large(part: FilePart, line: int) -> InputError:
    return InputError(
        f"{locate(part, line)}: a record is over the limit of {MAX_RECORD_CHARS:,} characters.",
        "Split it. For text, --text_unit line or paragraph does; in JSON or CSV, look for an unclosed quote.",
    )
