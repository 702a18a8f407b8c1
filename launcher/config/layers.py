"""The merge: built-in defaults < train_configs/defaults.json < train_configs/NAME.json < flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.config.keys import canonical_key, is_comment, likely_typo_of, match_key
from launcher.config.launching import is_module_name
from launcher.config.locate import SITE_DEFAULTS, TRAIN, configs_named, find_config, is_yaml, missing_config
from launcher.config.loose_json import LocatedObject
from launcher.config.lora import FM9G_DEFAULTS
from launcher.config.model import brings_own_config
from launcher.config.reader import read_config, read_section
from launcher.config.settings import SPECS, Layer, Origin, Settings, SourcedValue
from launcher.config.urls import refuse_url, refuse_urls
from launcher.config.values import parse_value
from launcher.errors import InputError, raise_all, shorten

Flags = Mapping[str, object]
"""Values by key, not validated yet: the text of the command line, or a program's keyword arguments."""

SECTIONS = ("pretrain", "launch", "finetune")
JSON_EXAMPLE = 'It should read like {"pretrain": {"lr": 1e-5}}.'
YAML_EXAMPLE = "The settings go below a line `pretrain:`, indented, as in `  lr: 1e-5`."
# Two ways to say one thing: the higher layer wins.
RIVALS = [
    ("epochs", "train_iters"),
    ("data", "dataset_config"),
    ("global_batch_size", "grad_accum"),
    ("module", "entry"),
]
# These may stand together in one layer: the batch arithmetic checks them against each other.
COMPATIBLE = {"global_batch_size"}


@dataclass
class _TrainConfig:
    given: dict[str, SourcedValue] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    finetune: LocatedObject | None = None
    """The section that FM9G's LoRA wrapper reads on top of `pretrain`. It is read only if it applies."""


def resolve(flags: Flags, extra_args: Sequence[str] = ()) -> Settings:
    """Merge the working directory's configs with `flags`. Raises InputError for a bad key or value in any layer."""
    cli = _parse_flags(flags, Layer.FLAGS)
    site = _site_defaults()
    path = _train_config_path(Settings({**site.given, **cli}))
    file = _read_train_config(path, Layer.FILE) if path else _TrainConfig()
    _apply_config_key(file, cli.get("config"))
    settings = Settings(
        given={**site.given, **file.given, **cli},
        extra_args=tuple(extra_args),
        warnings=(*site.warnings, *file.warnings),
    )
    if file.finetune:
        settings = _with_finetune_section(settings, file.finetune, Layer.FILE)
    elif site.finetune:
        settings = _with_finetune_section(settings, site.finetune, Layer.SITE)
    settings = _settle_rivals(_without_foreign_module(settings))
    refuse_urls(settings, settings.given)
    return settings


def site_settings() -> Settings:
    """The defaults, and the working directory's defaults.json."""
    return Settings(_site_defaults().given)


def override(settings: Settings, flags: Flags) -> Settings:
    """`flags` as a new layer on top of settings that were stored earlier."""
    top = max([Layer.FLAGS, *(one.layer for one in settings.given.values())]) + 1
    given = {**settings.given, **_parse_flags(flags, top)}
    derived = {key: one for key, one in settings.derived.items() if key not in flags}
    settings = _settle_rivals(replace(settings, given=given, derived=derived))
    refuse_urls(settings, [key for key in flags if settings.chosen(key)])
    return settings


def _parse_flags(flags: Flags, layer: int) -> dict[str, SourcedValue]:
    given, problems = {}, []
    for key, raw in flags.items():
        spec = SPECS[key]
        unsets = spec.default is None and str(raw).lower() in ("", "none", "null")
        try:
            value = None if unsets else parse_value(spec, raw, "command line")
        except InputError as problem:
            problems.append(problem)
        else:
            given[key] = SourcedValue(value, Origin.CLI, layer=layer)
    raise_all(problems)
    return given


def _without_foreign_module(settings: Settings) -> Settings:
    """A config may have had a key of that name, for another program, before it was a setting."""
    if not settings.text("module") or settings.layer("module") >= Layer.FLAGS:
        return settings
    if settings.text("entry") and settings.layer("entry") == settings.layer("module"):
        reason = "entry stands beside it"
    elif not is_module_name(settings.text("module")):
        reason = "it takes a name such as my_package.train"
    else:
        return settings
    return settings.ignoring("module", reason)


