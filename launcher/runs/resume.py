"""Where a launch starts: the run's own latest save, or a starting point that is applied once."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config.locate import is_hub_name
from launcher.config.settings import TRAIN_SPECS
from launcher.config.training import TrainSettings
from launcher.config.values import as_text
from launcher.errors import InputError
from launcher.runs.checkpoints import Checkpoint, list_checkpoints, read_checkpoint, step_folders
from launcher.runs.paths import FINAL
from launcher.storage import Json, read_json

FINAL_MARK = "fmlaunch.json"
RESUME_SWITCHES = ("only_load_model", "load_grad", "load_dataloader_ckpt")
DamageCheck = Callable[[Checkpoint], str | None]


@dataclass(frozen=True)
class Start:
    history: int = 1
    points: Json = field(default_factory=dict)
    """The starting points that this history has applied, as every checkpoint records them."""
    checkpoint: Checkpoint | None = None
    weights: str = ""
    """Weights that are not a checkpoint of ours: a Hugging Face model, or an FM9G file or folder."""
    keeps_step: bool = False
    keeps_optimizer: bool = False
    keeps_data: bool = False
    is_own: bool = False
    notes: tuple[str, ...] = ()

    @property
    def stored(self) -> Json | None:
        """The manifest of the run that this one continues."""
        return self.checkpoint.manifest if self.checkpoint and self.keeps_step else None

    def describe(self) -> str:
        source = self.checkpoint.path if self.checkpoint else self.weights
        if self.checkpoint and self.keeps_optimizer and self.keeps_data:
            return f"Resuming from step {self.checkpoint.step}: {source}"
        if not source:
            return "Starting from new weights"
        if not self.keeps_step:
            return f"Starting at step 0 with only the weights of {source}"
        kept = ["weights", "step"] + ["optimizer"] * self.keeps_optimizer + ["data position"] * self.keeps_data
        return f"Starting from {source}, taking only its {', '.join(kept)}"


def choose_start(train: TrainSettings, folder: Path | None, damage: DamageCheck = Checkpoint.damage) -> Start:
    """`train.resume_ckpt` is a path here. `folder` holds the run's own checkpoints."""
    given = _given_points(train)
    checkpoints = list_checkpoints(folder) if folder else []
    notes = [_not_ours(path) for path in (step_folders(folder) if folder else []) if not read_checkpoint(path)]
    latest = checkpoints[0] if checkpoints else None
    recorded = latest.manifest["points"] if latest else {}
    changed = {key: point for key, point in given.items() if not _same(point, recorded.get(key))}
    points = recorded | changed
    if latest is None or changed:
        return _apply(train, changed, latest.history + 1 if latest else 1, points, notes[:3], damage)
    for checkpoint in checkpoints:
        if checkpoint.history == latest.history:
            if not (problem := damage(checkpoint)):
                applied = [f"{key} was applied once; the run's own latest save wins." for key in given]
                return Start(latest.history, points, checkpoint, "", True, True, True, True, (*notes[:3], *applied))
            notes.insert(0, f"Step {checkpoint.step} is damaged and passed over: {problem}.")
    return _apply(train, given, latest.history, points, notes[:5], damage)


def _not_ours(path: Path) -> str:
    if any(path.glob("*.pt")):
        return f"{path} is from the old trainer; --resume_ckpt {path.name} would start from its weights."
    return f"Step {path.name} is incomplete and passed over: it has no checkpoint.json."


def _given_points(train: TrainSettings) -> Json:
    def point(name: str, *switches: bool) -> Json:
        return {"name": os.path.normpath(name), "real": os.path.realpath(name), "switches": list(switches)}

    points = {}
    if train.pretrained_model:
        points["pretrained_model"] = point(train.pretrained_model)
    if train.resume_ckpt:
        points["resume_ckpt"] = point(train.resume_ckpt, *(getattr(train, key) for key in RESUME_SWITCHES))
    if train.resume not in ("auto", ""):
        points["resume"] = point(train.resume)
    return points


def _same(one: Json, other: Json | None) -> bool:
    """Neither another spelling of a path nor a moved work folder is a new starting point."""
    if other is None or one["switches"] != other["switches"]:
        return False
    return bool(one["name"] == other["name"] or one["real"] == other["real"])


def _apply(train: TrainSettings, new: Json, history: int, points: Json, notes: list[str], damage: DamageCheck) -> Start:
    if "resume" in new and train.resume != "never":
        checkpoint = _named_checkpoint("resume", train.resume, damage)
        if not checkpoint:
            raise InputError(
                f"resume {train.resume} is not a checkpoint folder of fmlaunch.",
                "It takes auto, never, or such as data/checkpoints/ID/500. For weights alone use --pretrained_model.",
            )
        return Start(history, points, checkpoint, "", True, True, True, notes=tuple(notes))
    by_resume_ckpt = "resume_ckpt" in new
    key = "resume_ckpt" if by_resume_ckpt else "pretrained_model"
    name = getattr(train, key)
    if name and not os.path.exists(name) and (by_resume_ckpt or not is_hub_name(name)):
        raise InputError(f"{key} {name} does not exist.", "Name a checkpoint folder, a model folder or a .pt file.")
    checkpoint = _named_checkpoint(key, name, damage) if name else None
    keeps_step = by_resume_ckpt and not train.only_load_model
    optimizer, data = keeps_step and train.load_grad, keeps_step and train.load_dataloader_ckpt
    if by_resume_ckpt and not keeps_step:
        notes.append("For all of its state add --only_load_model 0 --load_grad True --load_dataloader_ckpt 1.")
    if checkpoint:
        return Start(history, points, checkpoint, "", keeps_step, optimizer, data, notes=tuple(notes))
    if optimizer or data or (name and any(Path(name).glob("*.opt"))):
        notes.append(f"{name} is not fmlaunch's: its optimizer shards and data state cannot be used.")
    return Start(history, points, None, name, keeps_step, notes=tuple(notes))


def _named_checkpoint(key: str, name: str, damage: DamageCheck) -> Checkpoint | None:
    checkpoint = read_checkpoint(Path(name))
    if checkpoint and (problem := damage(checkpoint)):
        raise InputError(f"{key} {name} is damaged: {problem}.", "Choose another step.")
    return checkpoint


def has_final_model(start: Start) -> bool:
    """Whether `final/` was made from the very checkpoint that the launch would resume."""
    if not (start.is_own and start.checkpoint):
        return False
    mark = read_json(start.checkpoint.path.parent / FINAL / FINAL_MARK)
    return mark is not None and mark["sequence"] == start.checkpoint.sequence


def is_finished(train: TrainSettings, start: Start) -> bool:
    if not (start.checkpoint and has_final_model(start)) or train.only_run_dataloader:
        return False
    if train.epochs:
        return not changes_since(start.checkpoint.manifest, train)
    return train.stop_when_end and start.checkpoint.step >= train.train_iters


def stored_settings(train: TrainSettings) -> Json:
    return {key: getattr(train, spec.attribute) for key, spec in TRAIN_SPECS.items()}


def changes_since(stored: Json, train: TrainSettings) -> list[str]:
    # These name the run or its files, whose content is compared instead.
    unimportant = (
        "config",
        "model_unique",
        "exp_group",
        "model_config",
        "dataset_config",
        "local",
        "dataloader",
    )
    before = stored["settings"]
    return [
        f"{key} {as_text(before[key]) or 'unset'} -> {as_text(value) or 'unset'}"
        for key, value in stored_settings(train).items()
        if key not in unimportant and before.get(key, value) != value and not TRAIN_SPECS[key].inert
    ]
