"""Plain text, in which a record is a line, a paragraph or the file."""

import re
from collections.abc import Iterator

from launcher.config.dataset import DataSource
from launcher.data.sources.parts import FilePart, numbered_lines, split_at_lines, too_large
from launcher.data.sources.records import MAX_RECORD_CHARS, BrokenRecord, NumberedRecord

# As PowerShell's >> appends to a file.
UTF16_AS_BYTES = re.compile(r"(?:\0[ -~]){4}")


def split_text(whole: FilePart, source: DataSource) -> list[FilePart]:
    """A cut at a line could fall inside a paragraph, so only a file of one record per line is cut."""
    return split_at_lines(whole, source) if source.options.text_unit == "line" else [whole]


def read_text(part: FilePart, source: DataSource) -> Iterator[NumberedRecord]:
    """Each unit of text as `{"text": ...}`. Only a whole file keeps its blank lines and its last line end."""
    if source.options.text_unit == "line":
        units = _lines(part)
    else:
        units = _paragraphs(part) if source.options.text_unit == "paragraph" else _whole_file(part)
    for number, text in units:
        if "\0" in text and UTF16_AS_BYTES.search(text):
            yield number, BrokenRecord("it is UTF-16, unlike the start of the file; save all of that in one encoding")
        else:
            yield number, {"text": text}


def _lines(part: FilePart) -> Iterator[tuple[int, str]]:
    for number, line in numbered_lines(part):
        if not line.isspace():
            yield number, line.removesuffix("\n")


def _paragraphs(part: FilePart) -> Iterator[tuple[int, str]]:
    lines: list[str] = []
    first_number = chars = 0
    for number, line in numbered_lines(part):
        if not line.isspace():
            if not lines:
                first_number = number
                chars = 0
            lines.append(line)
            chars += len(line)
            if chars > MAX_RECORD_CHARS:
                raise too_large(part, first_number)
        elif lines:
            yield first_number, "".join(lines).removesuffix("\n")
            lines = []
    if lines:
        yield first_number, "".join(lines).removesuffix("\n")


def _whole_file(part: FilePart) -> Iterator[tuple[int, str]]:
    lines = []
    chars = 0
    for _, line in numbered_lines(part):
        lines.append(line)
        chars += len(line)
        if chars > MAX_RECORD_CHARS:
            raise too_large(part, 1)
    if lines:
        yield 1, "".join(lines)
