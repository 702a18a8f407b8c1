"""The records of one part of a file."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from launcher.config.dataset import DataSource
from launcher.data.sources.csv import read_table
from launcher.data.sources.parts import (
    MAX_RECORD_CHARS,
    Broken,
    Item,
    Part,
    locate,
    numbered_lines,
    open_text,
    too_large,
)
from launcher.errors import InputError

# strict=False lets a raw tab stand inside a string.
DECODER = json.JSONDecoder(strict=False)
BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
WRAPPER = re.compile(r'[\s\ufeff]*\{\s*"(data|records|rows|items|examples|instances|train)"\s*:\s*\[')


def read_records(part: Part, source: DataSource) -> Iterator[Item]:
    if part.format in ("parquet", "arrow"):
        from launcher.data.sources.arrow import read_columnar

        return read_columnar(part)
    if part.format == "csv":
        return read_table(part, source)
    if part.format == "text":
        return _text(part, source.options.text_unit)
    return _json_lines(part) if part.format == "lines" else _json(part)


def _json_lines(part: Part) -> Iterator[Item]:
    for number, line in numbered_lines(part):
        if line := line.strip(" \t\n\x1a"):
            try:
                yield number, DECODER.decode(line.removesuffix(","))
            except (ValueError, RecursionError) as error:
                yield number, Broken(f"not JSON ({getattr(error, 'msg', 'too deep or too long a value')})")


def _text(part: Part, unit: str) -> Iterator[Item]:
    lines: list[str] = []
    first = length = 0
    for number, line in numbered_lines(part):
        if unit == "file" or not line.isspace():
            first, length = first if lines else number, length + len(line)
            lines.append(line)
            if length > MAX_RECORD_CHARS:
                raise too_large(part, first)
        if lines and (unit == "line" or (unit == "paragraph" and line.isspace())):
            yield first, {"text": "".join(lines).removesuffix("\n")}
            lines, length = [], 0
    if lines:
        yield first, {"text": "".join(lines) if unit == "file" else "".join(lines).removesuffix("\n")}


def _json(part: Part) -> Iterator[Item]:
    """An array, perhaps under a key such as "data", or objects one after another; never the whole file at once."""
    with open_text(part) as text:
        stream = _JsonStream(part, text)
        if wrapper := WRAPPER.match(stream.buffer):
            stream.advance(wrapper.end() - 1)
        while mark := stream.peek():
            if mark != "[":
                yield stream.line, stream.value()
                continue
            stream.advance(stream.position + 1)
            while stream.peek() != "]":
                yield stream.line, stream.value()
            stream.advance(stream.position + 1)
            if wrapper:
                if stream.peek() != "}":
                    raise InputError(
                        f'{locate(part, stream.line)}: more follows "{wrapper[1]}".', "Keep only the list."
                    )
                return


class _JsonStream:
    def __init__(self, part: Part, text: IO[str]) -> None:
        self.part, self.text = part, text
        self.buffer, self.position, self.line = "", 0, 1
        self._refill()

    def advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.position, to)
        self.position = to

    def peek(self) -> str:
        while True:
            gap = BETWEEN_VALUES.match(self.buffer, self.position)
            self.advance(gap.end() if gap else self.position)
            if self.position < len(self.buffer) or not self._refill():
                return self.buffer[self.position : self.position + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self.buffer) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut and len(self.buffer) - self.position > MAX_RECORD_CHARS:
                    raise too_large(self.part, self.line) from None
                if not (may_be_cut and self._refill()):
                    self.advance(max(self.position, min(error.pos, len(self.buffer))))
                    raise self._unreadable(error.msg) from None
            except (ValueError, RecursionError):
                raise self._unreadable("too deep or too long a value") from None
            else:
                if end - self.position > MAX_RECORD_CHARS:
                    raise too_large(self.part, self.line)
                self.advance(end)
                return value

    def _unreadable(self, reason: str) -> InputError:
        hint = "Mend it. Only in JSON Lines can a broken record be skipped, since the next one is easy to find."
        return InputError(f"{locate(self.part, self.line)}: not JSON ({reason}).", hint)

    def _refill(self) -> bool:
        if more := self.text.read(max(2**18, len(self.buffer) - self.position)):
            self.buffer, self.position = self.buffer[self.position :] + more, 0
        return bool(more)
