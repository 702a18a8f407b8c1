"""Dataset configs: FM9G's list of sources, or the one source that `--data` names."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from launcher.config.fields import Frozen, specs_of
from launcher.config.loose_json import Object, plain, read_config
from launcher.config.reader import read_section
from launcher.config.training import TrainSettings
from launcher.config.values import parse_value
from launcher.errors import InputError, shorten
from launcher.storage import Json

# The old trainer's estimates and bookkeeping. The real counts come from the token cache.
WITHOUT_EFFECT = "avg_tokens ave_tokens ave_tokens_per_line weight nlines total_tokens version filesize is_long"


class Entry(Frozen):
    path: str
    dataset_name: str = ""
    task_name: str = ""
    transforms: str = ""
    abs_weight: float = Field(1, ge=0)
    allow_repeat: bool = True
    incontext_weight: tuple[str, ...] = ()
    do_compact: bool = False
    oversize_rule: Literal["segment", "head", "drop"] = "segment"
    src_txt: str = ""
    tgt_txt: str = ""
    text_unit: Literal["line", "paragraph", "file"] = "line"
    data_encoding: str = ""


ENTRY_SPECS = specs_of(Entry)
INHERITED = ("src_txt", "tgt_txt", "text_unit", "data_encoding")


@dataclass(frozen=True)
class Source:
    name: str
    path: str
    where: str
    abs_weight: float | None = None
    """None: in proportion to its size."""
    transforms: str = ""
    allow_repeat: bool = True
    incontext_weight: tuple[float, ...] = (1.0,)
    do_compact: bool = False
    oversize_rule: str = "segment"
    src_txt: str = ""
    tgt_txt: str = ""
    text_unit: str = "line"
    data_encoding: str = ""
    layout: Json = field(default_factory=dict)
    """`formatting`, `columns` and `tags` of a dataset_info.json."""
    num_samples: int | None = None


def training_sources(train: TrainSettings) -> tuple[list[Source], list[str]]:
    """The sources, and warnings about their config. `train.dataset_config` is a path."""
    if train.data:
        return named_sources(train.data, "data", train), []
    return read_dataset_config(Path(train.dataset_config), train)


def read_dataset_config(path: Path, train: TrainSettings) -> tuple[list[Source], list[str]]:
    content = read_config(path)
    entries = [content] if isinstance(content, Object) else content
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, Object) for entry in entries):
        raise InputError(f"{path} is not a dataset config.", 'It should read like [{"path": "corpus.jsonl"}].')
    sources: dict[str, Source] = {}
    warnings = []
    for entry in entries:
        section = read_section(ENTRY_SPECS, entry, extras=WITHOUT_EFFECT.split())
        source = _source(section.values, entry, train)
        if source.name in sources:
            raise InputError(
                f"task_name {source.name!r} is used at {sources[source.name].where} and at {source.where}.",
                "Give each entry a task_name of its own.",
            )
        sources[source.name] = source
        warnings += section.warnings
    unweighted = [source for source in sources.values() if source.abs_weight is None]
    if 0 < len(unweighted) < len(sources):
        raise InputError(f"{unweighted[0].where}: abs_weight is missing.", "Give it to every entry, or to none.")
    if not unweighted and not any(source.abs_weight for source in sources.values()):
        raise InputError(f"{path}: every abs_weight is 0.", "Give at least one source a share.")
    return [source for source in sources.values() if source.abs_weight != 0], warnings


def _source(values: dict[str, Any], entry: Object, train: TrainSettings) -> Source:
    values = _inherited(train) | values
    label = values.pop("dataset_name", "")
    name = values.pop("task_name", "") or label or Path(values["path"]).name
    if values.get("transforms"):
        values["transforms"] = os.path.abspath(entry.path.parent / os.path.expanduser(values["transforms"]))
    spec = replace(ENTRY_SPECS["abs_weight"], key="incontext_weight")
    odds = tuple(parse_value(spec, raw, entry.where(spec.key)) for raw in values.pop(spec.key, ()) or [1])
    if not any(odds):
        raise InputError(f"{entry.where(spec.key)}: every incontext_weight is 0.", "Make one of them positive.")
    return Source(name=name, where=entry.where(), incontext_weight=odds, **values)


def _inherited(train: TrainSettings) -> dict[str, Any]:
    return {key: getattr(train, key) for key in INHERITED}


def named_sources(name: str, key: str, train: TrainSettings) -> list[Source]:
    """What `--data` or `--eval_data` names: a path, or names from LLaMA-Factory's dataset_info.json."""
    folders = [train.dataset_dir] if train.dataset_dir else [".", "data"]
    info = next((path for folder in folders if (path := Path(folder, "dataset_info.json")).is_file()), None)
    if train.dataset_dir and not info:
        raise InputError(f"dataset_dir {train.dataset_dir} has no dataset_info.json.", "Name the folder that has.")
    catalogue = read_config(info) if info and not os.path.isfile(name) else {}
    names = [name] if os.path.exists(name) else list(dict.fromkeys(part.strip() for part in name.split(",")))
    sources = []
    for item in filter(None, names):
        if isinstance(catalogue, Object) and isinstance(catalogue.get(item), Object):
            sources.append(_catalogued(item, catalogue[item], train))
        else:
            label = item if len(names) > 1 else Path(item).name.split(".")[0].strip("*") or key
            sources.append(Source(label, item, f"--{key}", **_inherited(train)))
    if not sources:
        raise InputError(f"{key} cannot be {shorten(name)}.", "Name a file, a folder, a glob or a dataset.")
    return sources


def _catalogued(name: str, entry: Object, train: TrainSettings) -> Source:
    content = plain(entry)
    if content.get("ranking") or content.get("formatting", "alpaca") not in ("alpaca", "sharegpt"):
        raise InputError(
            f"{entry.where()}: {name} is preference data, or in a formatting other than alpaca and sharegpt.",
            "Choose a dataset for pretraining or supervised fine-tuning.",
        )
    if hub := content.get("hf_hub_url"):
        path = ":".join(["hf", hub, content.get("subset") or "", content.get("split") or ""]).rstrip(":")
    elif "file_name" in content:
        path = str(entry.path.parent / str(content["file_name"]))
    else:
        raise InputError(f"{entry.where()}: {name} has no file_name or hf_hub_url.", "Add one.")
    layout = {"formatting": "alpaca"} | {k: content[k] for k in ("formatting", "columns", "tags") if k in content}
    count = content.get("num_samples")
    if count is not None:
        spec = replace(ENTRY_SPECS["abs_weight"], key="num_samples", kind=int, bounds={"ge": 1})
        count = parse_value(spec, count, entry.where(spec.key))
    return Source(name, path, entry.where(), layout=layout, num_samples=count, **_inherited(train))
