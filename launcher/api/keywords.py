"""From a program's keyword arguments to what the command line would have given."""

import enum
import numbers
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta

from launcher.config.fields import by_any_name
from launcher.config.keys import likely_typo_of
from launcher.config.layers import Flags
from launcher.config.settings import SPECS
from launcher.config.values import TAKE_NAMES, parse_value
from launcher.errors import InputError, shorten

Words = Iterable[str | float | os.PathLike[str]]
WHERE = "keyword argument"


def as_flags(settings: Mapping[str, object], lists_are_swept: bool = False) -> Flags:
    """None unsets a setting that may be unset, such as `epochs`, and leaves any other to the configs."""
    flags: dict[str, object] = {}
    specs = by_any_name(SPECS)
    for name, given in settings.items():
        if name not in specs:
            near = likely_typo_of(name, SPECS)
            hint = f"Did you mean {near}?" if near else "Arguments for your own script go in extra_args."
            raise InputError(f"There is no setting {name}.", hint)
        spec = specs[name]
        key = spec.key
        if key != name and key in settings:
            raise InputError(f"{name} and {key} are one setting.", "Give one of them.")
        if given is None:
            if spec.default is None:
                flags[key] = None
            continue
        value = _plain(key, given)
        is_swept = lists_are_swept and isinstance(value, list) and not spec.is_list
        if isinstance(value, list) and key in TAKE_NAMES and not is_swept:
            value = ",".join(map(str, value))
        if not is_swept:
            parse_value(spec, value, WHERE)  # So that its error does not speak of the command line.
        flags[key] = value
    return flags


def as_words(extra_args: Words | None) -> list[str]:
    words = [] if extra_args is None else _plain("extra_args", extra_args)
    if not isinstance(words, list) or any(word is None or isinstance(word, list) for word in words):
        hint = 'Give a list of words, such as ["--steps", "200"].'
        raise InputError(f"extra_args cannot be {shorten(extra_args)}.", hint)
    return [str(word) for word in words]


def as_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InputError(f"{name} cannot be {shorten(value)}.", "It takes a whole number, at least 1.")
    return int(value)


def as_number(name: str, value: object) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"{name} cannot be {shorten(value)}.", "It takes a number.")
    return float(value)


def _plain(name: str, value: object) -> object:
    """Text, a number, None, or a list of those. The text of any other object would mean nothing to a run."""
    if isinstance(value, enum.Enum):
        return _plain(name, value.value)
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if value is None or isinstance(value, str | numbers.Number):
        return value
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.0f}s" if name == "time" else value.total_seconds()
    if hasattr(value, "tolist"):  # numpy's and torch's arrays, also those of one number.
        return _plain(name, value.tolist())
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return [_plain(name, item) for item in value]
    raise InputError(f"{name} cannot be {shorten(value)}.", "Give text, a number, a path or a list of words.")
