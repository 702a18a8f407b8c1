"""Where a launch starts: the run's own latest save, or a starting point that is applied once."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.config.job import TrainJob
from launcher.config.locate import is_hub_name
from launcher.config.parallel import StoredBatch
from launcher.config.settings import JOB_SPECS
from launcher.config.training import CheckpointSettings
from launcher.config.values import as_text
from launcher.errors import InputError
from launcher.runs.checkpoints import Checkpoint, list_checkpoints, read_checkpoint, step_folders
from launcher.runs.manifest import EXPORT_MARK_NAME, CheckpointManifest, ExportMark, StartingPoint
from launcher.runs.paths import FINAL

DamageCheck = Callable[[Checkpoint], str | None]
"""Says what is wrong with a checkpoint, if anything."""
Points = dict[str, StartingPoint]

NOTES_SHOWN = 5
# These name files, whose content is compared instead.
COMPARED_BY_CONTENT = ("model_config", "dataset_config")


@dataclass(frozen=True)
class Start:
    """What a launch takes, and from where."""

    lineage: int = 1
    """Grows with each new starting point."""
    points: Points = field(default_factory=dict)
    """The starting points that this lineage has applied, as every checkpoint records them."""
    checkpoint: Checkpoint | None = None
    weights: str = ""
    """Weights that are not a checkpoint of ours: a Hugging Face model, or an FM9G file or folder."""
    keeps_step: bool = False
    keeps_optimizer: bool = False
    keeps_data: bool = False
    is_own: bool = False
    """Whether `checkpoint` is the run's own latest save."""
    notes: tuple[str, ...] = ()

    @property
    def stored(self) -> CheckpointManifest | None:
        """The manifest of the run that this one continues."""
        return self.checkpoint.manifest if self.checkpoint and self.keeps_step else None

    @property
    def data_position(self) -> CheckpointManifest | None:
        """The manifest whose position in the data the run is to keep."""
        return self.stored if self.keeps_data else None

    @property
    def stored_batch(self) -> StoredBatch | None:
        return self.stored.batch if self.stored else None

    def describe(self) -> str:
        source = self.checkpoint.path if self.checkpoint else self.weights
        if self.checkpoint and self.keeps_optimizer and self.keeps_data:
            return f"Resuming from step {self.checkpoint.step}: {source}"
        if not source:
            return "Starting from new weights"
        if not self.keeps_step:
            return f"Starting at step 0 with only the weights of {source}"
        kept = ["weights", "step"]
        if self.keeps_optimizer:
            kept.append("optimizer")
        if self.keeps_data:
            kept.append("data position")
        return f"Starting from {source}, taking only its {', '.join(kept)}"


def choose_start(
    settings: CheckpointSettings, pretrained_model: str, folder: Path | None, damage: DamageCheck = Checkpoint.damage
) -> Start:
    """`folder` holds the run's own checkpoints, if it saves any. Raises InputError for an unusable starting point."""
    given = _given_points(settings, pretrained_model)
    checkpoints = list_checkpoints(folder) if folder else []
    notes = [_not_ours(path) for path in step_folders(folder) if not read_checkpoint(path)] if folder else []
    if not checkpoints:
        return _from_points(settings, pretrained_model, given, damage, Start(1, given, notes=_first(notes)))

    latest = checkpoints[0].manifest
    new = {
        key: point for key, point in given.items() if key not in latest.points or not point.is_same(latest.points[key])
    }
    if new:
        start = Start(latest.history + 1, latest.points | new, notes=_first(notes))
        return _from_points(settings, pretrained_model, new, damage, start)

    start = Start(latest.history, latest.points)
    for checkpoint in checkpoints:
        if checkpoint.lineage != start.lineage:
            continue
        problem = damage(checkpoint)
        if not problem:
            applied = [f"{key} was applied once; the run's own latest save wins." for key in given]
            return replace(_with_whole_state(start, checkpoint), is_own=True, notes=(*_first(notes), *applied))
        notes.insert(0, f"Step {checkpoint.step} is damaged and passed over: {problem}.")
    return _from_points(settings, pretrained_model, given, damage, replace(start, notes=_first(notes)))


def _first(notes: list[str]) -> tuple[str, ...]:
    return tuple(notes[:NOTES_SHOWN])


def _not_ours(path: Path) -> str:
    if any(path.glob("*.pt")):
        return f"{path} is from the old trainer; --resume_ckpt {path.name} would start from its weights."
    return f"Step {path.name} is incomplete and passed over: it has no checkpoint.json."


def _given_points(settings: CheckpointSettings, pretrained_model: str) -> Points:
    def point(name: str, *switches: bool) -> StartingPoint:
        return StartingPoint(name=os.path.normpath(name), real=os.path.realpath(name), switches=switches)

    points = {}
    if pretrained_model:
        points["pretrained_model"] = point(pretrained_model)
    if settings.resume_ckpt:
        points["resume_ckpt"] = point(
            settings.resume_ckpt, settings.only_load_model, settings.load_grad, settings.load_dataloader_ckpt
        )
    if settings.resume not in ("auto", ""):
        points["resume"] = point(settings.resume)
    return points


