"""What a run saves, and when: its checkpoints, and at its end the final model."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path

from launcher import progress
from launcher.config.training import CheckpointSettings, Precision
from launcher.pretrain.checkpoint.export import export_live_model
from launcher.pretrain.checkpoint.hf_files import HfFiles
from launcher.pretrain.checkpoint.load import by_checkpoint_key
from launcher.pretrain.checkpoint.save import CheckpointWriter
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.model.structure import stored_tensors
from launcher.pretrain.optim.adamw import AdamW
from launcher.runs import checkpoints
from launcher.runs.manifest import CheckpointManifest, ExportMark, LaunchManifest, TrainState
from launcher.runs.metrics import Saved
from launcher.runs.paths import FINAL
from launcher.runs.resume import Start, has_final_model


class Checkpointer:
    """Every rank has one, and makes the same calls."""

    def __init__(
        self,
        folder: Path,
        settings: CheckpointSettings,
        *,
        model: ParallelModel,
        optimizer: AdamW,
        hf_files: Callable[[], HfFiles],
        precision: Precision,
        start: Start,
        manifest: LaunchManifest,
        on_saved: Callable[[Saved], None],
    ) -> None:
        """`manifest` is only written out. `hf_files` is called at most once, on rank 0."""
        self.folder = folder
        self.settings = settings
        self.context = model.context
        self.hf_model = model.hf_model
        self.optimizer = optimizer
        self.hf_files = functools.cache(hf_files)
        self.precision = precision
        self.start = start
        self.manifest = manifest
        self.on_saved = on_saved
        self._writer = CheckpointWriter(self.context, folder, self.hf_files, keep_latest=settings.save_total_limit)
        self._sequence = self.context.run_on_main(self._tidy_and_count_saves)
        self._latest: ExportMark | None = None  # The checkpoint that this launch saved last, or resumed from.
        if start.is_own and start.checkpoint:
            self._latest = ExportMark(step=start.checkpoint.step, sequence=start.checkpoint.sequence)

    def is_due(self, step: int) -> bool:
        return step % self.settings.save_iters == 0

    def save(self, state: TrainState, wait: bool = False) -> None:
        """Saves each step once. Under async_save it returns before the checkpoint is whole, unless `wait`."""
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
        )
        tensors = by_checkpoint_key(stored_tensors(self.hf_model)) | self.optimizer.state_dict()
        self._writer.write(tensors, manifest, in_background=self.settings.async_save and not wait)
        self._latest = ExportMark(step=state.step, sequence=self._sequence)
        self.on_saved(Saved(step=state.step, seconds=time.perf_counter() - began))

    def wait(self) -> None:
        """Until the save in the background has ended, if there is one. Raises its error."""
        self._writer.wait()

    def raise_if_failed(self) -> None:
        self._writer.raise_if_failed()

    def export_final_model(self) -> None:
        """Writes final/. The weights must not have changed since the last `save`."""
        assert self._latest
        began = time.perf_counter()
        export_live_model(
            self.hf_model,
            self.context,
            hf_files=self.hf_files() if self.context.is_main else {},
            target=self.folder / FINAL,
            precision=self.precision,
            mark=self._latest,
        )
        self.on_saved(Saved(step=self._latest.step, seconds=time.perf_counter() - began, final=True))

    def was_finished_before(self, step: int) -> bool:
        """Whether this launch resumed at `step`, and an earlier one has already made final/ of it."""
        if not self.start.checkpoint or self.start.checkpoint.step != step:
            return False
        return self.context.run_on_main(lambda: has_final_model(self.start))

    def _tidy_and_count_saves(self) -> int:
        checkpoints.remove_unfinished(self.folder)
        return max((checkpoint.sequence for checkpoint in checkpoints.list_checkpoints(self.folder)), default=0)
