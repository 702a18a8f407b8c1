"""The table of file formats, and which of them a file is in.

To add a format: name it in `FileFormat`, write its reader in a module beside this one, and give it a row in `FORMATS`.
Every dry run imports this module, so a reader imports its library inside its functions.
"""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from launcher.config.dataset import DataSource
from launcher.config.encodings import detect_content, first_non_ascii
from launcher.data.sources.arrow import ARROW_FILE_SIGNATURE, PARQUET_SIGNATURE, read_arrow, read_parquet, split_parquet
from launcher.data.sources.binary import is_text, not_text, refuse_lfs_pointer, starts_with_nuls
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
FORMAT_BY_SIGNATURE = {PARQUET_SIGNATURE: FileFormat.PARQUET, ARROW_FILE_SIGNATURE + b"\0\0": FileFormat.ARROW}
# What Hadoop, Spark and Hive call the files of their output, which may have no ending.
PART_NAME = r"^(part-([mr]-)?\d{5}(-[0-9a-f-]+)?(\.c\d{3})?|\d{6}_\d)"
DATA_NAME = re.compile(
    rf"({'|'.join(map(re.escape, FORMAT_BY_ENDING))}|{PART_NAME})({'|'.join(map(re.escape, COMPRESSED_ENDINGS))})?$"
)


def format_ending(path: str) -> str:
    """The ending that names the format: `.jsonl` for both `a.jsonl` and `a.JSONL.gz`."""
    stem, ending = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if ending in COMPRESSED_ENDINGS else ending


def has_data_name(path: str) -> bool:
    """Whether a file of this name is read when it lies in a folder."""
    return DATA_NAME.search(path.rpartition("/")[2].lower()) is not None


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
    refuse_lfs_pointer(path, sample)
    by_signature = (format for signature, format in FORMAT_BY_SIGNATURE.items() if sample.startswith(signature))
    format = next(by_signature, FORMAT_BY_ENDING.get(format_ending(path)))
    encoding = None
    if format is None or FORMATS[format].is_text:
        encoding = _encoding_of(path, sample, source.options.data_encoding)
        format = _text_format(format, sample.decode(encoding, "replace"))
    return FilePart(path, format, start=0, end=size, size=size, compression=compression, encoding=encoding)


def is_json_named_as_text(path: str) -> bool:
    """By its first line. Someone may mean to train on JSON as it stands, so this decides nothing."""
    if FORMAT_BY_ENDING.get(format_ending(path)) is not FileFormat.TEXT:
        return False
    with open_unpacked(path, detect_compression(path)) as file:
        first_line = file.read(SAMPLE_BYTES).partition(b"\n")[0]
    try:
        return isinstance(json.loads(first_line), dict)
    except (ValueError, RecursionError):
        return False


def _encoding_of(path: str, sample: bytes, data_encoding: str) -> str:
    """Raises if the file is not text. `data_encoding` alone does not vouch for it: it may be meant for others."""
    ending = format_ending(path)
    has_text_ending = ending in FORMAT_BY_ENDING
    named = _codec_name(data_encoding) if data_encoding else None
    if named and has_text_ending and not starts_with_nuls(sample, named):
        return named
    detected, media_type, may_be_gbk = detect_content(sample)
    encoding = named or detected
    if media_type or not encoding or not is_text(sample, encoding, ending, bool(named) or has_text_ending):
        raise not_text(path, ending, media_type, " ".join(FORMAT_BY_ENDING))
    if may_be_gbk and not named:
        raise _too_few_words(path, sample, encoding)
    return encoding


def _too_few_words(path: str, sample: bytes, encoding: str) -> InputError:
    line, here = first_non_ascii(sample.decode(encoding, "replace"))
    _, in_gbk = first_non_ascii(sample.decode("gb18030", "replace"))
    return InputError(
        f"{path} is not UTF-8, and has too few words beyond ASCII to tell its encoding: "
        f"line {line} has {here!r} in {encoding}, and {in_gbk!r} in gbk.",
        "Name the right one with --data_encoding, or save the file as UTF-8.",
    )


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