def _settle_rivals(settings: Settings) -> Settings:
    for first, second in RIVALS:
        if not (settings.chosen(first) and settings.chosen(second) and settings[first].value):
            continue
        if settings.layer(first) != settings.layer(second):
            settings = settings.without(min(first, second, key=settings.layer))
        elif first not in COMPATIBLE:
            raise InputError(f"{settings.describe(first)} and {settings.describe(second)} clash.", "Give one of them.")
    return settings


def _train_config_path(settings: Settings) -> Path | None:
    name = settings.text("config")
    if not settings.chosen("config") and not _default_config_applies(settings):
        return None
    path = find_config(TRAIN, name)
    if path is None:
        refuse_url("config", name, settings["config"].where or "command line")
        raise missing_config(TRAIN, name)
    return path


def _default_config_applies(settings: Settings) -> bool:
    """8b has nothing to say about another model. The wrapper, though, applied the folder's own to any FM9G model."""
    pretrained = settings.text("pretrained_model")
    if brings_own_config(pretrained) or not settings.entry.pass_settings:
        return False
    if pretrained or settings.text("model_config"):
        return bool(configs_named(TRAIN, settings.names.config))
    return True


def _apply_config_key(file: _TrainConfig, config_flag: SourcedValue | None) -> None:
    """As in the wrapper, `config` inside a file only redirects the model config, and only without --config."""
    redirect = file.given.pop("config", None)
    if redirect is None:
        return
    if config_flag is None:
        file.given.setdefault("model_config", redirect)
    elif redirect.value != config_flag.value:
        file.warnings.append(f"{redirect.where}: config is ignored; model_config names another model.")


def _site_defaults() -> _TrainConfig:
    paths = configs_named(TRAIN, SITE_DEFAULTS.stem)
    return _read_train_config(paths[0], Layer.SITE) if paths else _TrainConfig()


def _read_train_config(path: Path, layer: Layer) -> _TrainConfig:
    content, warnings = read_config(path)
    example = YAML_EXAMPLE if is_yaml(path) else JSON_EXAMPLE
    if not isinstance(content, LocatedObject):
        raise InputError(f"{path} is not a train config.", example)
    sections, unknown, finetune = [], [], None
    for written, body in content.items():
        name, where = match_key(written, SECTIONS), content.where(written)
        if name is None:
            if written in content.templates and canonical_key(written) not in SPECS:
                continue
            _refuse_misplaced_key(written, where, example)
            if not is_comment(written):
                unknown.append(f"{where}: unknown section {shorten(written)} is ignored.")
        elif name == "finetune":
            finetune = body if isinstance(body, LocatedObject) else None
            if body and not finetune:
                unknown.append(f"{where}: finetune is ignored, since it is no object.")
        elif isinstance(body, LocatedObject):
            sections.append(body)
        elif body is not None:
            raise InputError(f"{where}: {name} must be an object, not {shorten(body)}.", example)
    if unknown and not sections:
        raise InputError(f'{path} has no "pretrain" section.', example)
    section = read_section(SPECS, *sections)
    given = {key: SourcedValue(value, Origin.FILE, section.where[key], layer) for key, value in section.values.items()}
    return _TrainConfig(given, [*warnings, *unknown, *section.warnings], finetune)


def _refuse_misplaced_key(written: str, where: str, example: str) -> None:
    near = likely_typo_of(written, SECTIONS)
    if near:
        raise InputError(f"Unknown section {shorten(written)} ({where}).", f"Did you mean {near}?")
    spec = SPECS.get(canonical_key(written))
    if spec and not spec.added:
        raise InputError(f'{where}: {written} stands outside "pretrain".', example)


def _with_finetune_section(settings: Settings, content: LocatedObject, layer: Layer) -> Settings:
    """It turns LoRA on, and what it leaves out is as in the old wrapper."""
    where = content.where()
    if not settings.bundled:
        return replace(settings, warnings=(*settings.warnings, f"{where}: the finetune section (LoRA) is ignored."))
    # No release has trained with such a section, so a bad value in it need not be passed over.
    section = read_section({key: replace(spec, added=False) for key, spec in SPECS.items()}, content)
    defaults = {key: SourcedValue(value, Origin.FILE, where, layer) for key, value in FM9G_DEFAULTS.items()}
    own = {key: SourcedValue(value, Origin.FILE, section.where[key], layer) for key, value in section.values.items()}
    higher = {key: one for key, one in settings.given.items() if one.layer > layer}
    given = {**defaults, **settings.given, **own, **higher}
    return replace(settings, given=given, warnings=(*settings.warnings, *section.warnings))
