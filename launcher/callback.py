"""One line that lets fmlaunch watch, stop and resume a transformers Trainer, or one of TRL's.

from launcher.callback import supervise

supervise(trainer).train()
"""

import functools
import os
import sys
from pathlib import Path
from typing import Any, TypeVar

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from launcher import progress
from launcher.runs.output_dir import AUTO, NEVER, WHOLE_MARK, OutputDir

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)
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

    It goes on from the run's latest whole checkpoint, or from where the setting `resume` says. And after a stop it
    ends the script, so that what follows does not take a half-trained model for the finished one. Outside fmlaunch it
    changes nothing.
    """
    run_id = os.environ.get("FMLAUNCH_RUN_ID")
    if not run_id:
        return trainer
    callback, train = _ResumingCallback(trainer), trainer.train
    trainer.add_callback(callback)
    progress.report(phase=progress.STARTING)

    @functools.wraps(train)
    def resuming_train(resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        given = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
        checkpoint = _checkpoint_to_resume(trainer, run_id, given)
        try:
            result = train(checkpoint, *args, **kwargs)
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


def _checkpoint_to_resume(trainer: Trainer, run_id: str, given: str | None) -> str | None:
    """`given` is the script's own starting point."""
    args, resume = trainer.args, os.environ.get("FMLAUNCH_RESUME") or AUTO
    seed_files = 0 if args.save_only_model else args.world_size
    output = OutputDir(Path(args.output_dir), Path(os.environ["FMLAUNCH_CHECKPOINT_DIR"]), seed_files)
    _note_training(output.path, resume)
    if args.should_save:
        output.claim(run_id)
        if resume != AUTO:
            _apply_once(output, resume)
        output.set_unfinished_aside()
    trainer.accelerator.wait_for_everyone()
    if own := output.checkpoints():
        return str(own[0])
    start = output.starting_point() if resume == AUTO else resume
    if start not in (AUTO, NEVER):
        return start
    # The script may have looked for its latest checkpoint before that was set aside.
    return None if given and start == NEVER and output.is_place_of_checkpoint(Path(given)) else given


def _note_training(output: Path, resume: str) -> None:
    if output.resolve() in _outputs_in_use:
        raise RuntimeError(
            f"This script has already trained into {output}, and would go on from that training's checkpoints. "
            "Give each training an output_dir of its own, such as a folder in FMLAUNCH_CHECKPOINT_DIR."
        )
    if _outputs_in_use and resume not in (AUTO, NEVER):
        raise RuntimeError(
            f"resume {resume} was taken for this script's first training, but it trains more than once. "
            "If that was meant, go on with --resume auto; if not, start anew with --resume never."
        )
    _outputs_in_use.add(output.resolve())


def _apply_once(output: OutputDir, resume: str) -> None:
    """A restart and `fmlaunch resume` bring the same value again, and must not lose what was trained."""
    if output.has_applied(resume):
        if output.checkpoints():
            print("resume was applied once; the run's own latest save wins.", file=sys.stderr)
    elif aside := output.apply(resume):
        print(f"resume {resume}: the checkpoints in its way are now in {aside}.", file=sys.stderr)
