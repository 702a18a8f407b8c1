"""Which files a source's path stands for. Every dry run imports this, so it loads no array library."""

import glob
import importlib.util
import os
import stat
import sysconfig
from dataclasses import dataclass, field

from launcher.config.dataset import DataSource
from launcher.config.locate import is_hub_name
from launcher.config.urls import refuse_url
from launcher.data.sources.binary import LARGEST_POINTER
from launcher.data.sources.compression import detect_compression
from launcher.data.sources.copies import doubts_about_copies, linked_copies, missing_shards, named_copies
from launcher.data.sources.left_out import NAMES_SHOWN, Reason, describe_left_out, some_of
from launcher.data.sources.readers import FORMAT_BY_ENDING, has_data_name, inspect_file
from launcher.data.sources.splits import Split, assign_splits, doubts_about_names
from launcher.data.sources.token_names import megatron_tokens, take_token_files
from launcher.data.sources.walk import Listing, list_files
from launcher.errors import InputError, first_line

# Of two names for one file, the one whose split comes first here is kept.
SPLIT_ORDER: tuple[Split, ...] = ("train", "validation", "test", "unused")


@dataclass(frozen=True)
class SourceFiles:
    train: list[str]
    evaluation: list[str] = field(default_factory=list)
    left_out: dict[str, Reason] = field(default_factory=dict)
    """Every other file of the source, or a folder of them."""
    doubts: list[str] = field(default_factory=list)
    """Sentences about what is read, where the names suggest a slip."""
    hold_tokens: bool = False
    """Whether they are files of token ids, and not of records."""


def check_source(source: DataSource) -> None:
    """Raise for what can be known to be wrong without going through the data or asking a hub."""
    if source.options.transforms and not os.path.isfile(source.options.transforms):
        hint = "A relative path starts at the dataset config's folder."
        raise InputError(f"The transform {source.options.transforms} ({source.where}) does not exist.", hint)
    if not hub_dataset(source):
        _, stats, hold_tokens = _regular_files(source, _local_path(source))
        first = next(iter(stats))
        # Binary files and LFS pointers are worth a look before the job has waited in a queue.
        is_suspect = not has_data_name(first) or os.path.getsize(first) <= LARGEST_POINTER
        if is_suspect and not (hold_tokens or detect_compression(first)):
            inspect_file(first, source)
    elif not importlib.util.find_spec("datasets"):
        raise InputError(
            f"{source.path} is no file, and hub datasets need the `datasets` package.", "pip install datasets"
        )


def find_files(source: DataSource) -> SourceFiles:
    """The source's files by split, in a fixed order. A hub's dataset is downloaded. Raises if there are none."""
    on_hub = hub_dataset(source)
    if on_hub:
        return _download(*on_hub[:3])
    path = _local_path(source)
    listing, stats, hold_tokens = _regular_files(source, path)
    if os.path.isdir(path):
        splits, doubts = assign_splits(list(stats), listing.declared)
        doubts += missing_shards(stats)[:NAMES_SHOWN]
    else:
        splits = dict.fromkeys(stats, "train")
        doubts = doubts_about_names([file for file in stats if hold_tokens or has_data_name(file)])

    left_out = linked_copies(sorted(stats, key=lambda file: SPLIT_ORDER.index(splits[file])), stats)
    by_split = []
    for split in SPLIT_ORDER:
        files = [file for file in stats if splits[file] == split and file not in left_out]
        left_out |= named_copies(files, stats)
        by_split.append([file for file in files if file not in left_out])
    train, validation, test, unused = by_split
    left_out |= dict.fromkeys(unused + test if validation else unused, Reason.OTHER_SPLIT)
    doubts += doubts_about_copies(train)
    empty = [file for file in train if not stats[file].st_size and (hold_tokens or has_data_name(file))]
    if empty:  # A download or a job that failed leaves such files.
        doubts.append(f"Empty: {some_of(empty)}.")
    doubts = [*dict.fromkeys(listing.doubts), *doubts]
    return SourceFiles(train, validation or test, listing.left_out | left_out, doubts, hold_tokens)


def left_out_notes(source_name: str, files: SourceFiles) -> list[str]:
    """What the user should hear about the files that are not trained on, or that perhaps should not be."""
    held_out = [f"Not trained on (evaluation data): {some_of(files.evaluation)}."] if files.evaluation else []
    return [f"{source_name}: {note}" for note in (*held_out, *describe_left_out(files.left_out), *files.doubts)]


def hub_dataset(source: DataSource) -> list[str] | None:
    """The name, and the config and split if given, of `hf:NAME[:CONFIG[:SPLIT]]` or `owner/name`."""
    if source.path.startswith("hf:"):
        return source.path.removeprefix("hf:").lstrip("/").removeprefix("datasets/").split(":")
    if source.named_by_flag and "/" in source.path and is_hub_name(source.path):
        return [source.path]
    return None


def _local_path(source: DataSource) -> str:
    path = os.path.expanduser(source.path)
    if path.startswith("python:"):
        return os.path.join(glob.escape(sysconfig.get_path("stdlib")), path.removeprefix("python:"))
    return megatron_tokens(path) or path


def _regular_files(source: DataSource, path: str) -> tuple[Listing, dict[str, os.stat_result], bool]:
    """What `path` stands for, the status of each file of it that can be read, and whether those hold token ids.

    Raises if there is none.
    """
    listing = list_files(path)
    if not listing:
        refuse_url("path", source.path, source.where)
        raise InputError(
            f"The data {source.path} ({source.where}) does not exist.",
            "Supply it, or name yours with --data FILE or --dataset_config. Paths start at the working directory.",
        )
    hold_tokens = take_token_files(listing, source)
    stats = {}
    for file in listing.files:
        if f"{file}.aria2" in listing.left_out:  # aria2 writes under the final name, and in no order.
            raise InputError(f"{file} is still being downloaded: {file}.aria2 lies beside it.", "Finish the download.")
        status = _status(file)
        if stat.S_ISREG(status.st_mode):
            stats[file] = status
        elif file == path:
            raise InputError(
                f"{file} is a pipe or a device, and data is read more than once.", "Save it as a regular file first."
            )
        else:
            listing.left_out[file] = Reason.NOT_A_FILE
    if not stats:
        raise InputError(
            " ".join([f"{source.path} ({source.where}) has no data files.", *describe_left_out(listing.left_out)]),
            f"Known endings: {' '.join(FORMAT_BY_ENDING)}. A file that you name yourself may have any.",
        )
    return listing, stats, hold_tokens


def _status(file: str) -> os.stat_result:
    try:
        return os.stat(file)
    except OSError as error:
        if os.path.islink(file):
            raise InputError(
                f"{file} is a broken link, to {os.readlink(file)}: {error.strerror}.",
                "Fetch what it points to, or remove it. To copy a folder of links, use cp -L.",
            ) from None
        raise InputError(f"Cannot read {file}: {error.strerror}.", "Check its folder's permissions.") from None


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
    unused = {f"the split {key}": Reason.OTHER_SPLIT for key in files if key not in (split, *held_out[:1])}
    return SourceFiles(files[split], files[held_out[0]] if held_out else [], unused)
