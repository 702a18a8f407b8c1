"""Which files a source's path stands for, and a cheap way to notice that one has changed."""

import glob
import hashlib
import importlib.util
import os
import re
import sysconfig
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.config.dataset import DataSource
from launcher.config.locate import is_hub_name
from launcher.errors import InputError, first_line

FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".txt", ".text"], "text"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
NOT_DATA = {
    "meta.json",
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "readme.txt",
    "readme.md",
}
SPLIT_WORDS = {"train": "train", "validation": "validation", "valid": "validation", "val": "validation"} | {
    "dev": "validation",
    "test": "test",
}
SAMPLE_BYTES = 16384


@dataclass(frozen=True)
class Splits:
    train: list[str]
    evaluation: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """Files in a folder whose ending is no format of ours."""


def suffix_of(path: str) -> str:
    return os.path.splitext(path.lower().removesuffix(".gz"))[1]


def hub_dataset(source: DataSource) -> list[str] | None:
    """The name, and the config and split if given, of `hf:NAME[:CONFIG[:SPLIT]]` or `owner/name`."""
    if source.path.startswith("hf:"):
        return source.path[3:].lstrip("/").removeprefix("datasets/").split(":")
    return [source.path] if source.named_by_flag and "/" in source.path and is_hub_name(source.path) else None


def check_source(source: DataSource) -> None:
    """What can be known without reading the data or asking a hub."""
    if source.options.transforms and not os.path.isfile(source.options.transforms):
        hint = "A relative path starts at the dataset config's folder."
        raise InputError(f"The transform {source.options.transforms} ({source.where}) does not exist.", hint)
    if not hub_dataset(source):
        find_splits(source)
    elif not importlib.util.find_spec("datasets"):
        raise InputError(
            f"{source.path} is no file, and hub datasets need the `datasets` package.", "pip install datasets"
        )


def find_splits(source: DataSource) -> Splits:
    if hub := hub_dataset(source):
        return _download(*hub[:3])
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
        raise InputError(f"{source.path} ({source.where}) has no data files.", f"Known endings: {' '.join(FORMATS)}.")
    return replace(_by_split(files, path) if os.path.isdir(path) else Splits(files), unread=unread)


def _files_in(path: str, unread: list[str]) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    # An indexed folder. Its index only holds the offsets of lines, so either dialect, or none, will do.
    if os.path.isfile(indexed := os.path.join(path, "data.jsonl")) and not _has_more_data(path):
        return [indexed]
    return [file for entry in _entries(path, unread) for file in _files_in(entry.path, unread)]


def _entries(folder: str, unread: list[str]) -> list[os.DirEntry[str]]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.", "Check its permissions.") from None
    visible = [e for e in entries if not e.name.startswith((".", "__")) and e.name.lower() not in NOT_DATA]
    known = {entry.path: entry for entry in visible if entry.is_dir() or suffix_of(entry.name) in FORMATS}
    unread += [entry.path for entry in visible if entry.path not in known]
    return list(known.values())


def _has_more_data(folder: str) -> bool:
    return not any(os.path.exists(os.path.join(folder, name)) for name in ("index", "index.h5", "meta.json"))


def _by_split(files: list[str], root: str) -> Splits:
    def split_of(file: str) -> str | None:
        words = re.split(r"[^a-z]+", os.path.relpath(file, root).lower())
        return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)

    named = {file: split_of(file) for file in files}
    if "train" not in named.values():
        return Splits(files)
    validation, test = ([file for file in files if named[file] == split] for split in ("validation", "test"))
    return Splits(
        [file for file in files if named[file] in ("train", None)],
        validation or test,
        test if validation else [],
    )


def _download(name: str, config: str = "", split: str = "") -> Splits:
    import datasets

    try:
        loaded = datasets.load_dataset(name, config or None)
    except Exception as error:  # The library has no common base for its errors.
        hint = "Check the name and the network. A local path must exist; a config goes as hf:NAME:CONFIG."
        raise InputError(f"Cannot load the dataset {name}: {first_line(error)}", hint) from None
    files = {key: [file["filename"] for file in part.cache_files] for key, part in loaded.items()}
    train = split or ("train" if len(files) > 1 else next(iter(files)))
    if train not in files:
        raise InputError(f"{name} has no split {train!r}.", f"It has {', '.join(files)}: write hf:{name}::SPLIT.")
    held_out = [key for key in ("validation", "test") if key in files and key != train]
    return Splits(files[train], files[held_out[0]] if held_out else [])


def file_identity(path: str) -> list[object]:
    """Size, time and three samples: it changes with the file, and costs the same for a terabyte."""
    try:
        with open(path, "rb") as file:
            stat = os.fstat(file.fileno())
            offsets = {0, stat.st_size // 2, max(0, stat.st_size - SAMPLE_BYTES)}
            samples = b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in sorted(offsets))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Data must be a regular, readable file.") from None
    return [
        str(Path(path).resolve()),
        stat.st_size,
        stat.st_mtime_ns,
        hashlib.sha256(samples).hexdigest()[:16],
    ]
