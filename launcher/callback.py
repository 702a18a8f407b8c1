"""One line that lets fmlaunch watch, stop and resume a transformers Trainer, or one of TRL's.

from launcher.callback import supervise

supervise(trainer).train()
"""

import functools
import json
import os
import re
import sys
import zipfile
from pathlib import Path
from typing import Any, TypeVar

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from launcher import progress

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)
OWNER_NAME = "fmlaunch-run"
WHOLE_MARK = "fmlaunch-whole"
# A phase of its own has the long allowance of `starting`, for whatever the script does after its training.
FINISHING = "finishing"

_outputs_in_use: set[Path] = set()


class ProgressCallback(TrainerCallback):  # type: ignore[misc]
    """Reports each step and all that Trainer logs. When the run is to stop, it has Trainer save and return."""

    def __init__(self) -> None:
        self.has_stopped = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        progress.report(state.global_step, progress.COMPILING, total=state.max_steps)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step < state.max_steps and progress.should_stop():
            self.has_stopped = control.should_save = control.should_training_stop = True
        self._report_what_follows(state, control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._report_what_follows(state, control)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        progress.report(phase=progress.EVALUATING)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **_: Any
    ) -> None:
        figures = {name: value for name, value in (logs or {}).items() if name not in ("step", "phase", "total")}
        progress.report(state.global_step, progress.current_phase(), **figures)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        progress.report(state.global_step, FINISHING)

    def _report_what_follows(self, state: TrainerState, control: TrainerControl) -> None:
        phase = progress.TRAINING
        if control.should_save or control.should_training_stop:
            phase = progress.SAVING
        elif control.should_evaluate:
            phase = progress.EVALUATING
        progress.report(state.global_step, phase)


class _AlreadyFinished(Exception):
    """Trainer would make one more step from a checkpoint of its last."""


class _ResumingCallback(ProgressCallback):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        super().on_train_begin(args, state, control)
        if state.global_step >= state.max_steps:
            raise _AlreadyFinished

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if args.should_save and folder.is_dir():
            (folder / WHOLE_MARK).touch()


def supervise(trainer: AnyTrainer) -> AnyTrainer:
    """Returns the trainer, with a `ProgressCallback` and with a `train` that does two more things.

    It goes on from the run's latest whole checkpoint, if there is one. And after a stop it ends the script, so that
    what follows does not take a half-trained model for the finished one. Outside fmlaunch it changes nothing.
    """
    run_id = os.environ.get("FMLAUNCH_RUN_ID")
    if not run_id:
        return trainer
    callback, train = _ResumingCallback(trainer), trainer.train
    trainer.add_callback(callback)
    progress.report(phase=progress.STARTING)

    @functools.wraps(train)
    def resuming_train(resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        given = None if resume_from_checkpoint is True else resume_from_checkpoint
        checkpoint = _checkpoint_to_resume(trainer, run_id)
        try:
            result = train(str(checkpoint) if checkpoint else given, *args, **kwargs)
        except _AlreadyFinished:
            if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
                trainer._load_best_model()
            trainer.is_in_train = False
            progress.report(phase=FINISHING)
            return TrainOutput(trainer.state.global_step, 0.0, {})
        if callback.has_stopped:
            sys.exit(0)
        return result

    trainer.train = resuming_train
    return trainer


def _checkpoint_to_resume(trainer: Trainer, run_id: str) -> Path | None:
    output = Path(trainer.args.output_dir)
    if output.resolve() in _outputs_in_use:
        raise RuntimeError(
            f"This script has already trained into {output}, and would go on from that training's checkpoints. "
            "Give each training an output_dir of its own, such as a folder in FMLAUNCH_CHECKPOINT_DIR."
        )
    _outputs_in_use.add(output.resolve())
    if trainer.args.should_save:
        _claim(output, run_id)
        # Trainer would write into these again, and count them among those that it keeps.
        for folder in _checkpoints_in(output):
            if _is_whole(folder, trainer.args):
                break
            folder.rename(folder.with_name(f"unfinished-{folder.name}-{os.urandom(2).hex()}"))
    trainer.accelerator.wait_for_everyone()
    return next(iter(_checkpoints_in(output)), None)


def _claim(output: Path, run_id: str) -> None:
    """Two runs with one output_dir would each go on from the other's checkpoints."""
    output.mkdir(parents=True, exist_ok=True)
    own_folder, owner = Path(os.environ["FMLAUNCH_CHECKPOINT_DIR"]).resolve(), output / OWNER_NAME
    if own_folder in (output.resolve(), *output.resolve().parents):
        return
    if not owner.exists() and not _checkpoints_in(output):
        owner.write_text(run_id)
    if not owner.exists() or owner.read_text().strip() != run_id:
        raise RuntimeError(
            f"output_dir {output} belongs to another run. Use os.environ['FMLAUNCH_CHECKPOINT_DIR']; "
            f"or, to go on from its checkpoints, write this run's ID into {owner}."
        )


def _checkpoints_in(output: Path) -> list[Path]:
    """The latest first."""
    folders = [folder for folder in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", folder.name)]
    return sorted(folders, key=lambda folder: int(folder.name.partition("-")[2]), reverse=True)


def _is_whole(folder: Path, args: TrainingArguments) -> bool:
    """Trainer removes the checkpoint before it a moment before we mark this one, so one with no mark may be whole."""
    if (folder / WHOLE_MARK).exists():
        return True
    try:
        json.loads((folder / "trainer_state.json").read_bytes())  # Rank 0 writes it last, and the others their seeds.
    except (OSError, ValueError):
        return False
    return bool(args.save_only_model) or sum(map(zipfile.is_zipfile, folder.glob("rng_state*.pth"))) >= args.world_size
