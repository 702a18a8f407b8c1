"""Files that hold the same data as others: links, copies, and one dataset in two forms."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from launcher.data.sources.compression import COMPRESSED_ENDINGS, detect_compression, open_unpacked
from launcher.data.sources.left_out import Reason
from launcher.data.sources.readers import FORMAT_BY_ENDING

FileIdentity = tuple[int, int, int, int] | str

# What Finder, Explorer, browsers and people put before the ending of a copy.
COPY_MARK = re.compile(r"( (- )?copy( \(?\d+\)?)?| ?\((copy|\d+)\)|[._-](bak|backup|old|orig|copy))(?=\.[^/]*$)", re.I)
COMPARED_BYTES = 2**16
SHARD_NUMBER = re.compile(r"[-_.](\d+)-of-(\d+)(-[0-9a-f]{16})?$")
# A repository keeps each form of its data in a folder such as these.
FORM_FOLDERS = {"data", *(ending[1:] for ending in FORMAT_BY_ENDING)}


def identity(path: str, stat: os.stat_result) -> FileIdentity:
    """The same for all links to a file. Some network file systems give no inode numbers, or reuse them."""
    return (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns) if stat.st_ino else os.path.realpath(path)


def linked_copies(files: Iterable[str], stats: Mapping[str, os.stat_result]) -> dict[str, Reason]:
    """Each file that an earlier one is a link to, or the other way round."""
    first: dict[FileIdentity, str] = {}
    return {file: Reason.SAME_FILE for file in files if first.setdefault(identity(file, stats[file]), file) != file}


def named_copies(files: Iterable[str], stats: Mapping[str, os.stat_result]) -> dict[str, Reason]:
    """Each file that both its name and its start make a copy of another, as of `a.csv` are `a.csv.gz` and `a (1).csv`.

    The name alone would not do: Explorer numbers a batch of different files in the same way.
    """
    by_original: dict[str, list[str]] = {}
    for file in files:
        by_original.setdefault(_original_name(file), []).append(file)
    copies: dict[str, Reason] = {}
    for group in by_original.values():
        if len(group) == 1:
            continue
        # A plain file is read by several processes; and of two, the longer is the one that was added to.
        group.sort(key=lambda file: (file.lower().endswith(COMPRESSED_ENDINGS), -stats[file].st_size, len(file)))
        first: dict[bytes, str] = {}
        copies |= {file: Reason.COPY for file in group if first.setdefault(_start(file), file) != file}
    return copies


def doubts_about_copies(files: Sequence[str]) -> list[str]:
    """For files that are all read, though only a format, a copy's mark or a count of shards tells their names apart."""
    present = set(files)
    first: dict[tuple[str, str], tuple[str, tuple[str, int]]] = {}
    places: dict[str, str] = {}
    pairs = []
    for file in files:
        original = _original_name(file)
        folder, _, name = original.rpartition("/")
        stem, ending, shard = _parts_of(name)
        if original != file and original in present:
            pairs.append((original, file))
        elif ending in FORMAT_BY_ENDING:
            if folder not in places:
                places[folder] = "/".join(part for part in folder.split("/") if part.lower() not in FORM_FOLDERS)
            form = ending, shard[1] if shard else 0
            other, other_form = first.setdefault((places[folder], stem), (file, form))
            if other_form != form:
                pairs.append((other, file))
    if not pairs:
        return []
    more = f", as may {len(pairs) - 1:,} more pairs" if len(pairs) > 1 else ""
    return [
        f"{pairs[0][0]!r} and {pairs[0][1]!r} are both read, but may hold the same records{more}. "
        "If so, name the files that you mean by a glob."
    ]


def missing_shards(files: Iterable[str]) -> list[str]:
    """A sentence for each set of numbered shards that is not whole."""
    sets: dict[tuple[str, int], set[int]] = {}
    for file in files:
        if "-of-" in file:
            stem, _, shard = _parts_of(_original_name(file))
            if shard:
                sets.setdefault((stem, shard[1]), set()).add(shard[0])
    return [
        f"Only {len(found):,} of the {total:,} shards of {stem!r} are there."
        for (stem, total), found in sets.items()
        if len(found) < total
    ]


def _original_name(path: str) -> str:
    folder, slash, name = path.rpartition("/")
    unpacked = name.rpartition(".")[0] if name.lower().endswith(COMPRESSED_ENDINGS) else name
    return folder + slash + COPY_MARK.sub("", unpacked)


def _parts_of(name: str) -> tuple[str, str, tuple[int, int] | None]:
    """`a-00001-of-00002.csv` gives `a`, `.csv` and (1, 2)."""
    stem, dot, ending = name.rpartition(".")
    shard = SHARD_NUMBER.search(stem)
    if not shard:
        return stem, dot + ending.lower(), None
    return stem[: shard.start()], dot + ending.lower(), (int(shard[1]), int(shard[2]))


def _start(path: str) -> bytes:
    with open_unpacked(path, detect_compression(path)) as file:
        return hashlib.sha256(file.read(COMPARED_BYTES)).digest()
