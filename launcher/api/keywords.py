"""From a program's keyword arguments to what the command line would have given."""

import os
from collections.abc import Iterable, Mapping, Sequence

from launcher.config.keys import likely_typo_of
from launcher.config.layers import Flags
from launcher.config.settings import SPECS
from launcher.errors import InputError, closest

Words = Sequence[object]


def as_flags(settings: Mapping[str, object]) -> Flags:
    """None unsets a setting that may be unset, such as `epochs`, and leaves any other to the configs."""
    flags = {}
    for key, value in settings.items():
        if key not in SPECS:
            near = likely_typo_of(key, SPECS) or closest(key, SPECS)
            hint = f"Did you mean {near}?" if near else "Arguments for your own script go in extra_args."
            raise InputError(f"There is no setting {key}.", hint)
        if value is not None or SPECS[key].default is None:
            flags[key] = _plain(value)
    return flags


def as_words(extra_args: Words) -> list[str]:
    if isinstance(extra_args, str | bytes):
        raise InputError("extra_args cannot be one string.", 'Give a list of words, such as ["--steps", "200"].')
    return [str(_plain(word)) for word in extra_args]


def _plain(value: object) -> object:
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    # Such as a range, or numpy's logspace.
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [_plain(item) for item in value]
    return value
