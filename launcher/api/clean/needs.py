"""What the runs of a work folder refer to: other runs' checkpoints, rows of the token cache, and snapshots."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.api.clean.disk import entries_of
from launcher.config.model_folder import ADAPTER_CONFIG_NAME
from launcher.config.settings import StoredSettings
from launcher.launch.frozen_job import FrozenJob
from launcher.runs.checkpoints import Checkpoint, list_checkpoints
from launcher.runs.job_files import NAME_OF_JOB, read_whole
from launcher.runs.paths import RunPaths, logs_root
from launcher.runs.record import RunRecord
from launcher.schedulers.states import UNREADABLE, ObservedRun, observe_runs

DIGEST = re.compile(r"(?<![0-9a-f])[0-9a-f]{24}(?![0-9a-f])")


@dataclass(frozen=True)
class KnownRun:
    observed: ObservedRun
    checkpoints: list[Checkpoint]
    """The latest first."""

    @property
    def paths(self) -> RunPaths:
        return self.observed.paths

    @property
    def may_be_active(self) -> bool:
        """Also where its state cannot be read, or it is being launched just now."""
        run = self.observed
        return run.state.is_active or run.detail == UNREADABLE or bool(run.evidence.holder)

    def named_paths(self) -> Iterator[str]:
        """The real path of whatever its settings, its arguments, its adapters and its links may name."""
        launches: list[tuple[str, StoredSettings]] = []
        if record := RunRecord.read(self.paths.record):
            launches.append((record.directory, record.given))
        if self.may_be_active:
            jobs = (FrozenJob.read(file) for file in entries_of(self.paths.jobs) if NAME_OF_JOB.fullmatch(file.name))
            launches += [(job.directory, job.settings) for job in jobs if job]
        for directory, settings in launches:
            texts = [one.value for one in settings.given.values() if isinstance(one.value, str)]
            texts += [part for word in settings.extra_args for part in word.split("=", 1)]
            for text in filter(None, texts):
                # The work folder may have been moved since. resume_ckpt also takes a step of the run itself.
                for start in (directory, os.curdir):
                    yield os.path.realpath(os.path.join(start, os.path.expanduser(text)))
            if "resume_ckpt" in settings.given:
                yield os.path.realpath(self.paths.checkpoints / str(settings.given["resume_ckpt"].value))
        bases = [one.manifest.base.name for one in self.checkpoints if one.manifest.base]
        yield from map(os.path.realpath, filter(None, bases))
        for entry in (self.paths.checkpoints, *entries_of(self.paths.checkpoints)):
            if entry.is_symlink():
                yield os.path.realpath(entry)
            with contextlib.suppress(ValueError, LookupError, TypeError):
                yield os.path.realpath(json.loads(read_whole(entry / ADAPTER_CONFIG_NAME))["base_model_name_or_path"])

    def named_digests(self) -> set[str]:
        """Those of its snapshots are among them."""
        files = [self.paths.record, self.paths.events, *entries_of(self.paths.launches), *entries_of(self.paths.jobs)]
        return {name for file in files for name in DIGEST.findall(read_whole(file).decode(errors="replace"))}


def known_runs(work_dir: str) -> list[KnownRun]:
    """Also those that have only checkpoints, or only a job that waits in a sweep."""
    logs = Path(logs_root(work_dir))
    names = {folder.name for folder in (*entries_of(logs), *entries_of(logs.parent)) if folder.is_dir()} - {logs.name}
    observed = observe_runs([RunPaths(work_dir, name) for name in sorted(names)])
    return [KnownRun(run, list_checkpoints(run.paths.checkpoints)) for run in observed]


def named_folders(runs: Sequence[KnownRun]) -> dict[str, str]:
    """Every path that a run names, with the folders above it; and that run's ID.

    A job that is still to end may read anything in a folder that it names, which is then there with `/*` too.
    """
    named: dict[str, str] = {}
    for run in runs:
        for path in run.named_paths():
            named |= dict.fromkeys(map(str, (path, *Path(path).parents)), run.paths.run_id)
            if run.may_be_active:
                named[f"{path}/*"] = run.paths.run_id
    return named
