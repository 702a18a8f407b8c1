"""Dataset configs: FM9G's list of sources, or the sources that `--data` names."""

import copy
import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, cast

from pydantic import Field

from launcher.config.fields import SettingsGroup, setting, specs_of
from launcher.config.keys import is_comment, match_key
from launcher.config.loose_json import LocatedObject, plain
from launcher.config.reader import read_config, read_section
from launcher.config.training import DataSettings, TokenType
from launcher.config.values import parse_value
from launcher.console import printable
from launcher.errors import InputError, shorten
from launcher.storage import JsonObject

# The old trainer's estimates and bookkeeping. The real counts come from the token cache.
WITHOUT_EFFECT = "avg_tokens ave_tokens ave_tokens_per_line weight nlines total_tokens version filesize is_long"


class SourceOptions(SettingsGroup):
    """The keys of one entry of a dataset config."""

    path: str
    dataset_name: str = ""
    task_name: str = ""
    transforms: str = ""
    abs_weight: float | None = Field(None, ge=0)
    """At step 0. None: in proportion to its size."""
    allow_repeat: bool = True
    incontext_weight: tuple[Annotated[float, Field(ge=0)], ...] = (1.0,)
    do_compact: bool = False
    oversize_rule: Literal["segment", "head", "drop"] = "segment"
    src_txt: str = ""
    tgt_txt: str = ""
    text_unit: Literal["line", "paragraph", "file"] = "line"
    data_encoding: str = ""
    token_dtype: TokenType | None = setting(None, "", added=True)


class ScheduleKey(SettingsGroup):
    """A key of an abs_weight that is an object."""

    step: int = Field(0, ge=0)


LaterWeights = tuple[tuple[int, float], ...]
"""In order: after how many steps a source's weight changes, and to what."""


class CatalogueOptions(SettingsGroup):
    """The keys of an entry of a dataset_info.json that are numbers."""

    num_samples: int | None = Field(None, ge=1)


SOURCE_SPECS = specs_of(SourceOptions)
# Settings that are the default of an entry's key of the same name.
INHERITED = {"src_txt", "tgt_txt", "text_unit", "data_encoding", "token_dtype"}
FORMATTINGS = ("alpaca", "sharegpt", "openai")


@dataclass(frozen=True)
class DataSource:
    name: str
    where: str
    """What named it, for messages: a file and line, or a flag."""
    options: SourceOptions
    named_by_flag: bool = False
    layout: JsonObject = field(default_factory=dict)
    """`formatting`, `columns` and `tags` of a dataset_info.json."""
    num_samples: int | None = None
    later_weights: LaterWeights = ()

    @property
    def path(self) -> str:
        return self.options.path


def weight_after(steps: int, first: float, later: LaterWeights) -> float:
    return next((weight for step, weight in reversed(later) if step <= steps), first)


def training_sources(data: DataSettings) -> tuple[list[DataSource], list[str]]:
    """The sources to train on, and warnings about their config."""
    if data.data:
        return named_sources(data.data, "data", data)
    return _read_dataset_config(Path(data.dataset_config), data)


def _read_dataset_config(path: Path, data: DataSettings) -> tuple[list[DataSource], list[str]]:
    content, warnings = read_config(path)
    entries = [content] if isinstance(content, LocatedObject) else content
    if not isinstance(entries, list) or not entries or not all(isinstance(one, LocatedObject) for one in entries):
        raise InputError(f"{path} is not a dataset config.", 'It should read like [{"path": "corpus.jsonl"}].')
    sources: dict[str, DataSource] = {}
    for entry in entries:
        source, entry_warnings = _read_entry(entry, data)
        if source.name in sources:
            raise InputError(
                f"task_name {source.name!r} is used at {sources[source.name].where} and at {source.where}.",
                "Give each entry a task_name of its own.",
            )
        sources[source.name] = source
        warnings += entry_warnings
    unweighted = [source for source in sources.values() if source.options.abs_weight is None]
    if 0 < len(unweighted) < len(sources):
        raise InputError(f"{unweighted[0].where}: abs_weight is missing.", "Give it to every entry, or to none.")
    used = [source for source in sources.values() if source.options.abs_weight != 0 or source.later_weights]
    for step in [] if unweighted else sorted({0, *(step for source in used for step, _ in source.later_weights)}):
        if not any(weight_after(step, source.options.abs_weight or 0, source.later_weights) for source in used):
            when = f" after step {step}" if step else ""
            raise InputError(f"{path}: every abs_weight is 0{when}.", "Give at least one source a share.")
    return used, warnings


def _without_schedules(entry: LocatedObject) -> tuple[LocatedObject, LaterWeights]:
    """The entry with its first weight in the place of a schedule, and the changes that follow."""
    for key, schedule in entry.items():
        if isinstance(schedule, LocatedObject) and match_key(key, SOURCE_SPECS) == "abs_weight":
            (_, first), *later = _read_schedule(schedule)
            entry = copy.copy(entry)
            entry[key] = first
            return entry, tuple(later)
    return entry, ()