def _with_whole_state(start: Start, checkpoint: Checkpoint) -> Start:
    return replace(start, checkpoint=checkpoint, keeps_step=True, keeps_optimizer=True, keeps_data=True)


def _from_points(
    settings: CheckpointSettings, pretrained_model: str, to_apply: Points, damage: DamageCheck, start: Start
) -> Start:
    """`start`, with the strongest of the starting points: resume, then resume_ckpt, then pretrained_model."""
    if "resume" in to_apply and settings.resume != "never":
        checkpoint = _named_checkpoint("resume", settings.resume, damage)
        if not checkpoint:
            raise InputError(
                f"resume {settings.resume} is not a checkpoint folder of fmlaunch.",
                "It takes auto, never, or such as data/checkpoints/ID/500. For weights alone use --pretrained_model.",
            )
        return _with_whole_state(start, checkpoint)
    if "resume_ckpt" in to_apply:
        return _from_resume_ckpt(settings, damage, start)
    if not pretrained_model:
        return start
    if not is_hub_name(pretrained_model):
        _check_exists("pretrained_model", pretrained_model)
    checkpoint = _named_checkpoint("pretrained_model", pretrained_model, damage)
    if checkpoint:
        return replace(start, checkpoint=checkpoint)
    return _with_foreign_weights(start, pretrained_model, wants_state=False)


def _from_resume_ckpt(settings: CheckpointSettings, damage: DamageCheck, start: Start) -> Start:
    _check_exists("resume_ckpt", settings.resume_ckpt)
    keeps_step = not settings.only_load_model
    keeps_optimizer = keeps_step and settings.load_grad
    keeps_data = keeps_step and settings.load_dataloader_ckpt
    start = replace(start, keeps_step=keeps_step)
    if not keeps_step:
        note = "For all of its state add --only_load_model 0 --load_grad True --load_dataloader_ckpt 1."
        start = replace(start, notes=(*start.notes, note))
    checkpoint = _named_checkpoint("resume_ckpt", settings.resume_ckpt, damage)
    if checkpoint:
        return replace(start, checkpoint=checkpoint, keeps_optimizer=keeps_optimizer, keeps_data=keeps_data)
    return _with_foreign_weights(start, settings.resume_ckpt, wants_state=keeps_optimizer or keeps_data)


def _with_foreign_weights(start: Start, name: str, wants_state: bool) -> Start:
    notes = start.notes
    if wants_state or any(Path(name).glob("*.opt")):
        notes = (*notes, f"{name} is not fmlaunch's: its optimizer shards and data state cannot be used.")
    return replace(start, weights=name, notes=notes)


def _check_exists(key: str, name: str) -> None:
    if not os.path.exists(name):
        raise InputError(f"{key} {name} does not exist.", "Name a checkpoint folder, a model folder or a .pt file.")


def _named_checkpoint(key: str, name: str, damage: DamageCheck) -> Checkpoint | None:
    checkpoint = read_checkpoint(Path(name))
    problem = damage(checkpoint) if checkpoint else None
    if problem:
        raise InputError(f"{key} {name} is damaged: {problem}.", "Choose another step.")
    return checkpoint


def has_final_model(start: Start) -> bool:
    """Whether `final/` was made from the very checkpoint that the launch would resume."""
    if not (start.is_own and start.checkpoint):
        return False
    mark = ExportMark.read(start.checkpoint.path.parent / FINAL / EXPORT_MARK_NAME)
    return mark is not None and mark.sequence == start.checkpoint.sequence


def is_finished(job: TrainJob, start: Start) -> bool:
    """Whether a launch would have nothing left to train."""
    if not (start.checkpoint and has_final_model(start)) or job.data.only_run_dataloader:
        return False
    if job.batch.epochs:
        return not changes_since(start.checkpoint.manifest, job)
    return job.batch.stop_when_end and start.checkpoint.step >= job.batch.train_iters


def check_same_rows(job: TrainJob, start: Start) -> None:
    """Raises if the run is to keep its position in rows that the settings alone show to be other ones."""
    stored = start.data_position
    if stored and not job.checkpoint.restart_data:
        now = {"seed": job.seed, "max_length": job.batch.max_length}
        changes = [f"{key} {stored.settings[key]} -> {now[key]}" for key in now if stored.settings[key] != now[key]]
        if changes:
            raise data_has_changed(stored.step, ", ".join(changes))


def data_has_changed(step: int, what: str) -> InputError:
    return InputError(
        f"The data has changed since step {step} was saved: {what}.",
        "Restore it; or pass --restart_data True to go on from the new data's first row.",
    )


def changes_since(stored: CheckpointManifest, job: TrainJob) -> list[str]:
    """A line such as `lr 0.1 -> 0.2` for each setting that matters and has changed."""
    changes = []
    for key, value in job.to_values().items():
        before = stored.settings.get(key, value)
        if key == "restart_data" and not value:  # It applies once, so its absence is no change.
            continue
        if before != value and key not in COMPARED_BY_CONTENT and not JOB_SPECS[key].inert:
            changes.append(f"{key} {as_text(before) or 'unset'} -> {as_text(value) or 'unset'}")
    return changes
