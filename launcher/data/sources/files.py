"""Which files a source's path stands for. Every dry run imports this, so it loads no array library."""

import glob
import importlib.util
import os
import re
import sysconfig
from dataclasses import dataclass, field, replace
from typing import Literal

from launcher.config.dataset import DataSource
from launcher.config.locate import is_hub_name
from launcher.data.sources.readers import FORMAT_BY_ENDING, format_ending
from launcher.errors import InputError, first_line

Split = Literal["train", "validation", "test"]

NOT_DATA = {
    "meta.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "readme.txt",
    "readme.md",
}
SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}
INDEX_FILES = ("index", "index.h5", "meta.json")


@dataclass(frozen=True)
class SourceFiles:
    train: list[str]
    evaluation: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """The test split, where there is a validation split too."""
    unread: list[str] = field(default_factory=list)
    """Files in a folder whose ending is no format of ours."""


def check_source(source: DataSource) -> None:
    """Raise for what can be known to be wrong without reading the data or asking a hub."""
    if source.options.transforms and not os.path.isfile(source.options.transforms):
        hint = "A relative path starts at the dataset config's folder."
        raise InputError(f"The transform {source.options.transforms} ({source.where}) does not exist.", hint)
    if not _hub_dataset(source):
        find_files(source)
    elif not importlib.util.find_spec("datasets"):
        raise InputError(
            f"{source.path} is no file, and hub datasets need the `datasets` package.", "pip install datasets"
        )


def find_files(source: DataSource) -> SourceFiles:
    """The source's files by split, in a fixed order. A hub's dataset is downloaded. Raises if there are none."""
    hub_dataset = _hub_dataset(source)
    if hub_dataset:
        return _download(*hub_dataset[:3])
    path = os.path.expanduser(source.path)
    if path.startswith("python:"):
        path = os.path.join(glob.escape(sysconfig.get_path("stdlib")), path.removeprefix("python:"))
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    if not matches:
        raise InputError(
            f"The data {source.path} ({source.where}) does not exist.",
            "Supply it, or name yours with --data FILE or --dataset_config. Paths start at the working directory.",
        )
    unread: list[str] = []
    files = list(dict.fromkeys(file for match in matches for file in _files_in(match, unread)))
    if not files:
        raise InputError(
            f"{source.path} ({source.where}) has no data files.", f"Known endings: {' '.join(FORMAT_BY_ENDING)}."
        )
    found = _by_split(files, path) if os.path.isdir(path) else SourceFiles(files)
    return replace(found, unread=unread)


def left_out_notes(source_name: str, files: SourceFiles) -> list[str]:
    """What the user should hear about the files that are not trained on."""
    notes = []
    if files.unread:
        count = len(files.unread)
        notes.append(f"{source_name}: {count} files of other kinds are not read, such as {files.unread[0]}.")
    if files.evaluation:
        count = len(files.evaluation) + len(files.unused)
        notes.append(f"{source_name}: {count} validation or test files are not trained on.")
    return notes


def _hub_dataset(source: DataSource) -> list[str] | None:
    """The name, and the config and split if given, of `hf:NAME[:CONFIG[:SPLIT]]` or `owner/name`."""
    if source.path.startswith("hf:"):
        return source.path.removeprefix("hf:").lstrip("/").removeprefix("datasets/").split(":")
    if source.named_by_flag and "/" in source.path and is_hub_name(source.path):
        return [source.path]
    return None


def _files_in(path: str, unread: list[str]) -> list[str]:
    """The data files at or under `path`. A folder's other files are added to `unread`."""
    if not os.path.isdir(path):
        return [path]
    # FM9G's indexed folder. Its index only holds the offsets of lines, so either dialect, or none, will do.
    indexed = os.path.join(path, "data.jsonl")
    if os.path.isfile(indexed) and any(os.path.exists(os.path.join(path, name)) for name in INDEX_FILES):
        return [indexed]
    try:
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None
    known = []
    for entry in entries:
        if entry.name.startswith((".", "__")) or entry.name.lower() in NOT_DATA:
            continue
        if entry.is_dir() or format_ending(entry.name) in FORMAT_BY_ENDING:
            known.append(entry.path)
        else:
            unread.append(entry.path)
    return [file for child in known for file in _files_in(child, unread)]


def _by_split(files: list[str], root: str) -> SourceFiles:
    split_of = {file: _split_named_in(os.path.relpath(file, root)) for file in files}
    if "train" not in split_of.values():
        return SourceFiles(files)
    train = [file for file in files if split_of[file] in ("train", None)]
    validation = [file for file in files if split_of[file] == "validation"]
    test = [file for file in files if split_of[file] == "test"]
    if validation:
        return SourceFiles(train, evaluation=validation, unused=test)
    return SourceFiles(train, evaluation=test)


def _split_named_in(path: str) -> Split | None:
    words = re.split(r"[^a-z]+", path.lower())
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def _download(name: str, config: str = "", split: str = "") -> SourceFiles:
    import datasets

    try:
        loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # The library has no common base for its errors.
        hint = "Check the name and the network. A local path must exist; a config goes as hf:NAME:CONFIG."
        raise InputError(f"Cannot load the dataset {name}: {first_line(error)}", hint) from None
    files = {key: [file["filename"] for file in part.cache_files] for key, part in loaded.items()}
    if not split:
        split = "train" if len(files) > 1 else next(iter(files))
    if split not in files:
        raise InputError(f"{name} has no split {split!r}.", f"It has {', '.join(files)}: write hf:{name}::SPLIT.")
    held_out = [key for key in ("validation", "test") if key in files and key != split]
    return SourceFiles(files[split], evaluation=files[held_out[0]] if held_out else [])
