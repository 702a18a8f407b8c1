"""What a run saves, and when: its checkpoints, and at its end the final model."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

from launcher import progress
from launcher.config.training import CheckpointSettings, Precision
from launcher.pretrain.checkpoint.export import export_live_model
from launcher.pretrain.checkpoint.hf_files import HfFiles
from launcher.pretrain.checkpoint.load import by_checkpoint_key, load_checkpoint, shared_damage
from launcher.pretrain.checkpoint.save import CheckpointWriter
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.optim.base import Optimizer
from launcher.runs import checkpoints
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.lease import check_inherited_claim
from launcher.runs.manifest import SCORE_NAME, CheckpointManifest, ExportMark, LaunchManifest, Score, TrainState
from launcher.runs.metrics import Saved, TrainerEvent
from launcher.runs.paths import FINAL
from launcher.runs.resume import Start, committed, count_saves, has_final_model
from launcher.runs.retention import Retention, whole_checkpoints
from launcher.runs.side_files import restore_side_files


class Checkpointer:
    """Every rank has one, and makes the same calls."""

    def __init__(
        self,
        folder: Path,
        settings: CheckpointSettings,
        *,
        model: ParallelModel,
        optimizer: Optimizer,
        hf_files: Callable[[], HfFiles],
        precision: Precision,
        start: Start,
        manifest: LaunchManifest,
        readable_from: int,
        log_event: Callable[[TrainerEvent], None],
    ) -> None:
        """`hf_files` is called at most once, on rank 0. Rows before `readable_from` can no longer be read."""
        self.folder = folder
        self.settings = settings
        self.context = model.context
        self.model = model
        self.optimizer = optimizer
        self.hf_files = functools.cache(hf_files)
        self.precision = precision
        self.start = start
        self.manifest = manifest
        self.readable_from = readable_from
        self.log_event = log_event
        self._writer = CheckpointWriter(
            self.context,
            folder,
            self.hf_files,
            retention=Retention.of(settings),
            on_commit=lambda manifest: log_event(committed(manifest)),
        )
        self._sequence = self.context.run_on_main(self._tidy_and_count_saves)
        self._latest: ExportMark | None = None  # The checkpoint that this launch saved last, or resumed from.
        self._scores: dict[int, Score] = {}  # Of the latest evaluation, by its step.
        if start.is_own and start.checkpoint:
            self._latest = ExportMark(step=start.checkpoint.step, sequence=start.checkpoint.sequence)

    def is_due(self, step: int) -> bool:
        return step % self.settings.save_iters == 0

    def wants_score(self, step: int) -> bool:
        """Whether keep_best needs an evaluation of this step's checkpoint, which is due or has just been saved."""
        if not self.settings.keep_best:
            return False
        if not (self._latest and self._latest.step == step):
            return self.is_due(step)
        self.wait()
        return not self.context.run_on_main(lambda: Score.read(self.folder / str(step) / SCORE_NAME))

    def note_score(self, step: int, score: Score) -> None:
        """Before that step is saved, or after."""
        self._scores = {step: score}
        if self._latest and self._latest.step == step:
            self._writer.add_score(step, score)

    def save(self, state: TrainState, wait: bool = False, is_checked: bool = True) -> None:
        """Saves each step once. Under async_save it returns before the checkpoint is whole, unless `wait`.

        `is_checked` says that the watch for divergence has had a look at these weights.
        """
        progress.report(phase=progress.SAVING)
        if self._latest and self._latest.step == state.step:
            if wait:
                self.wait()
            return
        began = time.perf_counter()
        self._sequence += 1
        manifest = CheckpointManifest(
            **dict(self.manifest),
            step=state.step,
            time=time.time(),
            state=dataclasses.replace(state),  # A copy, since training may go on while it is written.
            sequence=self._sequence,
            files={},
            sound=is_checked and not state.open_spike,
        )
        tensors = by_checkpoint_key(self.model.saved_weights()) | self.optimizer.state_dict()
        in_background = self.settings.async_save and not wait
        self._writer.write(tensors, manifest, self._scores.get(state.step), in_background)
        self._latest = ExportMark(step=state.step, sequence=self._sequence)
        self.log_event(Saved(step=state.step, seconds=time.perf_counter() - began, in_background=in_background))

    def wait(self) -> None:
        """Until the save in the background has ended, if there is one. Raises its error."""
        self._writer.wait()

    def raise_if_failed(self) -> None:
        self._writer.raise_if_failed()

    def sound_before(self, step: int) -> list[Checkpoint]:
        """The run's checkpoints from before `step` whose weights were seen to be sound, the latest first."""
        self.wait()
        saved = self.context.run_on_main(lambda: whole_checkpoints(self.folder))
        return [one for one in saved if one.lineage == self.start.lineage and one.manifest.sound and one.step < step]

    def can_go_back_before(self, step: int) -> bool:
        return any(map(self._has_our_rows, self.sound_before(step)))

    def go_back_before(self, step: int) -> TrainState | None:
        """Loads the latest of those that is whole, and returns its state. None if there is none."""
        for checkpoint in self.sound_before(step):
            if self._has_our_rows(checkpoint) and not shared_damage(checkpoint, self.context):
                load_checkpoint(checkpoint, self.model.saved_weights(), self.optimizer.state_dict(), strict=True)
                self.optimizer.set_steps_taken(checkpoint.manifest.state.adam_step)
                self._latest = ExportMark(step=checkpoint.step, sequence=checkpoint.sequence)
                self._scores = {}
                return checkpoint.manifest.state
        return None

    def export_final_model(self) -> None:
        """Writes final/. The weights must not have changed since the last `save`."""
        assert self._latest
        began = time.perf_counter()
        export_live_model(
            self.model,
            hf_files=self.hf_files() if self.context.is_main else {},
            target=self.folder / FINAL,
            precision=self.precision,
            mark=self._latest,
        )
        self.log_event(Saved(step=self._latest.step, seconds=time.perf_counter() - began, final=True))

    def was_finished_before(self, step: int) -> bool:
        """Whether this launch resumed at `step`, and an earlier one has already made final/ of it."""
        resumed = self.start.checkpoint
        if not resumed or resumed.step != step or self._latest != ExportMark(step=step, sequence=resumed.sequence):
            return False
        return self.context.run_on_main(lambda: has_final_model(self.start))

    def _has_our_rows(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.manifest.data == self.manifest.data and checkpoint.manifest.state.rows >= self.readable_from

    def _tidy_and_count_saves(self) -> int:
        check_inherited_claim()
        checkpoints.remove_unfinished(self.folder)
        base = self.manifest.base.name if self.manifest.base else ""
        if os.path.isabs(base) and (checkpoint := checkpoints.read_checkpoint(Path(base))):
            checkpoint.note_adapter(self.folder.absolute())
        own = self.start.checkpoint if self.start.is_own else None
        if own and not restore_side_files(own):
            restore_side_files(own, made_again=self.hf_files())
        return count_saves(self.folder)
