"""Reading every stored byte of a run, and naming what is not as it was written. Nothing is changed."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.data.cache.index import RowSummary, SourceRows
from launcher.errors import LaunchError
from launcher.launch.frozen_job import FrozenJob
from launcher.retry import ANSWERS, retrying
from launcher.runs.checkpoints import Checkpoint, read_checkpoint, step_folders, was_checkpoint
from launcher.runs.integrity import checksum_damage
from launcher.runs.job_files import NAME_OF_CONFIG, NAME_OF_JOB, is_sound_config, is_sound_script, read_whole
from launcher.runs.manifest import EXPORT_MARK_NAME, MANIFEST_NAME, SCORE_NAME, ExportMark, FileChecksums, Score
from launcher.runs.metrics import Committed, Saved, read_trainer_events
from launcher.runs.paths import RunPaths
from launcher.runs.record import RunRecord, is_altered
from launcher.runs.record_copies import how_to_restore, is_sound, list_copies
from launcher.runs.speed import SpeedRecord
from launcher.shared_fs import list_fresh
from launcher.snapshots.store import is_whole
from launcher.storage import Record

OF_TENSORS = "A resume passes this checkpoint over."
OF_GONE = "A resume goes on from the one before, if there is one."
OF_PINNED = "A rollback goes back to an earlier one, if there is one."
OF_BASE = "Put it back, or start a run with --pretrained_model NEW_PLACE --resume CHECKPOINT."
OF_SIDE_FILE = "A resume needs none of it, and writes it again."
OF_SCORE = "The checkpoint is ranked by its evaluation in metrics.jsonl. Its tensors are not affected."
OF_FINAL = "Unless you have edited it, remove final/ and resume: that exports it again."
OF_CACHE = "The run's next start makes it again; to be sure of that, remove it."
OF_COPY = "If it is the latest launch's, copy run.json over it; otherwise remove it."
OF_SCRIPT = (
    "A resume writes it again. An edit does not reach a job that is queued: its scheduler has a copy, "
    "and a task of a Slurm array refuses it."
)
OF_JOB = "It is not used as it is: a job that needs it writes it again. You may remove it."
OF_SPEED = "The run's next start chooses again, which may change how its losses are rounded."
OF_SNAPSHOT = "No job starts from it. A resume takes a new one, of the code as it is then."
OF_UNREADABLE = "It may be whole. Verify again once the file system works."


class Damage(Record):
    path: str
    problem: str
    remedy: str
    is_unreadable: bool = False
    """If so, it is not known to be damaged."""


class Verification(Record):
    """The fields of `fmlaunch verify --json`."""

    run_id: str
    checked: list[str]
    """The files of its launches, the checkpoints, the export and the row indexes."""
    damage: list[Damage]
    unchecked: list[str]
    """What could not be checked, and why."""


def verify_run(paths: RunPaths, on_start: Callable[[str], None] = lambda _: None) -> Verification:
    """`on_start` is told of each thing before it is read."""
    result = Verification(run_id=paths.run_id, checked=[], damage=[], unchecked=[])

    def check(path: Path, damage: Iterator[Damage]) -> None:
        on_start(str(path))
        try:
            found = list(damage)
        except LaunchError as error:
            found = [Damage(path=str(path), problem=error.message, remedy=OF_UNREADABLE, is_unreadable=True)]
        if os.path.exists(path) or not path.name.isdecimal():  # Otherwise the run has pruned it meanwhile.
            result.checked.append(str(path))
            result.damage.extend(found)

    check(paths.record, _record_damage(paths))
    for path, damage in _files_of_launches(paths, result.unchecked):
        check(path, damage)
    saves = max((event.sequence for event in read_trainer_events(paths) if isinstance(event, Committed)), default=0)
    checkpoints: list[Checkpoint] = []
    folders = sorted(filter(was_checkpoint, step_folders(paths.checkpoints)), key=lambda path: -int(path.name))
    for folder in folders:
        check(folder, _checkpoint_damage(folder, checkpoints))
    if os.path.isdir(paths.final):
        check(paths.final, _export_damage(paths.final, result.unchecked))
    elif any(isinstance(event, Saved) and event.final for event in read_trainer_events(paths)):
        result.unchecked.append(f"{paths.final} is no longer there; a resume exports it again.")

    latest = max(checkpoints, key=lambda checkpoint: checkpoint.sequence, default=None)
    if saves > (latest.sequence if latest else 0) and len(checkpoints) == len(folders):
        result.damage.append(Damage(path=str(paths.checkpoints), problem="lacks the run's latest save", remedy=OF_GONE))
    spike = latest.manifest.state.open_spike if latest else None
    if spike and spike.kept is not None and paths.checkpoints / str(spike.kept) not in folders:
        problem = f"is gone, and was the last from before the spike of step {spike.step}"
        result.damage.append(Damage(path=str(paths.checkpoints / str(spike.kept)), problem=problem, remedy=OF_PINNED))
    base = latest.manifest.base.name if latest and latest.manifest.base else ""
    if os.path.isabs(base) and not _exists(Path(base)):
        result.damage.append(Damage(path=base, problem="is gone, and was the adapter's base", remedy=OF_BASE))
    elif base:
        result.unchecked.append(f"{base}, the adapter's base: a resume and an export compare it with its checksum.")
    if latest and not latest.manifest.row_indexes:
        result.unchecked.append("The token cache: version 0.1.0 did not record which of its files a run uses.")
    for name in latest.manifest.row_indexes if latest else ():
        prefix = Path(os.path.normpath(paths.checkpoints / name))
        if prefix.with_suffix(".json").exists():
            check(prefix, _cache_damage(prefix, result.unchecked))
        else:
            result.unchecked.append(f"{prefix} is no longer in the token cache; the run's next start makes it again.")
    return result


def _file_damage(folder: Path, files: FileChecksums, remedy: str) -> Iterator[Damage]:
    for name, problem in checksum_damage(folder, files, from_disk=True).items():
        yield Damage(path=str(folder / name), problem=problem.removeprefix(f"{name} "), remedy=remedy)


def _record_damage(paths: RunPaths) -> Iterator[Damage]:
    record = RunRecord.read(paths.record)
    if not record or is_altered(paths):
        problem = "differs from every launch's own record" if record else "is garbled"
        yield Damage(path=str(paths.record), problem=problem, remedy=how_to_restore(paths))
    for copy in list_copies(paths):
        if not is_sound(copy):
            yield Damage(path=str(copy), problem="fails its checksum", remedy=OF_COPY)


def _files_of_launches(paths: RunPaths, unchecked: list[str]) -> Iterator[tuple[Path, Iterator[Damage]]]:
    """Those that this run has, each with what is wrong with it."""
    if _exists(paths.job_script_checksum):
        yield paths.job_script, _unless(lambda: is_sound_script(paths), paths.job_script, OF_SCRIPT)
    elif _exists(paths.job_script):
        unchecked.append(f"{paths.job_script} has no checksum: version 0.1.0 stored none, or it was removed.")
    if _exists(paths.jobs):
        yield paths.jobs, _job_damage(paths.jobs, unchecked)
    if _exists(paths.speed):
        yield paths.speed, _unless(lambda: SpeedRecord.read(paths.speed) is not None, paths.speed, OF_SPEED)
    with contextlib.suppress(LaunchError):  # That has been said of the record itself.
        record = RunRecord.read(paths.record)
        if record and record.code:
            code, archive = record.code.digest, paths.snapshots / f"{record.code.digest}.zip"
            if _exists(archive):
                yield archive, _unless(lambda: is_whole(paths.snapshots, code), archive, OF_SNAPSHOT)


def _exists(path: Path) -> bool:
    """One that cannot be looked up counts, so that it is shown as unreadable."""
    try:
        path.stat()
    except OSError as error:
        return error.errno not in ANSWERS
    return True


def _unless(is_sound: Callable[[], bool], path: Path, remedy: str) -> Iterator[Damage]:
    if not is_sound():
        yield Damage(path=str(path), problem="fails its checksum", remedy=remedy)


def _job_damage(folder: Path, unchecked: list[str]) -> Iterator[Damage]:
    for name in sorted(retrying(lambda: list_fresh(folder), f"list {folder}")):
        path = folder / name
        if NAME_OF_CONFIG.fullmatch(name) and not is_sound_config(path):
            yield Damage(path=str(path), problem="fails its checksum", remedy=OF_JOB)
        elif NAME_OF_JOB.fullmatch(name):
            if not FrozenJob.read(path):
                yield Damage(path=str(path), problem="fails its checksum", remedy=OF_JOB)
            elif "checksum" not in json.loads(read_whole(path)):
                unchecked.append(f"{path} has no checksum: version 0.1.0 stored none, or it was removed.")


def _checkpoint_damage(folder: Path, readable: list[Checkpoint]) -> Iterator[Damage]:
    """Adds it to `readable`, if its manifest is."""
    checkpoint = read_checkpoint(folder)
    if not checkpoint:
        yield Damage(path=str(folder / MANIFEST_NAME), problem="is missing or garbled", remedy=OF_TENSORS)
        return
    readable.append(checkpoint)
    yield from _file_damage(folder, checkpoint.tensor_files, OF_TENSORS)
    yield from _file_damage(folder, checkpoint.side_files, OF_SIDE_FILE)
    score = folder / SCORE_NAME
    if _exists(score):
        yield from _unless(lambda: Score.read(score) is not None, score, OF_SCORE)


def _export_damage(folder: Path, unchecked: list[str]) -> Iterator[Damage]:
    mark = ExportMark.read(folder / EXPORT_MARK_NAME)
    if not mark:
        yield Damage(path=str(folder / EXPORT_MARK_NAME), problem="is missing or garbled", remedy=OF_FINAL)
    elif not mark.files:
        unchecked.append(f"{folder}: version 0.1.0 stored no checksums for it.")
    else:
        yield from _file_damage(folder, mark.files, OF_FINAL)


def _cache_damage(prefix: Path, unchecked: list[str]) -> Iterator[Damage]:
    summary = RowSummary.read(prefix.with_suffix(".json"))
    if summary and summary.checked_bytes is None:
        unchecked.append(f"{prefix}: version 0.1.0 stored no checksums for the order of its rows.")
    damaged = SourceRows("", prefix, summary).damaged_files() if summary else [prefix.with_suffix(".json")]
    for path in damaged:
        yield Damage(path=os.path.normpath(path), problem="is missing, or fails its checksum", remedy=OF_CACHE)
