"""JSON Lines, and JSON files of any size."""

import json
import re
from collections.abc import Iterator
from typing import IO

from launcher.config.dataset import DataSource
from launcher.data.sources.parts import FilePart, locate, numbered_lines, open_text, too_blank, too_large
from launcher.data.sources.records import MAX_RECORD_CHARS, BrokenRecord, NumberedRecord, RawRecord
from launcher.errors import InputError

# strict=False lets a raw tab stand inside a string.
DECODER = json.JSONDecoder(strict=False)
# 0x1A is the mark that some Windows programs put at the end of a file.
BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
WRAPPER = re.compile(r'[\s\ufeff]*\{\s*"(data|records|rows|items|examples|instances|train)"\s*:\s*\[')
BUFFER_CHARS = 2**18
# The decoder reports a cut-off word or escape, such as -Infinity, at its start.
LONGEST_WORD = 16
BEYOND_PYTHON = "too deep or too long a value"


def read_json_lines(part: FilePart, source: DataSource) -> Iterator[NumberedRecord]:
    """A value per line. Blank lines, and a comma after a value, are let through."""
    for number, line in numbered_lines(part):
        text = line.strip(" \t\n\x1a")
        if not text:
            continue
        try:
            record = DECODER.decode(text.removesuffix(","))
        except json.JSONDecodeError as error:
            record = BrokenRecord(f"not JSON ({error.msg})")
        except (ValueError, RecursionError):
            record = BrokenRecord(f"not JSON ({BEYOND_PYTHON})")
        yield number, record


def read_json(part: FilePart, source: DataSource) -> Iterator[NumberedRecord]:
    """An array, perhaps under a key such as "data", or objects one after another; never the whole file at once."""
    with open_text(part) as text:
        stream = _JsonStream(part, text)
        wrapper = WRAPPER.match(stream.buffer)
        if wrapper:
            stream.advance(wrapper.end() - 1)
            yield from stream.array()
            if stream.peek() != "}":
                raise InputError(f'{locate(part, stream.line)}: more follows "{wrapper[1]}".', "Keep only the list.")
            return
        while mark := stream.peek():
            if mark == "[":
                yield from stream.array()
            else:
                yield stream.line, stream.value()


class _JsonStream:
    """Python's decoder over a moving buffer.

    ijson would not do. It gives no line for a record or an error, and it stops at a raw tab, a trailing comma or NaN,
    and at an undecodable byte, which here spoils only its own record.
    """

    def __init__(self, part: FilePart, text: IO[str]) -> None:
        self.part = part
        self.text = text
        self.buffer = ""
        self.position = 0
        self.line = 1
        self._refill()

    def advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.position, to)
        self.position = to

    def peek(self) -> str:
        """Move to the next value or bracket, and return its first character; or "" at the end of the file."""
        first_line = self.line
        for _ in range(MAX_RECORD_CHARS // BUFFER_CHARS + 2):
            gap = BETWEEN_VALUES.match(self.buffer, self.position)
            self.advance(gap.end() if gap else self.position)
            if self.position < len(self.buffer) or not self._refill():
                return self.buffer[self.position : self.position + 1]
        raise too_blank(self.part, first_line)

    def array(self) -> Iterator[NumberedRecord]:
        """The values of the array whose bracket is at the position."""
        self.advance(self.position + 1)
        while self.peek() != "]":
            yield self.line, self.value()
        self.advance(self.position + 1)

    def value(self) -> RawRecord:
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self.buffer) - LONGEST_WORD or self._is_open_string(error.pos)
                if may_be_cut and len(self.buffer) - self.position > MAX_RECORD_CHARS:
                    raise too_large(self.part, self.line) from None
                if may_be_cut and self._refill():
                    continue
                self.advance(max(self.position, min(error.pos, len(self.buffer))))
                raise self._unreadable(error.msg) from None
            except (ValueError, RecursionError):
                raise self._unreadable(BEYOND_PYTHON) from None
            if end - self.position > MAX_RECORD_CHARS:
                raise too_large(self.part, self.line)
            self.advance(end)
            return value

    def _is_open_string(self, at: int) -> bool:
        """Whether a string starts at `at`, and runs past the buffer. The decoder reports that at the string's start."""
        if self.buffer[at] != '"':
            return False
        try:
            DECODER.raw_decode(self.buffer, at)
        except json.JSONDecodeError as error:
            return error.pos == at
        return False

    def _unreadable(self, reason: str) -> InputError:
        hint = "Mend it. Only in JSON Lines can a broken record be skipped, since the next one is easy to find."
        return InputError(f"{locate(self.part, self.line)}: not JSON ({reason}).", hint)

    def _refill(self) -> bool:
        # At least doubling what is held keeps the retries on a long value linear in its length.
        more = self.text.read(max(BUFFER_CHARS, len(self.buffer) - self.position))
        if more:
            self.buffer = self.buffer[self.position :] + more
            self.position = 0
        return bool(more)
