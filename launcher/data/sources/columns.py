"""A record's columns, found by name however a spreadsheet spells them, and read as text."""

import functools
import json
import re
from typing import TypeVar, cast

from launcher.errors import shorten
from launcher.storage import JsonObject

Nested = TypeVar("Nested")
EMPTY: tuple[object, ...] = ("", [], {})
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class UnusableRecordError(Exception):
    """Its text says what is wrong with the record."""


@functools.lru_cache(1024)
def column_key(name: object) -> str:
    """One spelling for `Src Txt`, `src-txt` and `src_txt`."""
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


@functools.lru_cache(256)
def _spellings(names: tuple[str, ...]) -> dict[str, str]:
    spellings = {column_key(name): name for name in names}
    spellings.update((name, name) for name in names)  # An exact name wins over a look-alike.
    return spellings


def as_text(value: object, column: str) -> str:
    """A cell as text. Null is empty, a number is spelled as in JSON, and a list of `{"text": ...}` is joined."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()  # Fails on the surrogates that stand for undecodable bytes.
            except UnicodeEncodeError:
                problem = f"{column} is not valid text: a broken character, or another --data_encoding"
                raise UnusableRecordError(problem) from None
        return value
    if value is None:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "".join(as_text(part["text"], column) for part in value)
    raise UnusableRecordError(f"{column} holds {shorten(value, 40)}, not text")


def as_flag(value: object) -> bool | None:
    """True or false, 1 or 0, also as a CSV cell spells them. None for anything else."""
    return FLAGS.get(str(value).strip().lower())


def from_json(value: object) -> object:
    """Tables hold lists and objects as JSON text. Anything that is no such text is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def without_nulls(value: Nested, kept: tuple[str, ...] = ()) -> Nested:
    """At any depth, but for the keys that are `kept`. A table gives each object the keys of all others, as nulls."""
    if isinstance(value, dict):
        pruned = {key: without_nulls(one, kept) for key, one in value.items() if one is not None or key in kept}
        return cast(Nested, pruned)
    if isinstance(value, list):
        return cast(Nested, [without_nulls(one, kept) for one in value])
    return value


class Columns:
    """One record. Its methods raise `UnusableRecordError` where a cell is not what is asked for."""

    def __init__(self, content: JsonObject) -> None:
        self.content = content
        self.names = _spellings(tuple(content))
        """Each column's name as it is written, both by that and by its `column_key`."""

    def get(self, name: str) -> object:
        """The cell as it is, or None if there is no such column."""
        written = self.names.get(name) or self.names.get(column_key(name))
        return self.content[written] if written else None

    def is_filled(self, name: str) -> bool:
        """Tables give every record all columns, so an empty cell is the same as none."""
        value = self.get(name)
        return value is not None and value not in EMPTY

    def holds_messages(self, name: str) -> bool:
        value = self.get(name)
        if isinstance(value, str):
            # An answer may well be JSON itself. It is parsed only if it is named for messages, or its prompt is some.
            if column_key(name) in ("messages", "conversations"):
                return value.startswith("[")
            return bool(MESSAGES_AS_TEXT.match(value) and MESSAGES_AS_TEXT.match(str(self.get("prompt"))))
        first = value[0] if isinstance(value, list) and value else value
        return isinstance(first, dict) and ("role" in first or "from" in first)

    def text(self, name: str) -> str:
        """Empty if there is no such column."""
        return as_text(self.get(name), name)

    def require(self, name: str) -> None:
        if name not in self.names and column_key(name) not in self.names:
            raise self.lacks(repr(name))

    def required_text(self, name: str) -> str:
        self.require(name)
        return self.text(name)

    def items(self, name: str) -> list[object]:
        """A list, which a CSV cell holds as JSON. Empty if there is no such column."""
        value = from_json(self.get(name)) or []
        if isinstance(value, dict):
            return [value]
        if not isinstance(value, list):
            raise UnusableRecordError(f"{name} is not a list; in a table's cell, write it as JSON")
        return value

    def lacks(self, wanted: str) -> UnusableRecordError:
        present = shorten(list(self.content), 300)
        return UnusableRecordError(
            f"no column {wanted}; the columns are {present}. Name yours with --src_txt and --tgt_txt"
        )
