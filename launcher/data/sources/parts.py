"""A file cut into parts that can be read independently, and the text of one part."""

import codecs
import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from launcher.config.dataset import DataSource
from launcher.config.encodings import describe_guess, detect_encoding
from launcher.console import warn
from launcher.data.sources.files import FORMATS, suffix_of
from launcher.errors import InputError, first_line

MAX_RECORD_CHARS = 2**24
"""Five times War and Peace. Tokenising takes about a hundred times a record's size in memory."""
SNIFF_BYTES = 2**20
SMALLEST_PART, LARGEST_PART = 2**20, 2**28
# zip, zstd, xz and bzip2.
ARCHIVES = (b"PK\3\4", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY")
LINE_SAFE_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "gb18030")


@dataclass(frozen=True)
class Part:
    path: str
    format: str
    """lines (of JSON), json, text, csv, parquet or arrow."""
    start: int
    end: int
    """Bytes; or, for Parquet, row groups."""
    size: int
    encoding: str = ""
    gzipped: bool = False


@dataclass(frozen=True)
class Broken:
    """A record that cannot be used. The user may allow some to be skipped."""

    reason: str


Item = tuple[int, Any]
"""A line number within its part, and the record there or a `Broken`."""


def too_large(part: Part, line: int) -> InputError:
    return InputError(
        f"{locate(part, line)}: a record is over the limit of {MAX_RECORD_CHARS:,} characters.",
        "Split it. For text, --text_unit line or paragraph does; in JSON or CSV, look for an unclosed quote.",
    )


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}", "Is it damaged, or cut short?") from None


def split_file(path: str, source: DataSource) -> list[Part]:
    with reading(path), open(path, "rb") as file:
        size, sample = os.fstat(file.fileno()).st_size, file.read(SNIFF_BYTES)
        if gzipped := sample.startswith(b"\x1f\x8b"):
            with gzip.open(path) as unpacked:
                sample = unpacked.read(SNIFF_BYTES)
        kind = "parquet" if sample.startswith(b"PAR1\x15") else FORMATS.get(suffix_of(path))
        whole = Part(path, kind or "text", 0, size, size, gzipped=gzipped)
        if kind in ("parquet", "arrow"):
            from launcher.data.sources.arrow import split_columnar

            return split_columnar(whole)
        encoding = "latin-1" if sample.startswith(ARCHIVES) else _encoding(path, sample, source)
        text = sample.decode(encoding, "replace").lstrip("\ufeff \t\r\n")
        if "\0" in text[:64] or sample.startswith(ARCHIVES):
            raise InputError(f"{path} is not a text file.", f"Unpack or convert it to one of {' '.join(FORMATS)}.")
        if kind == "json" or (not kind and text.startswith(('{"', "[{"))):
            kind = "lines" if _is_json_lines(path, text) else "json"
        whole = replace(whole, format=kind or "text", encoding=encoding)
        by_line = whole.format == "lines" or (whole.format == "text" and source.options.text_unit == "line")
        if gzipped or not by_line or encoding not in LINE_SAFE_ENCODINGS:
            return [whole]
        cuts = _line_starts(file, size)
    return [
        replace(whole, start=start, end=end, size=end - start)
        for start, end in zip(cuts, [*cuts[1:], size], strict=True)
    ]


def _encoding(path: str, sample: bytes, source: DataSource) -> str:
    try:
        encoding = (
            codecs.lookup(source.options.data_encoding).name
            if source.options.data_encoding
            else detect_encoding(sample)
        )
        b"text".decode(encoding or "utf-8", "replace")
    except LookupError:
        raise InputError(
            f"data_encoding cannot be {source.options.data_encoding!r}.", "It takes such as utf-8 or gbk."
        ) from None
    if not encoding:
        raise InputError(f"{path} is not UTF-8, and its encoding is unclear.", "Name it with --data_encoding.")
    guess = None if source.options.data_encoding else describe_guess(path, encoding, sample.decode(encoding, "replace"))
    if guess:
        warn(f"{guess} If that is wrong, name its encoding with --data_encoding.")
    return encoding


def _is_json_lines(path: str, text: str) -> bool:
    first, _, rest = text.replace("\r", "\n").partition("\n")
    if suffix_of(path) in (".jsonl", ".ndjson"):
        return first.strip() != "{" and not text.startswith("[")
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")


def _line_starts(file: IO[bytes], size: int) -> list[int]:
    # The cuts depend on the file alone, so that every node and every launch finds the same shards.
    step = min(max(size // 32, SMALLEST_PART), LARGEST_PART)
    cuts = [0]
    while cuts[-1] + step < size:
        file.seek(cuts[-1] + step)
        if not file.readline(4 * MAX_RECORD_CHARS).endswith(b"\n") or file.tell() >= size:
            break
        cuts.append(file.tell())
    return cuts


class _Range(io.RawIOBase):
    def __init__(self, file: IO[bytes], part: Part) -> None:
        self.file, self.left = file, part.end - part.start
        file.seek(part.start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self.file.read(min(len(buffer), self.left))
        buffer[: len(chunk)] = chunk
        self.left -= len(chunk)
        return len(chunk)


@contextlib.contextmanager
def open_text(part: Part) -> Iterator[IO[str]]:
    """Every line end reads as `\\n`. Undecodable bytes become surrogates, which spoil only their own record."""
    with reading(part.path), open(part.path, "rb") as file:
        raw = gzip.GzipFile(fileobj=file) if part.gzipped else io.BufferedReader(_Range(file, part), 2**16)
        yield io.TextIOWrapper(raw, part.encoding, "surrogateescape")


def numbered_lines(part: Part) -> Iterator[tuple[int, str]]:
    with open_text(part) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise too_large(part, number)
            # Files that were joined with cat keep their byte-order marks.
            yield number, line.lstrip("\ufeff")


def locate(part: Part, line: int) -> str:
    """`file:line`. The lines before a part are counted only here, when there is an error to report."""
    if part.format in ("parquet", "arrow"):
        return f"{part.path}, row {line}"
    with open(part.path, "rb") as file:
        before = _Range(file, replace(part, start=0, end=part.start))
        line += sum(block.count(b"\n") for block in iter(lambda: before.read(2**22), b""))
    return f"{part.path}:{line}"
