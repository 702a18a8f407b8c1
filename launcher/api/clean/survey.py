"""The whole of `fmlaunch clean`: a survey of the work folder, and removing what that has found."""

import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.api.clean.disk import Removable, disk_bytes, is_behind_link
from launcher.api.clean.needs import KnownRun, known_runs, named_folders
from launcher.api.clean.runs import candidates, reason_to_stay
from launcher.api.clean.shared import reason_to_keep_cache, unused_snapshots, unused_tokens
from launcher.config.job import COMPILER_CACHE
from launcher.runs.checkpoints import UNFINISHED, unfinished_folder
from launcher.runs.events import RunState
from launcher.runs.lease import node_lease
from launcher.runs.paths import RunPaths
from launcher.runs.record import RunRecord
from launcher.storage import Record

UNUSED_TOKENS = "tokens that no kept checkpoint was trained from"
COMPILED = "compiled code, which is made again when needed"
UNUSED_SNAPSHOT = "code that no run refers to"


class Usage(Record):
    name: str
    """A run's ID, or the path of a cache or of the snapshots."""
    state: RunState | None = None
    """Only a run has one."""
    bytes: int
    removable_bytes: int


class Survey(Record):
    """The fields of `fmlaunch clean --json`."""

    usage: list[Usage]
    removable: list[Removable]
    notes: list[str]
    """Why things stay that might have been expected to go."""
    older_checkpoints_bytes: int
    """What `--keep 1` would free besides."""
    is_removed: bool = False
    failures: Sequence[str] = ()


def survey(work_dir: str, only: Sequence[RunPaths], keep: int | None) -> Survey:
    """With `only`, the caches and the snapshots are left alone."""
    surveyor = _Surveyor(work_dir)
    for run in surveyor.runs:
        is_mere_link = run.paths.checkpoints.is_symlink() and not run.paths.logs.exists()
        if run.paths in only or not (only or is_mere_link):
            surveyor.add_run(run, keep)
    if not only:
        surveyor.add_caches()
        surveyor.add_snapshots()
    return Survey(
        usage=surveyor.usage,
        removable=surveyor.removable,
        notes=surveyor.notes,
        older_checkpoints_bytes=surveyor.older_bytes,
    )


class _Surveyor:
    def __init__(self, work_dir: str) -> None:
        self.work_dir = work_dir
        self.runs = known_runs(work_dir)
        self.named = named_folders(self.runs)
        self.usage: list[Usage] = []
        self.removable: list[Removable] = []
        self.notes: list[str] = []
        self.older_bytes = 0

    def add_run(self, run: KnownRun, keep: int | None) -> None:
        paths, found = run.paths, {}
        record = RunRecord.read(paths.record)
        if not run.may_be_active:
            for folder, reason in candidates(run, keep):
                if why := reason_to_stay(folder, self.work_dir, self.named):
                    self.notes.append(f"{folder} stays: {why}.")
                else:
                    found[folder] = reason
            older = (folder for folder, _ in candidates(run, keep=1) if folder not in found)
            self.older_bytes += sum(
                disk_bytes(one) for one in older if not reason_to_stay(one, self.work_dir, self.named)
            )
        tensorboard = RunPaths(self.work_dir, paths.run_id, str(record.settings["exp_group"].value) if record else "")
        folders = (paths.checkpoints, paths.logs, tensorboard.tensorboard)
        self._add(paths.run_id, folders, found, run.observed.state, paths.run_id)

    def add_caches(self) -> None:
        cache, found = Path(self.work_dir, "cache"), {}
        why = reason_to_keep_cache(cache, self.runs)
        if not why:
            going = {one.path for one in self.removable}
            kept = (one for run in self.runs for one in run.checkpoints if str(one.path) not in going)
            tokens = unused_tokens(cache, kept)
            if isinstance(tokens, str):
                why = tokens
            else:
                found = dict.fromkeys(tokens, UNUSED_TOKENS)
            if (cache / COMPILER_CACHE).is_dir():
                found[cache / COMPILER_CACHE] = COMPILED
        if cache.exists():
            self.notes += [f"The tokens in {cache} stay: {why}."] if why else []
            self._add(str(cache), [cache], self._without_links(found))
        for other in sorted(self._other_caches() - {os.path.realpath(cache)}):
            self.notes.append(f"{other} stays: the runs of other work folders may use it.")
            self._add(other, [Path(other)], {})

    def add_snapshots(self) -> None:
        store = RunPaths(self.work_dir, "").snapshots
        if store.exists():
            found = dict.fromkeys(unused_snapshots(store, self.runs), UNUSED_SNAPSHOT)
            self._add(str(store), [store], self._without_links(found))

    def _other_caches(self) -> set[str]:
        records = filter(None, (RunRecord.read(run.paths.record) for run in self.runs))
        named = ((one.directory, str(one.settings["cache_dir"].value)) for one in records)
        paths = (os.path.realpath(os.path.join(start, os.path.expanduser(name))) for start, name in named if name)
        return set(filter(os.path.isdir, paths))

    def _without_links(self, found: dict[Path, str]) -> dict[Path, str]:
        linked = {path for path in found if is_behind_link(path, self.work_dir)}
        if linked:
            self.notes.append(
                f"{os.path.commonpath(list(linked))} has unused files, which stay: they lie behind a link."
            )
        return {path: reason for path, reason in found.items() if path not in linked}

    def _add(
        self,
        name: str,
        folders: Iterable[Path],
        found: dict[Path, str],
        state: RunState | None = None,
        run_id: str | None = None,
    ) -> None:
        items = [
            Removable(path=str(path), bytes=disk_bytes(path), reason=why, run_id=run_id) for path, why in found.items()
        ]
        total = sum(disk_bytes(Path(os.path.realpath(folder))) for folder in folders)
        self.usage.append(Usage(name=name, state=state, bytes=total, removable_bytes=sum(one.bytes for one in items)))
        self.removable += items


def remove(work_dir: str, found: Survey) -> Survey:
    """Holding a run's lock keeps a launch from starting on it meanwhile."""
    failures, removed = [], []
    for run_id, items in itertools.groupby(found.removable, key=lambda item: item.run_id):
        lease = node_lease(RunPaths(work_dir, run_id).control, 0) if run_id else None
        if lease and not lease.acquire():
            failures.append(f"Run {run_id} has just been launched, so nothing of it was removed.")
            continue
        try:
            for item in items:
                try:
                    _remove(Path(item.path), is_of_run=bool(run_id))
                    removed.append(item)
                except OSError as error:
                    failures.append(f"{item.path} could not be removed: {error.strerror}.")
        finally:
            if lease:
                lease.release()
    return found.model_copy(update={"removable": removed, "is_removed": True, "failures": failures})


def _remove(path: Path, is_of_run: bool) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif is_of_run and not path.name.startswith(UNFINISHED):  # Half of a checkpoint must never bear its name.
        shutil.rmtree(path.rename(unfinished_folder(path)))
    else:
        shutil.rmtree(path)
