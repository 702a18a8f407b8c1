"""Going through a folder, or through what a glob matches, and sorting the data from the rest."""

import fnmatch
import glob
import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from launcher.data.sources.left_out import Reason, reason_in_name
from launcher.data.sources.manifests import Manifest, manifest_of, reasons_in_folder
from launcher.data.sources.readers import has_data_name
from launcher.data.sources.splits import Split
from launcher.errors import InputError

README = re.compile(r"readme(\.(md|txt|rst))?", re.I)
# Where a download from the hub keeps its state, and what it has not finished.
DOWNLOAD_FOLDERS = {"blobs": "*.incomplete", ".cache": "huggingface/download/**/*.incomplete"}


@dataclass(slots=True)
class Entry:
    """A file or a folder, with what the folders above it have said about it."""

    path: str
    is_folder: bool
    is_link: bool = False
    reason: Reason | None = None
    manifest: Manifest | None = None
    split: Split | None = None


@dataclass
class Listing:
    files: list[str] = field(default_factory=list)
    """Their order is in the cache's keys: a glob's matches by their paths, and each folder's entries by their names."""
    left_out: dict[str, Reason] = field(default_factory=dict)
    """The path of a folder ends in a slash."""
    declared: dict[str, Split] = field(default_factory=dict)
    """The splits of the files for which a manifest gives one."""
    doubts: list[str] = field(default_factory=list)


def list_files(path: str) -> Listing | None:
    """What a file's or a folder's path, or a glob, stands for. None if there is no such thing."""
    walk = _Walk()
    if os.path.lexists(path):
        walk.add(Entry(path, os.path.isdir(path)))
        return walk.listing
    if not glob.has_magic(path) or "\0" in path:
        return None
    parts = [part for part in path.split("/") if part]
    if path.endswith("/"):
        parts.append("")
    elif parts[-1] == "**":
        parts.append("*")
    start = Entry("/" if path.startswith("/") else "", is_folder=True)
    matches = sorted(_Matcher(walk.listing.doubts).matches(start, parts), key=lambda entry: entry.path)
    if parts[-1].strip("*") and all(match.reason for match in matches):
        matches = [replace(match, reason=None) for match in matches]  # Such as *.part: nothing else can be meant.
    if "." not in parts[-1] or parts[-1].endswith("*"):
        _leave_out_other_kinds(matches)
    for match in matches:
        walk.add(match)
    return walk.listing if matches else None


def _leave_out_other_kinds(matches: list[Entry]) -> None:
    """For a glob that names no ending. Files of any ending are read only if it matches none of a data format."""
    files = [match for match in matches if not match.is_folder and not match.reason]
    has_data = any(has_data_name(file.path) and not _is_readme(file.path) for file in files)
    has_folders = any(match.is_folder and not match.reason and _holds_data(match.path) for match in matches)
    for file in files:
        if _is_readme(file.path):
            file.reason = Reason.BOOKKEEPING
        elif (has_data or has_folders) and not has_data_name(file.path):
            file.reason = Reason.OTHER_KIND


def _holds_data(folder: str) -> bool:
    return any(has_data_name(name) for _, _, names in os.walk(folder) for name in names)


def _is_readme(path: str) -> bool:
    return bool(README.fullmatch(path.rpartition("/")[2]))


class _Walk:
    """Adds files, and the files under folders, to a listing. It enters each folder once, under whatever name."""

    def __init__(self) -> None:
        self.listing = Listing()
        self.entered: dict[str, str] = {}
        self.taken: set[str] = set()

    def add(self, start: Entry) -> None:
        if not start.is_folder or start.reason:
            self._note(start)
            return
        files = []
        folders = deque([start])
        while folders:
            folder = folders.popleft()
            real = os.path.realpath(folder.path)
            if _is_loop(folder):
                self._note(replace(folder, reason=Reason.LOOP))
                continue
            if real in self.entered:
                if self.entered[real] != folder.path:  # `**` matches a folder and those under it.
                    self._note(replace(folder, reason=Reason.SAME_FILE))
                continue
            self.entered[real] = folder.path
            for entry in _entries(folder, self.listing.doubts, is_read_whole=True):
                if not entry.is_folder or entry.reason:
                    files.append(entry)
                elif entry.is_link:
                    folders.append(entry)  # Last, so that a folder goes by its own name if it has one here.
                else:
                    folders.appendleft(entry)
        for entry in sorted(files, key=lambda entry: entry.path.split("/")):
            if not entry.is_folder and _is_readme(entry.path):
                entry.reason = Reason.BOOKKEEPING
            elif not entry.reason and not has_data_name(entry.path):
                is_broken = entry.is_link and not os.path.exists(entry.path)
                entry.reason = Reason.NOT_A_FILE if is_broken else Reason.OTHER_KIND
            self._note(entry)

    def _note(self, entry: Entry) -> None:
        if entry.path in self.taken:
            return
        if not entry.reason:
            self.taken.add(entry.path)
            self.listing.left_out.pop(entry.path, None)
            self.listing.files.append(entry.path)
            if entry.split:
                self.listing.declared[entry.path] = entry.split
        elif entry.is_folder:
            self.listing.left_out[os.path.join(entry.path, "")] = entry.reason
        else:
            self.listing.left_out[entry.path] = entry.reason