def _read_schedule(schedule: LocatedObject) -> list[tuple[int, float]]:
    """From step 0, and without the steps that change nothing."""
    weights: dict[int, float] = {}
    for key in (key for key in schedule if not is_comment(key)):
        where = f"abs_weight, {schedule.where(key)}"
        step = cast(int, parse_value(specs_of(ScheduleKey)["step"], key, where))
        weight = cast(float, parse_value(SOURCE_SPECS["abs_weight"], schedule[key], schedule.where(key)))
        if weights.setdefault(step, weight) != weight:
            raise InputError(f"{schedule.where(key)}: abs_weight has two values for step {step}.", "Keep one.")
    if 0 not in weights:
        hint = 'Add "0": 0 for a source that joins later, as in {"0": 0, "8000": 0.5}.'
        raise InputError(f"{schedule.where()}: abs_weight has no value for step 0.", hint)
    return [next(same) for _, same in itertools.groupby(sorted(weights.items()), key=lambda change: change[1])]


def _read_entry(entry: LocatedObject, data: DataSettings) -> tuple[DataSource, list[str]]:
    entry, later_weights = _without_schedules(entry)
    section = read_section(SOURCE_SPECS, entry, extras=WITHOUT_EFFECT.split())
    values = data.model_dump(include=INHERITED) | section.values
    if values.get("transforms"):
        values["transforms"] = os.path.abspath(entry.path.parent / os.path.expanduser(str(values["transforms"])))
    if not values.get("incontext_weight"):
        values.pop("incontext_weight", None)
    options = SourceOptions.from_values(values)
    if not any(options.incontext_weight):
        raise InputError(
            f"{entry.where('incontext_weight')}: every incontext_weight is 0.", "Make one of them positive."
        )
    name = printable(options.task_name or options.dataset_name or Path(options.path).name)
    return DataSource(name, entry.where(), options, later_weights=later_weights), section.warnings


def _plain_options(path: str, data: DataSettings) -> SourceOptions:
    return SourceOptions(path=path, **data.model_dump(include=INHERITED))


def named_sources(text: str, key: str, data: DataSettings) -> tuple[list[DataSource], list[str]]:
    """What the flag `key` names, and warnings: paths, or names from LLaMA-Factory's dataset_info.json."""
    catalogue_path = _catalogue_path(data.dataset_dir)
    catalogue, warnings = read_config(catalogue_path) if catalogue_path and not os.path.isfile(text) else (None, [])
    names = [text] if os.path.exists(text) else list(dict.fromkeys(part.strip() for part in text.split(",")))
    sources = []
    for name in filter(None, names):
        entry = catalogue.get(name) if isinstance(catalogue, LocatedObject) else None
        if isinstance(entry, LocatedObject):
            sources.append(_catalogued_source(name, entry, data))
        else:
            stem = Path(name).name.split(".")[0].strip("*") or key
            label = name if len(names) > 1 else stem
            sources.append(DataSource(label, f"--{key}", _plain_options(name, data), named_by_flag=True))
    if not sources:
        raise InputError(f"{key} cannot be {shorten(text)}.", "Name a file, a folder, a glob or a dataset.")
    return sources, warnings


def _catalogue_path(dataset_dir: str) -> Path | None:
    for folder in [dataset_dir] if dataset_dir else [".", "data"]:
        path = Path(folder, "dataset_info.json")
        if path.is_file():
            return path
    if dataset_dir:
        raise InputError(f"dataset_dir {dataset_dir} has no dataset_info.json.", "Name the folder that has.")
    return None


def _check_trainable(name: str, content: JsonObject, where: str) -> None:
    hint = "Choose a dataset of text, for pretraining or supervised fine-tuning."
    for key in ("columns", "tags"):
        names = content.get(key, {})
        if not isinstance(names, dict) or not all(isinstance(one, str | None) for one in names.values()):
            raise InputError(f"{where}: {key} of {name} is not an object of names.", 'Write it like {"prompt": "q"}.')
    given = {key for key, value in (content | content.get("columns", {})).items() if value}
    for key in sorted(given & {"ranking", "chosen", "rejected", "kto_tag"}):
        raise InputError(f"{where}: {name} has {key}, so it is preference data.", hint)
    for key in sorted(given & {"images", "videos", "audios"}):
        raise InputError(f"{where}: {name} has {key}, and only text is trained.", hint)
    if content.get("formatting", "alpaca") not in FORMATTINGS:
        raise InputError(f"{where}: the formatting of {name} is none of {', '.join(FORMATTINGS)}.", hint)


def _catalogued_source(name: str, entry: LocatedObject, data: DataSettings) -> DataSource:
    content: JsonObject = plain(entry)
    _check_trainable(name, content, entry.where())
    if content.get("hf_hub_url"):
        parts = ["hf", content["hf_hub_url"], content.get("subset") or "", content.get("split") or ""]
        path = ":".join(parts).rstrip(":")
    elif "file_name" in content:
        path = str(entry.path.parent / str(content["file_name"]))
    else:
        raise InputError(f"{entry.where()}: {name} has no file_name or hf_hub_url.", "Add one.")
    layout = {"formatting": "alpaca"}
    layout.update((key, content[key]) for key in ("formatting", "columns", "tags") if key in content)
    if layout["formatting"] == "openai":  # Its messages are read as ShareGPT's are.
        layout["formatting"] = "sharegpt"
    numbers = {
        key: parse_value(spec, content[key], entry.where(key))
        for key, spec in specs_of(CatalogueOptions).items()
        if content.get(key) is not None
    }
    num_samples = CatalogueOptions.from_values(numbers).num_samples
    return DataSource(name, entry.where(), _plain_options(path, data), layout=layout, num_samples=num_samples)
