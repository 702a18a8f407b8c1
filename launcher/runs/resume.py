"""Where a launch starts: the run's own latest save, or a starting point that is applied once."""

import glob
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.config.job import TrainJob
from launcher.config.locate import is_hub_name
from launcher.config.model import readable_model_config
from launcher.config.model_changes import changed_maths
from launcher.config.parallel import StoredBatch
from launcher.config.settings import JOB_SPECS
from launcher.config.training import CheckpointSettings
from launcher.config.values import as_text
from launcher.errors import FailureKind, InputError
from launcher.runs.checkpoints import Checkpoint, list_checkpoints, read_checkpoint, step_folders, was_checkpoint
from launcher.runs.events import Ended, read_events
from launcher.runs.integrity import size_damage
from launcher.runs.manifest import EXPORT_MARK_NAME, MANIFEST_NAME, CheckpointManifest, ExportMark, StartingPoint
from launcher.runs.metrics import Committed, Saved, read_trainer_events
from launcher.runs.paths import FINAL, RunPaths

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

    def first_lineage(self, folder: Path) -> int:
        """Going back to a checkpoint in the run's own `folder` begins a new lineage, but not a new training."""
        earlier = self.checkpoint if self.keeps_step else None
        is_same_run = earlier and os.path.realpath(earlier.path.parent) == os.path.realpath(folder)
        return earlier.first_lineage if earlier and is_same_run else self.lineage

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
    known = {checkpoint.path for checkpoint in checkpoints}
    others = [path for path in step_folders(folder) if path not in known] if folder else []
    notes = [_not_usable(path) for path in others]
    last = _last_save(folder, checkpoints, others, given) if folder else None
    if not last:
        return _from_points(settings, pretrained_model, given, damage, Start(1, given, notes=_first(notes)))

    new = {key: point for key, point in given.items() if key not in last.points or not point.is_same(last.points[key])}
    if new:
        start = Start(last.history + 1, last.points | new, notes=_first(notes))
        return _from_points(settings, pretrained_model, new, damage, start)

    if last.step and folder and folder / str(last.step) not in (*known, *others):
        notes.append(f"Step {last.step} was saved, but is gone.")
    for checkpoint in checkpoints:
        if checkpoint.lineage != last.history:
            continue
        problem = damage(checkpoint)
        if not problem:
            applied = [f"{key} was applied once; the run's own latest save wins." for key in given]
            start = Start(last.history, last.points, is_own=True, notes=(*_first(notes), *applied))
            return _with_whole_state(start, checkpoint)
        notes.insert(0, f"Step {checkpoint.step} is damaged and passed over: {problem}.")
    anew = "choose another --model_unique" if settings.resume == "never" else "pass --resume never"
    raise InputError(
        " ".join([f"This run has saved, but {folder} has no checkpoint that it can go on from.", *_first(notes)]),
        f"Restore one, or name one with --resume PATH. To start anew, {anew}.",
        FailureKind.DAMAGE,
    )


def _last_save(folder: Path, checkpoints: list[Checkpoint], others: list[Path], given: Points) -> Committed | None:
    """None only if there is no sign that the run has ever saved."""
    events = read_trainer_events(RunPaths.around(folder))
    saves = [event for event in events if isinstance(event, Committed)]
    saves += [committed(checkpoint.manifest) for checkpoint in checkpoints[:1]]
    if saves:
        return max(saves, key=lambda save: save.sequence)
    # Version 0.1.0 did not log what a save descended from.
    logged = [event.step for event in events if isinstance(event, Saved) and not event.in_background]
    if logged or any(map(was_checkpoint, others)) or (not events and _has_lost_its_log(RunPaths.around(folder))):
        applied = {key: point for key, point in given.items() if key != "resume"}
        return Committed(step=logged[-1] if logged else 0, sequence=0, history=1, points=applied)
    return None


def _has_lost_its_log(paths: RunPaths) -> bool:
    """Whether trainer.jsonl is there with nothing in it, though the launcher has seen the run save."""
    return paths.trainer_events.exists() and any(isinstance(end, Ended) and end.progress for end in read_events(paths))


def check_unsaved_start(settings: CheckpointSettings, folder: Path) -> None:
    """With `save` off a launch has no folder of its own, and so would not go on from the checkpoints in it."""
    latest = [] if settings.resume not in ("auto", "") or settings.resume_ckpt else list_checkpoints(folder)[:1]
    if latest:
        hint = f"Leave save on, or pass --resume {latest[0].path}. To start anew, choose another --model_unique."
        raise InputError(
            f"This run has saved step {latest[0].step}, but with save off it would start from step 0.", hint
        )


def committed(manifest: CheckpointManifest) -> Committed:
    return Committed(step=manifest.step, sequence=manifest.sequence, history=manifest.history, points=manifest.points)


def count_saves(folder: Path) -> int:
    """The highest sequence number that the run has given out, also to a checkpoint that is damaged or gone."""
    last = _last_save(folder, list_checkpoints(folder), [], {})
    return last.sequence if last else 0


def _first(notes: list[str]) -> tuple[str, ...]:
    return tuple(notes[:NOTES_SHOWN])