class _Matcher:
    """Python's glob would follow a loop of links with `**`, and cannot ask the folders that it passes."""

    def __init__(self, doubts: list[str]) -> None:
        self.doubts = doubts
        self.searched: set[tuple[str, int]] = set()

    def matches(self, folder: Entry, parts: list[str]) -> Iterator[Entry]:
        """The entries under `folder` that the parts of a glob match."""
        if not parts:
            yield folder
        elif not folder.is_folder:
            return
        elif not glob.has_magic(parts[0]):
            yield from self._named(folder, parts)
        elif parts[0] == "**":
            yield from self._at_any_depth(folder, parts)
        else:
            pattern = re.compile(fnmatch.translate(parts[0]))
            for entry in self._visible(folder, with_hidden=parts[0].startswith(".")):
                if pattern.match(os.path.basename(entry.path)):
                    yield from self.matches(entry, parts[1:])

    def _named(self, folder: Entry, parts: list[str]) -> Iterator[Entry]:
        """What the user spells out is not judged by its name."""
        path = os.path.join(folder.path, parts[0])
        if os.path.lexists(path):
            entry = replace(folder, path=path, is_folder=os.path.isdir(path), is_link=False)
            yield from self.matches(entry, parts[1:])

    def _at_any_depth(self, folder: Entry, parts: list[str]) -> Iterator[Entry]:
        key = os.path.realpath(folder.path), len(parts)
        if key in self.searched:
            return
        if not folder.reason:  # It may yet be reached under a name that is read.
            self.searched.add(key)
        yield from self.matches(folder, parts[1:])
        below = [entry for entry in self._visible(folder, with_hidden=False) if entry.is_folder]
        for entry in sorted(below, key=lambda entry: entry.is_link):
            # A folder that is left out is searched, so that its matches can be named; but not through a link.
            if not _is_loop(entry) and not (entry.is_link and entry.reason):
                yield from self._at_any_depth(entry, parts)

    def _visible(self, folder: Entry, with_hidden: bool) -> Iterator[Entry]:
        for entry in _entries(folder, self.doubts, is_read_whole=False):
            if entry.reason is Reason.HIDDEN and (with_hidden or not os.path.basename(entry.path).startswith(".")):
                entry.reason = None  # As in a shell, `*` matches __init__.py, and `.*` what is hidden.
            if with_hidden or not os.path.basename(entry.path).startswith("."):
                yield entry


def _is_loop(folder: Entry) -> bool:
    """Whether it is a link to a folder that holds it."""
    if not folder.is_link:
        return False
    target = os.path.realpath(folder.path)
    return os.path.commonpath([target, os.path.realpath(os.path.dirname(folder.path))]) == target


def _entries(folder: Entry, doubts: list[str], is_read_whole: bool) -> list[Entry]:
    """What the folder holds, by name. The doubts of its manifest are added to `doubts`."""
    try:
        with os.scandir(folder.path or ".") as scan:
            found = {entry.name: entry for entry in scan}
    except OSError as error:
        if folder.reason:
            return []
        raise InputError(f"Cannot read {folder.path}: {error.strerror}.", "Check its permissions.") from None
    manifest = None if folder.reason else folder.manifest or manifest_of(folder.path, found, is_read_whole)
    if manifest and not folder.manifest:
        doubts += manifest.doubts
    reasons = reasons_in_folder(folder.path, found)
    entries = []
    for name in sorted(found):
        path = os.path.join(folder.path, name)
        is_link = found[name].is_symlink()
        entry = Entry(path, os.path.isdir(path) if is_link else found[name].is_dir(), is_link, split=folder.split)
        entry.reason = folder.reason or reasons.get(name) or reason_in_name(name)
        if manifest:
            _apply(manifest, entry)
        if name in DOWNLOAD_FOLDERS and entry.reason and is_read_whole:
            entries += _unfinished_downloads(entry, DOWNLOAD_FOLDERS[name])
        entries.append(entry)
    return entries


def _apply(manifest: Manifest, entry: Entry) -> None:
    if entry.path in manifest.members:
        entry.split = manifest.members[entry.path] or entry.split
    elif entry.path in manifest.folders:
        entry.manifest = manifest
    else:
        entry.reason = entry.reason or manifest.others


def _unfinished_downloads(folder: Entry, pattern: str) -> list[Entry]:
    if os.path.isdir(os.path.join(folder.path, "huggingface")):
        folder.reason = Reason.BOOKKEEPING
    paths = sorted(glob.glob(os.path.join(glob.escape(folder.path), pattern), recursive=True))
    return [Entry(path, is_folder=False, reason=Reason.UNFINISHED) for path in paths]
