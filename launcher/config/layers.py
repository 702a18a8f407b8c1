"""The merge: built-in defaults < train_configs/defaults.json < train_configs/NAME.json < flags."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.config.locate import SITE_DEFAULTS, TRAIN, find_config, missing_config
from launcher.config.loose_json import Object, is_comment, read_config
from launcher.config.model import brings_own_config
from launcher.config.reader import read_section
from launcher.config.settings import FILE, FLAGS, SITE, SPECS, Given, Settings
from launcher.config.values import canonical_key, likely_typo_of, match_key, parse_value
from launcher.errors import InputError, raise_all, shorten

SECTIONS = ("pretrain", "launch", "finetune")
# Two ways to say one thing: the higher layer wins.
RIVALS = [("epochs", "train_iters"), ("data", "dataset_config"), ("global_batch_size", "grad_accum")]
# These may stand together in one layer: the batch arithmetic checks them against each other.
COMPATIBLE = {"global_batch_size"}


def resolve(flags: Mapping[str, Any], extra_args: Sequence[str] = ()) -> Settings:
    """`flags` holds the text of the command line, by key."""
    cli = parse_flags(flags)
    site = _site_file()
    without_file = Settings({**site.given, **cli})
    path = _train_config(without_file)
    file = _read_file(path, FILE) if path else _File()
    if redirect := file.given.pop("config", None):
        # As in the wrapper: a file can only redirect the model config, and only without --config.
        if "config" not in cli:
            file.given.setdefault("model_config", redirect)
        elif redirect.value != cli["config"].value:
            file.warnings.append(f"{redirect.where}: config is ignored; model_config names another model.")
    settings = Settings({**site.given, **file.given, **cli}, tuple(extra_args), (*site.warnings, *file.warnings))
    if lora := file.finetune or site.finetune:
        settings = settings.warn(f"{lora}: the finetune section (LoRA) is ignored.")
        settings = replace(settings, refusals=(_lora_refusal(lora),) * settings.bundled)
    return settle_rivals(settings)


def site_settings() -> Settings:
    return Settings(_site_file().given)


def parse_flags(flags: Mapping[str, Any], layer: int = FLAGS) -> dict[str, Given]:
    given, problems = {}, []
    for key, raw in flags.items():
        spec = SPECS[key]
        try:
            unset = spec.default is None and str(raw).lower() in ("", "none", "null")
            given[key] = Given(None if unset else parse_value(spec, raw, "command line"), "cli", "", layer)
        except InputError as problem:
            problems.append(problem)
    raise_all(problems)
    return given


def override(settings: Settings, flags: Mapping[str, Any]) -> Settings:
    """Flags on top of settings that were stored earlier."""
    top = max([FLAGS, *(given.layer for given in settings.given.values())]) + 1
    return settle_rivals(replace(settings, given={**settings.given, **parse_flags(flags, top)}))


def settle_rivals(settings: Settings) -> Settings:
    for first, second in RIVALS:
        one, other = settings[first], settings[second]
        if not (settings.chosen(first) and settings.chosen(second) and one.value):
            continue
        if one.layer != other.layer:
            settings = settings.without(first if one.layer < other.layer else second)
        elif first not in COMPATIBLE:
            raise InputError(f"{settings.describe(first)} and {settings.describe(second)} clash.", "Give one of them.")
    return settings


def _train_config(settings: Settings) -> Path | None:
    name = settings.train.config
    path = find_config(TRAIN, name)
    if not settings.chosen("config"):
        # 8b has nothing to say about another model. The wrapper, though, applied the folder's own to any FM9G model.
        pretrained = settings.train.pretrained_model
        is_foreign = brings_own_config(pretrained) or not settings.launch.pass_settings
        if is_foreign or ((pretrained or settings.train.model_config_) and not os.path.exists(f"{TRAIN}/{name}.json")):
            return None
    if path is None:
        raise missing_config(TRAIN, name)
    return path


@dataclass
class _File:
    given: dict[str, Given] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    finetune: str = ""


def _site_file() -> _File:
    return _read_file(SITE_DEFAULTS, SITE) if SITE_DEFAULTS.is_file() else _File()


def _read_file(path: Path, layer: int) -> _File:
    content, example = read_config(path), 'It should read like {"pretrain": {"lr": 1e-5}}.'
    if not isinstance(content, Object):
        raise InputError(f"{path} is not a train config.", example)
    objects, file = [], _File()
    for written, body in content.items():
        name, where = match_key(written, SECTIONS), content.where(written)
        if name == "finetune":
            file.finetune = where if body else ""
        elif name and isinstance(body, Object):
            objects.append(body)
        elif name and body is not None:
            raise InputError(f"{where}: {name} must be an object, not {shorten(body)}.", example)
        elif near := not name and likely_typo_of(written, SECTIONS):
            raise InputError(f"Unknown section {shorten(written)} ({where}).", f"Did you mean {near}?")
        elif canonical_key(written) in SPECS:
            raise InputError(f'{where}: {written} stands outside "pretrain".', example)
        elif not name and not is_comment(written):
            file.warnings.append(f"{where}: unknown section {shorten(written)} is ignored.")
    if file.warnings and not objects:
        raise InputError(f'{path} has no "pretrain" section.', example)
    section = read_section(SPECS, *objects)
    file.given = {key: Given(value, "file", section.where[key], layer) for key, value in section.values.items()}
    file.warnings += section.warnings
    return file


def _lora_refusal(where: str) -> InputError:
    return InputError(
        f"{where} asks for LoRA, but the bundled entry point would train all weights at that rate.",
        "Remove the finetune section and set lr for full training, or name your own script with --entry.",
    )
