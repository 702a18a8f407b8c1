"""A record's columns, found by name however a spreadsheet spells them, and read as text."""

import functools
import json

from launcher.errors import shorten
from launcher.storage import JsonObject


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


class Columns:
    """One record. Its methods raise `UnusableRecordError` where a cell is not what is asked for."""

    def __init__(self, content: JsonObject) -> None:
        self.content = content
        self.names = _spellings(tuple(content))
        """Each column's name as it is written, both by that and by its `column_key`."""

    def get(self, name: str) -> object:
        """The cell as it is, or None if there is no such column."""
        return self.content.get(self.names.get(name) or self.names.get(column_key(name), ""))

    def text(self, name: str) -> str:
        """Empty if there is no such column."""
        return as_text(self.get(name), name)

    def required_text(self, name: str) -> str:
        if name not in self.names and column_key(name) not in self.names:
            raise self.lacks(repr(name))
        return self.text(name)

    def items(self, name: str) -> list[object]:
        """A list, which a CSV cell holds as JSON. Empty if there is no such column."""
        value = self.get(name) or []
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except ValueError:
                value = None
        if not isinstance(value, list):
            raise UnusableRecordError(f"{name} is not a list")
        return value

    def lacks(self, wanted: str) -> UnusableRecordError:
        present = shorten(list(self.content), 300)
        return UnusableRecordError(
            f"no column {wanted}; the columns are {present}. Name yours with --src_txt and --tgt_txt"
        )
