"""Reading a config: its text, its content, and one of its objects against a set of declared keys."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config.encodings import describe_guess, detect_content
from launcher.config.fields import FieldSpec, SettingValue, by_any_name
from launcher.config.keys import is_comment, likely_typo_of, match_key
from launcher.config.locate import DATASET, MODEL, TRAIN, configs_named, is_yaml
from launcher.config.loose_json import LocatedObject, parse_loose_json
from launcher.config.values import parse_value
from launcher.config.yaml import parse_yaml
from launcher.errors import InputError, raise_all, shorten
from launcher.retry import retrying
from launcher.shared_fs import open_fresh

MAX_BYTES = 10_000_000
MAX_COMPLAINTS = 100


def read_text(path: Path) -> tuple[str, list[str]]:
    """A small text file in any usual encoding, with its line ends made `\\n`; and warnings about it."""

    def read() -> bytes:
        try:
            with open_fresh(path) as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions.") from None

    raw = retrying(read, f"read {path}")
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over 10 MB, too large for a config.", "Is it a data file? Use --data.")
    encoding = detect_content(_telling_lines(raw)).encoding
    if not encoding:
        raise InputError(f"{path} is not a text file.", "Is it the right file? Save it as plain text, in UTF-8.")
    try:
        text = re.sub(r"\r+\n?", "\n", raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: cannot tell the file's encoding.", "Save it as UTF-8.") from None
    guess = describe_guess(path, encoding, text)
    return text, [f"{guess} If that is wrong, save it as UTF-8."] if guess else []


def _telling_lines(raw: bytes) -> bytes:
    """Amid a config's English keys, chardet takes a Chinese path or comment for Western letters.

    Shown no line at all, it also spares a dry run the loading of its models.
    """
    # UTF-16 and UTF-32 cannot be cut at a byte, and ISO 2022 is told by its escapes.
    if b"\0" in raw or b"\x1b" in raw:
        return raw
    return b"".join(line for line in raw.splitlines(keepends=True) if not line.isascii())


def read_config(path: Path) -> tuple[object, list[str]]:
    """A config's content, as `parse_loose_json` gives it, be it JSON or YAML; and warnings about the file."""
    text, warnings = read_text(path)
    # In these folders a config goes by its name alone, so an edit of the other file would be lost without a word.
    namesakes = configs_named(path.parent, path.stem) if path.parent.name in (TRAIN, MODEL, DATASET) else []
    if namesakes[:1] == [path]:
        warnings += [f"{other} is ignored: {path} has the same name. Keep one." for other in namesakes[1:]]
    return (parse_yaml if is_yaml(path) else parse_loose_json)(text, path), warnings


@dataclass
class Section:
    """Valid values by key, each with its file and line."""

    values: dict[str, SettingValue] = field(default_factory=dict)
    where: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_section(specs: Mapping[str, FieldSpec], *objects: LocatedObject, extras: Collection[str] = ()) -> Section:
    """Raises all of its problems at once. `extras` are keys that real files carry and nothing reads."""
    section, problems = Section(), []
    specs = by_any_name(specs)
    known = [*specs, *extras]
    for content in objects:
        for written, raw in content.items():
            key = match_key(written, known)
            try:
                if key is not None and key in specs:
                    _take(section, specs[key], raw, content.where(written))
                elif key is None and not is_comment(written) and written not in content.templates:
                    section.warnings.append(_unknown_key(written, content.where(written), specs))
            except InputError as problem:
                problems.append(problem)
            if len(problems) + len(section.warnings) > MAX_COMPLAINTS:
                raise InputError(
                    f"{content.path} has over {MAX_COMPLAINTS} unknown or bad keys.", "Is it the right file?"
                )
    raise_all(problems)
    missing = [key for key, spec in specs.items() if spec.field.is_required() and key not in section.values]
    if missing:
        raise InputError(f"{objects[0].where()}: {' and '.join(missing)} must be given.", "Add it to this entry.")
    return section


def _take(section: Section, spec: FieldSpec, raw: object, where: str) -> None:
    takes_text = spec.kind is str or spec.is_list
    if raw is None or (raw == "" and not takes_text):
        return  # Left to the layer below.
    try:
        value = parse_value(spec, raw, where)
    except InputError as problem:
        if not spec.added:
            raise
        section.warnings.append(f"{problem.message} It is ignored. {problem.hint}")
        return
    earlier = section.values.setdefault(spec.key, value)
    if earlier != value:
        raise InputError(
            f"{spec.key} is {shorten(earlier)} at {section.where[spec.key]} but {shorten(value)} at {where}.",
            "Keep one.",
        )
    section.where[spec.key] = where


def _unknown_key(written: str, where: str, specs: Mapping[str, FieldSpec]) -> str:
    """The warning about it; or an error, if it nearly matches a setting that every release has had."""
    near = likely_typo_of(written, [key for key, spec in specs.items() if not spec.added])
    if near:
        raise InputError(f"Unknown key {shorten(written)} ({where}).", f"Did you mean {near}?")
    warning = f"{where}: unknown key {shorten(written)} is ignored."
    near = likely_typo_of(written, specs)
    return f"{warning} Did you mean {near}?" if near else warning