def _not_usable(path: Path) -> str:
    if (path / MANIFEST_NAME).exists():
        return f"Step {path.name} is damaged and passed over: {MANIFEST_NAME} is garbled."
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
    if not checkpoint and Path(name, MANIFEST_NAME).is_file() and any(Path(name).glob("*.distcp")):
        problem = f"{MANIFEST_NAME} is garbled"
    if problem:
        raise InputError(f"{key} {name} is damaged: {problem}.", "Choose another step.")
    return checkpoint


def has_final_model(start: Start) -> bool:
    """Whether `final/` was made from the very checkpoint that the launch would resume, and still has its weights."""
    if not (start.is_own and start.checkpoint):
        return False
    final = start.checkpoint.path.parent / FINAL
    mark = ExportMark.read(final / EXPORT_MARK_NAME)
    if mark is None or mark.sequence != start.checkpoint.sequence:
        return False
    return not size_damage(final, mark.weight_files)


def check_same_rows(job: TrainJob, start: Start) -> None:
    """Raises if the run is to keep its position in rows that the settings alone show to be other ones."""
    stored = start.data_position
    if stored and not job.checkpoint.restart_data:
        now = {"seed": job.seed, "max_length": job.batch.max_length}
        changes = [f"{key} {stored.settings[key]} -> {now[key]}" for key in now if stored.settings[key] != now[key]]
        before, after = stored.settings.get("max_target_length"), job.batch.max_target_length
        if (before or stored.settings["max_length"]) != job.batch.target_length and before != after:
            changes.append(f"max_target_length {as_text(before) or 'unset'} -> {as_text(after) or 'unset'}")
        if changes:
            raise data_has_changed(stored.step, ", ".join(changes))


def data_has_changed(step: int, what: str, other_way: str = "") -> InputError:
    return InputError(
        f"The data has changed since step {step} was saved: {what}.",
        f"Restore it; or pass --restart_data True to go on from the new data's first row. {other_way}".rstrip(),
    )


def check_base_is_there(start: Start | None) -> None:
    """Of a run that goes on with its own adapter."""
    checkpoint = start.checkpoint if start and start.is_own else None
    base = checkpoint.manifest.base.name if checkpoint and checkpoint.manifest.base else ""
    if checkpoint and os.path.isabs(base) and not os.path.exists(base):
        raise base_is_gone(checkpoint, base)


def base_is_gone(checkpoint: Checkpoint, name: str) -> InputError:
    return InputError(f"{checkpoint.path} is an adapter of {name}, which is gone.", way_to_base(checkpoint))


def way_to_base(checkpoint: Checkpoint) -> str:
    assert checkpoint.manifest.base
    base = checkpoint.manifest.base.name
    flags = f"--pretrained_model PATH --resume {checkpoint.path}"
    hint = f"Put the first weights back at {base}; or name their new place: {flags}."
    replaced = sorted(glob.glob(f"{glob.escape(base)}.replaced-*"))
    return f"{hint} They may be in {', '.join(replaced)}." if replaced else hint


def check_same_optimizer(start: Start, job: TrainJob) -> None:
    if not (start.checkpoint and start.keeps_optimizer):
        return
    path, adapter = start.checkpoint.path, start.checkpoint.manifest.adapter
    if (adapter.r if adapter else None) != job.lora.lora_r:
        trained = f"a LoRA of rank {adapter.r}" if adapter else "all weights"
        raise InputError(
            f"{path} has the state of training {trained}, and lora_r is {job.lora.lora_r or 'not set'}.",
            f"Pass --lora_r {adapter.r if adapter else 'none'}; or start a new run from its weights.",
        )
    before, now = start.checkpoint.manifest.settings.get("optimizer", "adamw"), job.optimizer.optimizer
    if before != now:
        raise InputError(
            f"{path} has the state of {before}, which {now} cannot go on from.",
            f"Pass --optimizer {before}; or take its weights alone into a new run, with --resume_ckpt {path}.",
        )


def changes_since(stored: CheckpointManifest, job: TrainJob) -> list[str]:
    """A line such as `lr 0.1 -> 0.2` for each setting, and each key of the model config, that matters and differs."""
    model = readable_model_config(job.model.config_path)
    of_model = changed_maths(stored.model, model, stored.model | model) if model and stored.model else []
    return [*changed_settings(stored, job).values(), *(f"the model's {change}" for change in of_model)]


def changed_settings(stored: CheckpointManifest, job: TrainJob) -> dict[str, str]:
    """Their lines, by key."""
    changes = {}
    for key, value in job.to_values().items():
        before = stored.settings.get(key, value)
        if key == "restart_data" and not value:  # It applies once, so its absence is no change.
            continue
        if value == "auto" and key in ("use_checkpoint", "compile"):  # The run keeps what it had.
            continue
        if (key, before, value) == ("replicas", 1, "auto"):  # Each is a release's default.
            continue
        if before != value and key not in COMPARED_BY_CONTENT and not JOB_SPECS[key].inert:
            changes[key] = f"{key} {as_text(before) or 'unset'} -> {as_text(value) or 'unset'}"
    return changes
