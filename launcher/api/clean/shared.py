"""What could go from the caches and the snapshots, which all runs of a work folder share."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from launcher.api.clean.disk import entries_of
from launcher.api.clean.needs import DIGEST, KnownRun
from launcher.data.cache.index import RowSummary
from launcher.data.cache.requests import rows_folder, tokens_folder
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.lease import Lease

CACHE_FILE = re.compile(r"\.?([0-9a-f]{24})(-[\w-]+)?\.(json|rows|pieces|suspect|shard|audit)(\.[0-9a-f]{8}\.tmp)?")
SNAPSHOT_FILE = re.compile(rf"({DIGEST.pattern})\.(json|zip|diff)")


def reason_to_keep_cache(cache: Path, runs: Sequence[KnownRun]) -> str | None:
    """What a job will ask of the cache is known only once it has saved."""
    for run in runs:
        if run.may_be_active:
            return f"run {run.paths.run_id} is {run.observed.state if run.observed.state.is_active else 'in use'}"
    locks = (entry for folder in _cache_folders(cache) for entry in entries_of(folder) if entry.suffix == ".lock")
    return "data is being prepared" if any(Lease(lock).holder() for lock in locks) else None


def unused_tokens(cache: Path, kept: Iterable[Checkpoint]) -> list[Path] | str:
    """The files that none of those checkpoints was trained from; or why that cannot be told."""
    needed: set[str] = set()
    for checkpoint in kept:
        manifest = checkpoint.manifest
        if not (manifest.row_indexes or manifest.data_history):
            return f"{checkpoint.path} is of version 0.1.0, which did not record which of its files it needs"
        needed.update(map(os.path.basename, manifest.row_indexes))
    for index in list(needed):
        file = rows_folder(str(cache)) / f"{index}.json"
        summary = RowSummary.read(file)
        if not summary and file.exists():
            return f"{file} is damaged, so it is not known which shards its run needs"
        needed.update(os.path.basename(shard).partition("-")[0] for shard, _ in (summary.shards if summary else ()))
    files = (file for folder in _cache_folders(cache) for file in entries_of(folder))
    return [file for file in files if (name := CACHE_FILE.fullmatch(file.name)) and name[1] not in needed]


def unused_snapshots(store: Path, runs: Sequence[KnownRun]) -> Iterator[Path]:
    """One that a run has ever had stays, as the record of its code."""
    needed = set().union(*(run.named_digests() for run in runs))
    for file in entries_of(store):
        if (name := SNAPSHOT_FILE.fullmatch(file.name)) and name[1] not in needed:
            yield file


def _cache_folders(cache: Path) -> list[Path]:
    return [rows_folder(str(cache)), *entries_of(tokens_folder(str(cache)))]
