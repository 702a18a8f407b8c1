"""JSON as people save it, read with the line of every key.

Comments, trailing commas, single quotes, bare keys and Python's True and None are accepted. No library
that does so also gives line numbers, duplicate keys and the spelling of numbers.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from launcher.config.keys import is_comment
from launcher.config.values import NUMBER
from launcher.errors import InputError, shorten

MAX_DEPTH = 32
MAX_VALUES = 500_000
CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
TOKEN = re.compile(
    r"""(?P<skip>[\s\ufeff\u200b\x1a]+|(?://|\#)[^\n]*|/\*(?s:.*?)\*/)
      |(?P<string>"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*')
      |(?P<word>[\w.+-]+)
      |(?P<mark>.)""",
    re.VERBOSE,
)


class Number(str):
    """A JSON number as it was written, so that `2.40` can still serve as a name."""

    def __repr__(self) -> str:
        return str(self)


class Switch(str):
    """A bare yes, no, on or off in YAML: a truth value where one is wanted, and otherwise a name."""

    MEANINGS: ClassVar[dict[str, bool]] = {"yes": True, "on": True, "no": False, "off": False}


class LocatedObject(dict[str, object]):
    """A JSON object that knows where its keys stand."""

    def __init__(self, path: Path, line: int) -> None:
        super().__init__()
        self.path, self.line = path, line
        self.lines: dict[str, int] = {}
        self.templates: set[str] = set()
        """The keys whose values YAML's aliases repeat elsewhere. Such a key need not mean anything itself."""

    def add(self, key: str, value: object, line: int) -> None:
        """Raises if the key already has another value."""
        if key in self and self[key] != value and not is_comment(key):
            raise InputError(f"{self.path}:{line}: {shorten(key)} is also set on line {self.lines[key]}.", "Keep one.")
        self[key], self.lines[key] = value, line

    def where(self, key: str = "") -> str:
        """`file:line` of a key, or of the object itself."""
        return f"{self.path}:{self.lines.get(key, self.line)}"


def parse_loose_json(text: str, path: Path) -> object:
    """Objects come as `LocatedObject`s, and numbers as `Number`s. `path` is for messages."""
    return _Parser(path, text).document()


def plain(content: object) -> Any:
    """The same content in the types that `json.loads` gives."""
    if isinstance(content, Number):
        return int(content) if re.fullmatch(r"[+-]?[\d_]{1,100}", content) else float(content)
    if isinstance(content, Switch):
        return Switch.MEANINGS[content.lower()]
    if isinstance(content, dict):
        return {key: plain(value) for key, value in content.items()}
    if isinstance(content, list):
        return [plain(item) for item in content]
    return content


class _Parser:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.line = 1
        self.values = 0
        self.tokens = self._scan(text)
        self.kind, self.token = next(self.tokens)

    def _scan(self, text: str) -> Iterator[tuple[str, str]]:
        for match in TOKEN.finditer(text.rstrip()):
            if match.lastgroup == "skip":
                self.line += match[0].count("\n")
            else:
                yield str(match.lastgroup), match[0]
        while True:
            yield "end", ""

    def document(self) -> object:
        if self.kind == "end":
            raise InputError(f"{self.path} is empty.", "Write the config in it, or remove it.")
        if self.kind == "word":
            self._fail(f"expected a bracket, found {shorten(self.token)}", "If it is YAML, end its name in .yaml.")
        content = self._value(0)
        if self.kind != "end":
            self._expected("the end of the file")
        return content

    def _advance(self) -> None:
        self.kind, self.token = next(self.tokens)

    def _fail(self, problem: str, hint: str) -> NoReturn:
        raise InputError(f"{self.path}:{self.line}: {problem}.", hint)

    def _expected(self, what: str) -> NoReturn:
        found = shorten(self.token) if self.token else "the end of the file"
        self._fail(f"expected {what}, found {found}", "Look for a missing comma, bracket or straight quote.")

    def _value(self, depth: int) -> object:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            self._fail(f"over {MAX_DEPTH} levels deep or {MAX_VALUES:,} values", "Is this really a config?")
        if self.token == "{":
            return self._object(depth)
        if self.token == "[":
            return [self._value(depth + 1) for _ in self._members("]")]
        if self.kind == "string":
            value: object = self._string()
        elif self.token.lower() in CONSTANTS:
            value = CONSTANTS[self.token.lower()]
        elif re.fullmatch(NUMBER + "|NaN|-?Infinity", self.token[:200]):
            value = Number(self.token)
        else:
            self._expected("a value (text goes in quotes)")
        self._advance()
        return value

    def _members(self, closing: str) -> Iterator[None]:
        """Yields once for each member of the array or object that begins here, for the caller to read it."""
        self._advance()
        while self.token != closing:
            yield
            if self.token == ",":
                self._advance()
            elif self.token != closing:
                self._expected(f"a comma or {closing}")
        self._advance()

    def _object(self, depth: int) -> LocatedObject:
        content = LocatedObject(self.path, self.line)
        for _ in self._members("}"):
            if self.kind != "string" and not (self.kind == "word" and self.token[0].isalpha()):
                self._expected("a key")
            key = self._string() if self.kind == "string" else self.token
            line = self.line
            self._advance()
            if self.token != ":":
                self._expected("a colon")
            self._advance()
            content.add(key, self._value(depth + 1), line)
        return content

    def _string(self) -> str:
        body = self.token[1:-1]
        if self.token[0] == "'":
            body = re.sub(r"""\\.|\"""", lambda m: {"\\'": "'", '"': '\\"'}.get(m[0], m[0]), body)
        try:
            return str(json.loads(f'"{body}"', strict=False))
        except ValueError:
            self._fail(f"bad escape in {shorten(body)}", "Write a backslash as two, or use / in paths.")
