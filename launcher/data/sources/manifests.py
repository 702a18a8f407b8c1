"""Folders that say for themselves which of their files are the data. The rest is often that data over again."""

import functools
import glob
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.data.sources.cards import configs_on_card
from launcher.data.sources.compression import reading
from launcher.data.sources.left_out import Reason, some_of
from launcher.data.sources.splits import Split, declared_splits
from launcher.errors import InputError
from launcher.storage import JsonObject

INDEX_FILES = ("index", "index.h5", "meta.json")
LARGEST_MANIFEST = 2**24


@dataclass(frozen=True)
class Manifest:
    members: Mapping[str, Split | None]
    """The paths of the files or folders that hold the data, with their splits if it declares any."""
    others: Reason
    """Why anything else under the folder is left out."""
    doubts: tuple[str, ...] = ()

    @functools.cached_property
    def folders(self) -> set[str]:
        """Those that hold a member, at any depth."""
        folders = set()
        for path in self.members:
            while (path := os.path.dirname(path)) not in folders:
                folders.add(path)
        return folders


def manifest_of(folder: str, names: Collection[str], is_read_whole: bool) -> Manifest | None:
    """Raises if the data cannot be told from the rest.

    A glob makes its own choice of versions, configs and splits, so only a folder that `is_read_whole` is asked those.
    """
    manifest = _saved_dataset(folder, names) or _main_revision(folder, names)
    if manifest or not is_read_whole:
        return manifest
    _refuse_unknown_versions(folder, names)
    return (
        _indexed_folder(folder, names)
        or _saved_splits(folder, names)
        or _cached_dataset(folder, names)
        or _dataset_card(folder, names)
    )


def reasons_in_folder(folder: str, names: Collection[str]) -> dict[str, Reason]:
    """For the names that are a tool's own here, though elsewhere they could be data."""
    bookkeeping: list[str] = []
    if "data.jsonl" in names:
        bookkeeping += INDEX_FILES
    if "state.json" in names and "dataset_info.json" in names:
        bookkeeping.append("state.json")
    if "snapshots" in names and "blobs" in names:
        bookkeeping += ("blobs", "refs", "trees")
    # Our work folder is ./data by default, which is also where people keep their data.
    ours: list[str] = []
    if "checkpoints" in names and os.path.isdir(os.path.join(folder, "checkpoints", "logs")):
        ours += ("checkpoints", "tensorboard", "sweeps")
    if "cache" in names and glob.glob(os.path.join(glob.escape(folder), "cache", "v[0-9]*", "tokens")):
        ours.append("cache")
    return dict.fromkeys(bookkeeping, Reason.BOOKKEEPING) | dict.fromkeys(ours, Reason.OUR_OUTPUT)


def _indexed_folder(folder: str, names: Collection[str]) -> Manifest | None:
    """FM9G's. Its index only holds the offsets of lines, so either dialect, or none, will do."""
    if "data.jsonl" in names and any(name in names for name in INDEX_FILES):
        return Manifest({os.path.join(folder, "data.jsonl"): None}, Reason.NOT_INDEXED)
    return None


def _saved_dataset(folder: str, names: Collection[str]) -> Manifest | None:
    """Of `Dataset.save_to_disk`, which leaves the shards of an earlier save in place."""
    listed = _json_object(folder, "state.json", names).get("_data_files")
    if not isinstance(listed, list) or not all(isinstance(one, dict) and "filename" in one for one in listed):
        return None
    files = [os.path.join(folder, str(one["filename"])) for one in listed]
    missing = [file for file in files if not os.path.lexists(file)]
    doubts = (f"Missing, though state.json lists them: {some_of(missing)}.",) if missing else ()
    return Manifest(dict.fromkeys(files), Reason.NOT_SAVED, doubts)


def _saved_splits(folder: str, names: Collection[str]) -> Manifest | None:
    """Of `DatasetDict.save_to_disk`."""
    listed = _json_object(folder, "dataset_dict.json", names).get("splits")
    if not isinstance(listed, list):
        return None
    # People delete the splits that they do not need.
    present = {name: [os.path.join(folder, name)] for name in map(str, listed) if name in names}
    return _of_splits(folder, present, Reason.NOT_SAVED)


