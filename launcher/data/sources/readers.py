"""The table of file formats, and which of them a file is in.

To add a format: name it in `FileFormat`, write its reader in a module beside this one, and give it a row in `FORMATS`.
Every dry run imports this module, so a reader imports its library inside its functions.
"""

import codecs
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from launcher.config.dataset import DataSource
from launcher.config.encodings import detect_encoding
from launcher.data.sources.arrow import PARQUET_SIGNATURE, read_arrow, read_parquet, split_parquet
from launcher.data.sources.compression import COMPRESSED_ENDINGS, detect_compression, open_unpacked
from launcher.data.sources.csv import read_csv
from launcher.data.sources.json import read_json, read_json_lines
from launcher.data.sources.parts import FileFormat, FilePart, keep_whole, split_at_lines
from launcher.data.sources.records import NumberedRecord
from launcher.data.sources.text import read_text, split_text
from launcher.errors import InputError


@dataclass(frozen=True)
class FormatReader:
    endings: tuple[str, ...]
    read: Callable[[FilePart, DataSource], Iterator[NumberedRecord]]
    split: Callable[[FilePart, DataSource], list[FilePart]] = keep_whole
    """Cuts a whole file into parts, for several processes to read."""
    is_text: bool = True
    """Whether the file has an encoding."""


FORMATS = {
    FileFormat.JSON_LINES: FormatReader((".jsonl", ".ndjson"), read_json_lines, split_at_lines),
    FileFormat.JSON: FormatReader((".json",), read_json),
    FileFormat.TEXT: FormatReader((".txt", ".text"), read_text, split_text),
    FileFormat.CSV: FormatReader((".csv", ".tsv"), read_csv),
    FileFormat.PARQUET: FormatReader((".parquet",), read_parquet, split_parquet, is_text=False),
    FileFormat.ARROW: FormatReader((".arrow",), read_arrow, is_text=False),
}
FORMAT_BY_ENDING = {ending: format for format, reader in FORMATS.items() for ending in reader.endings}
SAMPLE_BYTES = 2**20


def format_ending(path: str) -> str:
    """The ending that names the format: `.jsonl` for both `a.jsonl` and `a.JSONL.gz`."""
    stem, ending = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if ending in COMPRESSED_ENDINGS else ending


def split_file(path: str, source: DataSource) -> list[FilePart]:
    """The file's parts, in order. Raises if it is in no format of ours."""
    whole = inspect_file(path, source)
    return FORMATS[whole.format].split(whole, source)


def read_records(part: FilePart, source: DataSource) -> Iterator[NumberedRecord]:
    """The part's records in order, read as they are asked for."""
    return FORMATS[part.format].read(part, source)


def inspect_file(path: str, source: DataSource) -> FilePart:
    """The whole file as one part, with the compression, encoding and format that its name and its start show."""
    compression = detect_compression(path)
    with open_unpacked(path, compression) as file:
        sample = file.read(SAMPLE_BYTES)
        size = os.path.getsize(path)
    format = FileFormat.PARQUET if sample.startswith(PARQUET_SIGNATURE) else FORMAT_BY_ENDING.get(format_ending(path))
    encoding = None
    if format is None or FORMATS[format].is_text:
        encoding = _encoding_of(path, sample, source.options.data_encoding)
        format = _text_format(format, sample.decode(encoding, "replace"))
    return FilePart(path, format, start=0, end=size, size=size, compression=compression, encoding=encoding)


def _encoding_of(path: str, sample: bytes, data_encoding: str) -> str:
    encoding = _codec_name(data_encoding) if data_encoding else detect_encoding(sample)
    # A data_encoding that was meant for the other files must not let an archive or a workbook through.
    if encoding is None or "\0" in sample[:256].decode(encoding, "replace")[:64]:
        raise InputError(
            f"{path} is not a text file.",
            f"Unpack or convert it to one of {' '.join(FORMAT_BY_ENDING)}. "
            "If it is text, name its encoding with --data_encoding, such as utf-8.",
        )
    return encoding


def _codec_name(data_encoding: str) -> str:
    try:
        b"text".decode(data_encoding, "replace")  # Unlike the look-up, this refuses such codecs as base64.
    except LookupError:
        raise InputError(f"data_encoding cannot be {data_encoding!r}.", "It takes such as utf-8 or gbk.") from None
    return codecs.lookup(data_encoding).name


def _text_format(by_ending: FileFormat | None, text: str) -> FileFormat:
    """JSON and JSON Lines are often saved under each other's ending, or under none, so their start decides."""
    text = text.lstrip("\ufeff \t\r\n")
    if by_ending is None and not text.startswith(('{"', "[{")):
        return FileFormat.TEXT
    if by_ending is not None and by_ending not in (FileFormat.JSON, FileFormat.JSON_LINES):
        return by_ending
    first_line, _, rest = text.replace("\r", "\n").partition("\n")
    first_line = first_line.rstrip()
    if by_ending is FileFormat.JSON_LINES:
        is_by_line = first_line != "{" and not first_line.startswith("[")
    else:
        is_by_line = first_line.startswith("{") and first_line.endswith("}") and rest.lstrip().startswith("{")
    return FileFormat.JSON_LINES if is_by_line else FileFormat.JSON
