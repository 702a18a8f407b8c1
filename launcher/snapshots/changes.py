"""How the code and the packages of one attempt differ from those of the attempt before."""

import os
from pathlib import Path

from launcher import formats
from launcher.runs.events import Software
from launcher.runs.paths import RunPaths
from launcher.snapshots.store import Manifest, manifest_path
from launcher.storage import RecordFile

NAMES_SHOWN = 5


class PackageList(RecordFile):
    FORMAT = formats.PACKAGES

    versions: dict[str, str]


def package_list_path(paths: RunPaths, digest: str) -> Path:
    return paths.logs / f"packages-{digest}.json"


def describe_changes(paths: RunPaths, before: Software | None, after: Software | None) -> list[str]:
    """Nothing where either is not known."""
    if not (before and after):
        return []
    changes = []
    if before.code and after.code and before.code != after.code:
        changes += _code_changes(paths, before.code, after.code)
    if changes and before.commit != after.commit:
        changes.append(f"commit {(before.commit or 'none')[:10]} -> {(after.commit or 'none')[:10]}")
    if before.packages != after.packages:
        changes.append(_package_changes(paths, before.packages, after.packages))
    return changes


def _code_changes(paths: RunPaths, *digests: str) -> list[str]:
    old, new = (Manifest.read(manifest_path(paths.snapshots, digest)) for digest in digests)
    if not (old and new):
        return ["code"]
    files = _keys_that_differ(old.files, new.files)
    root = os.path.commonpath([*old.folders, *new.folders] or ["/"])
    return [f"code: {_some([os.path.relpath(file, root) for file in files])}"] if files else []


def _package_changes(paths: RunPaths, *digests: str) -> str:
    old, new = (PackageList.read(package_list_path(paths, digest)) for digest in digests)
    if not (old and new):
        return "packages"
    names = _keys_that_differ(old.versions, new.versions)
    return "packages: " + _some(
        [f"{name} {old.versions.get(name, 'none')} -> {new.versions.get(name, 'none')}" for name in names]
    )


def _keys_that_differ(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return sorted({key for key, _ in old.items() ^ new.items()})


def _some(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