def _cached_dataset(folder: str, names: Collection[str]) -> Manifest | None:
    """Of `load_dataset`, which writes NAME-SPLIT.arrow. The results of `map` and `shuffle` go beside that."""
    info = _json_object(folder, "dataset_info.json", names)
    if not isinstance(info.get("splits"), dict):
        return None
    start = re.escape(str(info.get("dataset_name") or info.get("builder_name")))
    files = {}
    for split in info["splits"]:
        shard = re.compile(rf"{start}-{re.escape(split)}(-\d+-of-\d+)?\.arrow")
        files[split] = [os.path.join(folder, name) for name in names if shard.fullmatch(name)]
    return _of_splits(folder, files, Reason.DERIVED) if any(files.values()) else None


def _dataset_card(folder: str, names: Collection[str]) -> Manifest | None:
    configs = configs_on_card(folder) if "README.md" in names else {}
    if not configs:
        return None
    files: dict[str, list[str]] = {}
    for config in configs.values():
        for split, paths in config.items():
            files.setdefault(split, []).extend(paths)
    doubts = [_may_overlap(folder, "configs", list(configs))] if len(configs) > 1 else []
    return _of_splits(folder, files, Reason.NOT_ON_CARD, doubts)


def _of_splits(folder: str, paths: Mapping[str, list[str]], others: Reason, doubts: Sequence[str] = ()) -> Manifest:
    splits = declared_splits(list(paths))
    training = [name for name, split in splits.items() if split == "train"]
    if len(training) > 1:
        doubts = [*doubts, _may_overlap(folder, "splits", training)]
    members: dict[str, Split | None] = {}
    # A file that is listed under two splits is trained on, or else evaluated on.
    for name in sorted(paths, key=lambda name: (name in training, splits[name] != "unused")):
        members |= dict.fromkeys(paths[name], splits[name])
    return Manifest(members, others, tuple(doubts))


def _may_overlap(folder: str, kind: str, names: list[str]) -> str:
    return (
        f"Several {kind} of {folder} are trained on, and may hold the same records: {some_of(names)}. "
        "For one of them, name its folder or its files."
    )


def _main_revision(folder: str, names: Collection[str]) -> Manifest | None:
    """The `snapshots` of a repository in the hub's cache. Each is a whole revision of it."""
    repository, name = os.path.split(os.path.abspath(folder))
    revisions = sorted(name for name in names if re.fullmatch(r"[0-9a-f]{40}", name)) if name == "snapshots" else []
    if len(revisions) < 2:
        return None
    main = Path(repository, "refs", "main")
    with reading(str(main)):
        revision = main.read_text(errors="replace").strip() if main.is_file() else ""
    if revision not in revisions:
        raise InputError(
            f"{folder} holds {len(revisions)} revisions of one dataset, and none of them is main.",
            f"Name the one that you mean, such as {os.path.join(folder, revisions[0])}.",
        )
    return Manifest({os.path.join(folder, revision): None}, Reason.OTHER_REVISION)


def _refuse_unknown_versions(folder: str, names: Collection[str]) -> None:
    is_iceberg = "metadata" in names and glob.glob(os.path.join(glob.escape(folder), "metadata", "*.metadata.json"))
    if is_iceberg or "_delta_log" in names or ".hoodie" in names:
        files = os.path.join(folder, "**", "*.parquet")
        raise InputError(
            f"{folder} is a Delta, Iceberg or Hudi table, whose files also hold the rows of its earlier versions.",
            f"Write it out as plain Parquet. If it was only ever added to, name '{files}'.",
        )
    builds = sorted(
        name
        for name in names
        if re.fullmatch(r"[0-9a-f]{16,64}", name) and os.path.isfile(os.path.join(folder, name, "dataset_info.json"))
    )
    if len(builds) > 1:
        raise InputError(
            f"{folder} holds {len(builds)} builds of one dataset, as the datasets library caches them.",
            f"Name the one that you mean, such as {os.path.join(folder, builds[0])}.",
        )


def _json_object(folder: str, name: str, names: Collection[str]) -> JsonObject:
    """Empty if the file is anything else: it may be data that happens to have a manifest's name."""
    if name not in names:
        return {}
    path = Path(folder, name)
    with reading(str(path)):
        text = path.read_bytes() if path.is_file() and path.stat().st_size < LARGEST_MANIFEST else b""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
