"""What each launch leaves in the log folder: its settings, command, versions and git state; and its job's id."""

import itertools
import logging
import os
import platform
import shlex
import socket
import subprocess
import time

import launcher
from launcher import formats
from launcher.config.fields import SettingValue
from launcher.config.secrets import without_secrets
from launcher.config.settings import SPECS, TRAIN_SPECS, ReportedValue, Settings, StoredSettings
from launcher.errors import InputError
from launcher.retry import retrying
from launcher.runs.events import Ended, Started, read_events
from launcher.runs.paths import RunPaths
from launcher.runs.record_copies import (
    checksum_in_name,
    checksum_of,
    copy_path,
    how_to_restore,
    is_sound,
    list_copies,
    own_copy,
)
from launcher.storage import Record, RecordFile, write_text

logger = logging.getLogger(__name__)

RECORDED_PACKAGES = ("torch", "transformers", "tokenizers", "numpy")
SHARED_LAUNCH_KEYS = ("entry", "module", "scheduler", "nnodes", "n_gpus", "device")


class RunFolders(Record):
    """Absolute paths."""

    checkpoints: str
    logs: str
    tensorboard: str


class ReportedGpu(Record):
    index: int
    uuid: str | None
    name: str | None
    memory_gib: float | None


class DryRun(Record):
    """What a launch will do: the fields of `--dry-run --json`."""

    run_id: str
    settings: dict[str, ReportedValue]
    command: list[str]
    """torchrun and its arguments. Each `$` of an entry point's argument is doubled, since torchrun expands it."""
    entry_args: list[str]
    env: dict[str, str]
    """Only the variables that fmlaunch sets."""
    paths: RunFolders
    gpus: list[ReportedGpu]
    start: str | None
    """Where the bundled entry point will start from, in words."""
    warnings: list[str]
    """With the problems that would stop the launch."""
    script: str | None
    """The job's script, if other machines are to run it."""


class GitState(Record):
    commit: str | None
    branch: str | None
    dirty: bool


class Code(Record):
    """The user's code at one moment."""

    digest: str
    """Of its files. `snapshots/DIGEST.json` lists them, and `snapshots/DIGEST.zip` has them."""
    commit: str | None = None
    diff: str | None = None
    """The file in `snapshots/` with what was not committed. None if nothing was."""


class RunRecord(DryRun, RecordFile):
    """run.json, and each file of launches/."""

    FORMAT = formats.RUN_RECORD

    given: StoredSettings
    """What the user asked for, from which `resume` launches again."""
    directory: str
    host: str
    time: float
    versions: dict[str, str]
    git: GitState | None
    code: Code | None = None

    @property
    def requested(self) -> Settings:
        return Settings.from_stored(self.given, self.versions.get("fmlaunch", "(unknown)"))

    @property
    def shareable_settings(self) -> dict[str, SettingValue]:
        """Those that shape the training, for others to see. Shell lines may hold keys, and are left out."""
        values = {key: one.value for key, one in self.settings.items()}
        for key in ("model_config", "dataset_config"):  # As they were named, and not as a job's copies are.
            values[key] = self.given.given[key].value if key in self.given.given else SPECS[key].default
        if values.get("data"):
            values["dataset_config"] = ""
        if values.get("epochs"):
            values["train_iters"] = None
        if "config" not in self.given.given and (values.get("pretrained_model") or values["model_config"]):
            values["config"] = ""  # Its default names a model, which this run does not have.
        has_settings = bool(values.get("pass_settings") or not (values.get("entry") or values.get("module")))
        keys = [key for key, spec in TRAIN_SPECS.items() if has_settings and not spec.inert and key != "model_unique"]
        shown = {key: values.get(key, SPECS[key].default) for key in (*keys, *SHARED_LAUNCH_KEYS)}
        return shown | {"arguments": shlex.join(without_secrets(self.given.extra_args))}


class SubmittedJob(Record):
    scheduler: str
    job: str
    """Its id."""


class Submission(SubmittedJob, RecordFile):
    """submission.json: the run's latest job in a queue."""

    FORMAT = formats.SUBMISSION

    time: float
    cluster: str = ""
    """Where the scheduler has several, and it is not the local one."""

    @property
    def address(self) -> str:
        """What a `Scheduler` takes for the job's id."""
        return f"{self.job};{self.cluster}" if self.cluster else self.job


def make_folders(paths: RunPaths) -> None:
    try:
        for folder in (paths.control, paths.launches):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {paths.logs}: {error.strerror}.", "Choose another --work_dir.") from None


def record_launch(paths: RunPaths, requested: Settings, plan: DryRun, code: Code | None = None) -> None:
    record = RunRecord(
        **dict(plan),
        given=requested.to_stored(),
        directory=os.getcwd(),
        host=socket.gethostname(),
        time=time.time(),
        versions=_versions(),
        git=_git_state(),
        code=code,
    )
    record.write(copy_path(paths, record.to_json()))
    record.write(paths.record)


def restore_record(paths: RunPaths) -> bool:
    """After a refusal: makes the last launch that trained the run's record again. Returns whether that changed it."""
    events = read_events(paths)
    trained = [
        start
        for start, end in itertools.pairwise(events)
        if isinstance(start, Started) and isinstance(end, Ended) and end.step
    ]
    if not trained:
        return False
    # Node 0 records each launch just before it starts, so both times are from one clock.
    launches = {copy: RunRecord.read(copy) for copy in list_copies(paths) if is_sound(copy)}
    host, began = trained[-1].host, trained[-1].time
    earlier = [(one.time, copy) for copy, one in launches.items() if one and one.host == host and one.time <= began]
    if not earlier:
        return False
    _, copy = max(earlier)
    if launches[copy] == RunRecord.read(paths.record):
        return False
    # As it is, since its checksum would not fit it with the fields of a later release.
    retrying(lambda: write_text(paths.record, copy.read_text()), f"write {paths.record}")
    return True


def read_record(paths: RunPaths) -> RunRecord:
    """In the place of a garbled one, its copy."""
    record = RunRecord.read(paths.record)
    if record:
        return record
    if not list_copies(paths) and not paths.record.exists():
        hint = "If it is a sweep's, start the sweep again: that goes on with what is unfinished."
        raise InputError(f"Run {paths.run_id} has no record: it never started, or its folder was removed.", hint)
    copy = own_copy(paths)
    record = RunRecord.read(copy) if copy else None
    if not record:
        raise InputError(f"{paths.record} is damaged.", how_to_restore(paths))
    logger.warning(f"{paths.record} is damaged, so its copy {copy} is used.")
    return record


def is_altered(paths: RunPaths) -> bool:
    """Whether run.json can be read, but is not as any launch wrote it. Version 0.1.0 left only copies to compare."""
    record, checksum, copies = RunRecord.read(paths.record), checksum_of(paths.record), list_copies(paths)
    if not record or not copies or checksum in map(checksum_in_name, copies):
        return False
    return not any(RunRecord.read(copy) == record for copy in copies if not checksum_in_name(copy))


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"fmlaunch": launcher.__version__, "python": platform.python_version()}
    for name in RECORDED_PACKAGES:
        versions.update((name, found.version) for found in metadata.distributions(name=name))
    return versions


def _git_state() -> GitState | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=2)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = output.decode(errors="replace").splitlines()
    head = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# branch."))
    dirty = any(not line.startswith("#") for line in lines)
    return GitState(commit=head.get("branch.oid"), branch=head.get("branch.head"), dirty=dirty)
