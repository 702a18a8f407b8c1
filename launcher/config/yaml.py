"""YAML, read into the same content as loose JSON, with the line of every key.

ruamel.yaml composes the nodes; its own types for the values are not used. A setting knows its type, so a bare value
stays as it was written, and `12:00:00`, `007`, `no` and `2026-01-31` reach it unchanged.
"""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from launcher.config.loose_json import MAX_DEPTH, MAX_VALUES, LocatedObject, Number, Switch
from launcher.config.values import NUMBER
from launcher.errors import InputError, first_line, shorten

if TYPE_CHECKING:
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.nodes import Node

STANDARD_TAG = "tag:yaml.org,2002:"
TAGS = ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "merge", "value")
NOT_FINITE = {".inf": "Infinity", "+.inf": "Infinity", "-.inf": "-Infinity", ".nan": "NaN"}
TOO_LARGE = f"over {MAX_DEPTH} levels deep or {MAX_VALUES:,} values"
IN_QUOTES = "Put the value in quotes."
# Copied from a web page or a word processor, these look like spaces but are text to YAML.
FALSE_SPACE = r"[\xa0\u2000-\u200b\u3000]"


def parse_yaml(text: str, path: Path) -> object:
    """Mappings come as `LocatedObject`s, and numbers as `Number`s. `path` is for messages."""
    reader = _Reader(path)
    # Some Windows programs end a file with 0x1A.
    documents = [node for node in _compose(text.rstrip("\x1a"), path) if _tag(node) != "null"]
    if not documents:
        raise InputError(f"{path} is empty.", "Write the config in it, or remove it.")
    if len(documents) > 1:
        reader.fail(documents[1], "a second document begins here", "Keep one config in a file, with no --- in it.")
    return reader.value(documents[0], 0)


def _compose(text: str, path: Path) -> "list[Node]":
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ReusedAnchorWarning)  # YAML allows it.
            return list(YAML(typ="safe", pure=True).compose_all(text))
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, path) from None
    except RecursionError:
        raise InputError(f"{path}: {TOO_LARGE}.", "Is this really a config?") from None
    # The library raises Python's own errors for such as `%YAML 1.3` and "\UFFFFFFFF".
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise InputError(f"{path}:{line}: not YAML ({first_line(error)}).", "Remove or retype it.") from None


def _syntax_error(error: "MarkedYAMLError", text: str, path: Path) -> InputError:
    lines = text.split("\n")
    # An unclosed quote or bracket is noticed only later, but begins where the context does.
    is_unclosed = re.search("quoted scalar|flow|simple key", error.context or "") and "escape" not in error.problem
    mark = error.context_mark if is_unclosed and error.context_mark else error.problem_mark
    number = min(mark.line, len(lines) - 1)
    if "\t" in lines[number]:
        hint = "YAML takes spaces here, and no tabs."
    elif any(re.search(rf"(^ *|[:-]){FALSE_SPACE}", line) for line in lines[max(0, number - 1) : number + 1]):
        hint = "This line or the one above has a no-break or wide space. Retype it with plain spaces."
    elif lines[number].startswith("```"):
        hint = "Remove the lines of backticks around it."
    elif "escape" in error.problem:
        hint = "Between double quotes, write a backslash as two; or use single quotes."
    elif re.search(r"[:-] +[*&@`%]", lines[number]):
        hint = f"A value cannot begin with *, &, @, ` or %. {IN_QUOTES}"
    else:
        hint = "Check the indentation, the brackets, and the space after each colon. Quote a value that holds ': '."
    return InputError(f"{path}:{number + 1}: not YAML ({error.problem}).", hint)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = 0
        """An alias counts at each use: a few lines of them can stand for billions of values."""
        self.holders: dict[Node, tuple[LocatedObject, str]] = {}
        """For each node with an anchor, the mapping and the key under which it was first met."""

    def fail(self, node: "Node", problem: str, hint: str) -> NoReturn:
        raise InputError(f"{self.path}:{_line(node)}: {problem}.", hint)

    def value(self, node: "Node", depth: int) -> object:
        self.values += 1
        if depth > MAX_DEPTH or self.values > MAX_VALUES:
            self.fail(node, TOO_LARGE, "Is this really a config?")
        if _tag(node) not in TAGS:
            hint = f"Write the value itself. If the ! is part of it: {IN_QUOTES.lower()}"
            self.fail(node, f"the tag {shorten(_tag(node))} is not supported", hint)
        if node in self.holders:
            mapping, key = self.holders[node]
            mapping.templates.add(key)
        if isinstance(node.value, str):
            return self._scalar(node)
        if node.id == "mapping":  # type: ignore[attr-defined]
            return self._mapping(node, depth)
        return [self.value(item, depth + 1) for item in node.value]

    def _scalar(self, node: "Node") -> object:
        text, tag, is_bare = node.value, _tag(node), not getattr(node, "style", None)
        word = text.lower()
        if tag == "null":
            return None
        if tag == "bool" and word in ("true", "false"):
            return word == "true"
        if tag in ("int", "float") and (word in NOT_FINITE or re.fullmatch(NUMBER, text[:200])):
            return Number(NOT_FINITE.get(word, text))
        if is_bare and text == "None":
            self.fail(node, "None is only a word in YAML", "For no value write null; for the word, put it in quotes.")
        return Switch(text) if is_bare and word in Switch.MEANINGS else text

    def _mapping(self, node: "Node", depth: int) -> LocatedObject:
        content = LocatedObject(self.path, _line(node))
        merged: list[LocatedObject] = []
        for key_node, value_node in node.value:
            key, value = self._key(key_node), self.value(value_node, depth + 1)
            if _tag(key_node) == "merge":
                for one in value if isinstance(value, list) else [value]:
                    if not isinstance(one, LocatedObject):
                        self.fail(key_node, "<< takes a mapping, or a list of them", "Write such as `<<: *name`.")
                    merged.append(one)
                continue
            if value is None and re.search(r"\w:\S", key):
                self.fail(key_node, f"{shorten(key)} is one word", "Put a space after the colon.")
            content.add(key, value, _line(key_node))
            if value_node.anchor:
                self.holders.setdefault(value_node, (content, key))
        # A mapping's own keys win, and then those of the first that is merged.
        for other in merged:
            for key in other:
                if key not in content:
                    content.add(key, other[key], other.lines[key])
        return content

    def _key(self, node: "Node") -> str:
        if not isinstance(node.value, str):
            self.fail(node, "a key must be a plain name", f"Is it a template's {{{{ }}}}? {IN_QUOTES}")
        if re.match(FALSE_SPACE, node.value):
            self.fail(node, "the line is indented with a no-break or wide space", "Retype it with plain spaces.")
        return node.value


def _tag(node: "Node") -> str:
    return str(node.tag).removeprefix(STANDARD_TAG)


def _line(node: "Node") -> int:
    return int(node.start_mark.line) + 1
