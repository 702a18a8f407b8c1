"""Reading one JSON object against a set of declared keys."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.config.fields import Spec
from launcher.config.loose_json import Object, is_comment
from launcher.config.values import likely_typo_of, match_key, parse_value
from launcher.errors import InputError, raise_all, shorten


@dataclass
class Section:
    values: dict[str, Any] = field(default_factory=dict)
    where: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_section(specs: Mapping[str, Spec], *objects: Object, extras: Collection[str] = ()) -> Section:
    """`extras` are keys that real files carry and nothing reads. `null` leaves a key unset."""
    section, problems = Section(), []
    known = [*specs, *extras]
    for content in objects:
        for written, raw in content.items():
            where, key = content.where(written), match_key(written, known)
            try:
                if key is None and not is_comment(written):
                    section.warnings.append(_unknown(written, where, specs))
                elif key and key in specs and not _is_unset(specs[key], raw):
                    _store(section, key, parse_value(specs[key], raw, where), where)
            except InputError as problem:
                problems.append(problem)
            if len(problems) + len(section.warnings) > 100:
                raise InputError(f"{content.path} has over 100 unknown or bad keys.", "Is it the right file?")
    raise_all(problems)
    if missing := [key for key, spec in specs.items() if spec.required and key not in section.values]:
        raise InputError(f"{objects[0].where()}: {' and '.join(missing)} must be given.", "Add it to this entry.")
    return section


def _is_unset(spec: Spec, raw: Any) -> bool:
    return raw is None or (raw == "" and spec.kind not in (str, tuple))


def _unknown(written: str, where: str, specs: Mapping[str, Spec]) -> str:
    if near := likely_typo_of(written, specs):
        raise InputError(f"Unknown key {shorten(written)} ({where}).", f"Did you mean {near}?")
    return f"{where}: unknown key {shorten(written)} is ignored."


def _store(section: Section, key: str, value: Any, where: str) -> None:
    if section.values.setdefault(key, value) != value:
        raise InputError(
            f"{key} is {shorten(section.values[key])} at {section.where[key]} but {shorten(value)} at {where}.",
            "Keep one.",
        )
    section.where[key] = where
