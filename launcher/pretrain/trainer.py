"""The training loop."""

import contextlib
import itertools
import logging
import math
import os
import signal
import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from launcher import progress
from launcher.config.job import TrainJob
from launcher.config.parallel import BatchLayout
from launcher.console import ROUTINE
from launcher.data.prepare import RunData
from launcher.errors import FailureKind, LaunchError
from launcher.pretrain.checkpoint.export import export_live
from launcher.pretrain.checkpoint.load import with_prefix
from launcher.pretrain.checkpoint.save import Saver
from launcher.pretrain.dataloader import evaluation_batches, feed
from launcher.pretrain.metrics.logger import Journal
from launcher.pretrain.metrics.parameter_stats import parameter_table
from launcher.pretrain.metrics.stragglers import PaceWatch
from launcher.pretrain.model.build import stored_tensors
from launcher.pretrain.network import Inputs, Network
from launcher.pretrain.optim.adamw import Optimizer
from launcher.pretrain.optim.lr_schedule import Schedule
from launcher.pretrain.update import Result, evaluate, run_update
from launcher.runs.manifest import CheckpointManifest, ExportMark, LaunchManifest, TrainState
from launcher.runs.paths import FINAL
from launcher.runs.resume import Start, has_final_model
from launcher.sizing.memory import Workload, estimate_memory
from launcher.sizing.shape import shape_of
from launcher.units import size

logger = logging.getLogger(__name__)

# As torch.amp.GradScaler has them.
FIRST_LOSS_SCALE, SCALE_GROWTH_UPDATES = 2.0**16, 2000


@dataclass
class Trainer:
    job: TrainJob
    network: Network
    optimizer: Optimizer
    data: RunData
    layout: BatchLayout
    state: TrainState
    start: Start
    manifest: LaunchManifest
    """What every checkpoint of this launch says, besides its state."""
    saver: Saver | None
    journal: Journal

    def __post_init__(self) -> None:
        self.world, self.rows = self.network.world, self.data.train.length
        left = None if self.rows is None else max(0, -(-(self.rows - self.state.rows) // self.layout.global_batch_size))
        horizon = self.state.step + (left or 0) if self.job.batch.epochs else self.job.batch.train_iters
        self.schedule = Schedule(self.job, horizon, self.state.schedule_start)
        self.last_step = horizon if self.job.batch.stop_when_end or self.job.batch.epochs else None
        self.total = min(filter(None, [self.last_step, None if left is None else self.state.step + left]), default=None)
        self.pace = PaceWatch(self.world, self.network.stopwatch)
        self.first_step, self.skipped_in_a_row = self.state.step, 0
        self.saved_step = self.state.step if self.start.is_own else None
        self.evaluated_step: int | None = None

    def run(self) -> None:
        figures = {key: getattr(self.manifest, key) for key in ("lr", "global_batch_size", "world_size", "precision")}
        self.journal.event("started", step=self.state.step, total=self.total, **figures)
        if self.total and self.state.step < self.total <= self.schedule.warmup:
            self.world.say(f"warning: all {self.total} updates are warm-up, so lr never peaks; lower warmup_iters.")
        progress.report(self.state.step, progress.COMPILING, total=self.total)
        if progress.CONTROL_VARIABLE not in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
            signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGUSR1))  # A pasted command's Ctrl-C.
        with contextlib.closing(self.journal):
            try:
                stopped = self._loop()
            except LaunchError:
                if self.saver:
                    self.saver.wait()
                raise
            if stopped:
                self._save(last=True)
                progress.report(phase=progress.DONE, stopped=True)
            else:
                self._finish()

    def _loop(self) -> bool:
        """Returns whether it was told to stop before the end."""
        job, state = self.job, self.state
        self._inspect()
        began = time.perf_counter()
        with contextlib.closing(feed(self.network, self.data.train, self.layout, state.rows, job)) as updates:
            for batches in itertools.takewhile(lambda _: not self._is_at_end(), updates):
                result = self._update(batches, began)
                began = time.perf_counter()
                if result.stop and not self._is_at_end():
                    return True
                if result.applied and self._periodic_work():
                    began = time.perf_counter()
        return False

    def _is_at_end(self) -> bool:
        out_of_rows = self.rows is not None and self.state.rows >= self.rows
        return out_of_rows or (self.last_step is not None and self.state.step >= self.last_step)

    def _update(self, batches: list[Inputs], began: float) -> Result:
        state, tasks, waited = self.state, self.data.train.tasks, time.perf_counter() - began
        lr = self.manifest.lr * self.schedule(state.step)
        while True:
            scale = state.loss_scale
            result = run_update(self.network, self.optimizer, batches, len(tasks), state.rows, lr, scale)
            if result.applied or scale <= 1 or result.out_of_memory or not math.isfinite(result.loss):
                break
            # Only fp16's gradients overflowed: the same rows again at half the scale, so that none is lost.
            state.loss_scale, state.updates_at_scale = scale / 2, 0
            progress.report(phase=progress.current_phase())
        seconds = time.perf_counter() - began
        state.rows = min(
            state.rows + self.layout.global_batch_size, self.rows or state.rows + self.layout.global_batch_size
        )
        if not result.applied:
            self._count_skip(result)
            return result
        self.skipped_in_a_row = 0
        state.step, state.adam_step, state.tokens = (
            state.step + 1,
            state.adam_step + 1,
            state.tokens + result.tokens,
        )
        if self.manifest.precision == "fp16":
            state.updates_at_scale = (state.updates_at_scale + 1) % SCALE_GROWTH_UPDATES
            state.loss_scale *= 1 if state.updates_at_scale else 2
        line: dict[str, Any] = {
            "step": state.step,
            "loss": result.loss,
            "lr": lr,
            "grad_norm": result.grad_norm,
        }
        line |= {"tokens": state.tokens, "tokens_per_s": result.tokens / seconds, "time": time.time()}
        line |= {"seconds": seconds, "skipped": state.skipped, "loss_scale": scale}
        aloud = state.step in (self.first_step + 1, self.total) or state.step % self.job.logging.log_iters == 0
        self.journal.update(line, result, tasks, self.total, aloud)
        progress.report(state.step, loss=result.loss, tokens_per_s=line["tokens_per_s"])
        for slow in self.pace.note(seconds, waited):
            self.journal.event("slow_rank", step=state.step, **slow)
            self.world.say(f"warning: rank {slow['rank']} on {slow['host']} holds the others up: it {slow['reason']}.")
        if state.step == self.first_step + 2 and self.world.on_gpu:
            self._log_memory()
        return result

    def _count_skip(self, result: Result) -> None:
        self.state.skipped, self.skipped_in_a_row = self.state.skipped + 1, self.skipped_in_a_row + 1
        reason = "ran out of GPU memory" if result.out_of_memory else "had a non-finite loss or gradient"
        self.journal.event("skipped", step=self.state.step + 1, reason=reason)
        self.world.say(
            f"warning: update {self.state.step + 1} {reason}, and was skipped ({self.state.skipped} so far)."
        )
        if self.skipped_in_a_row >= self.job.optimizer.max_skipped_updates or (
            self._is_at_end() and not self.state.adam_step
        ):
            message = f"{self.skipped_in_a_row} updates in a row {reason}."
            if result.out_of_memory:
                raise LaunchError(
                    message, "`fmlaunch plan` with the same settings shows what would fit.", FailureKind.GPU_MEMORY
                )
            raise LaunchError(
                message, "Resume with a lower --lr, or from an earlier checkpoint.", FailureKind.NON_FINITE
            )

    def _periodic_work(self) -> bool:
        """Returns whether there was any that is accounted for apart from the updates."""
        step, job = self.state.step, self.job
        if self.saver:
            self.saver.raise_if_failed()
        if job.logging.inspect_iters and step % job.logging.inspect_iters == 0:
            self._inspect()
        # Evaluation first: a resume from this step would not repeat it.
        if evaluates := bool(job.evaluation.eval_iters) and step % job.evaluation.eval_iters == 0:
            self._evaluate()
        if saves := step % job.checkpoint.save_iters == 0:
            self._save(last=False)
        if evaluates or saves:
            progress.report(phase=progress.TRAINING)
        return evaluates or saves

    def _finish(self) -> None:
        state = self.state
        if state.step == self.first_step and self.world.from_main(lambda: has_final_model(self.start)):
            self.world.say(f"The run is already finished, at step {state.step}; nothing more is trained.")
            return
        if not self.job.batch.epochs and state.step < self.job.batch.train_iters:
            self.world.say(f"The data ran out at step {state.step}, before train_iters {self.job.batch.train_iters}.")
        self._save(last=True)
        self._evaluate()
        if self.saver:
            began, weights = time.perf_counter(), stored_tensors(self.network.model)
            assets = self.saver.assets() if self.world.is_main else {}
            resumed = self.start.checkpoint if self.start.is_own and state.step == self.first_step else None
            mark = ExportMark(step=state.step, sequence=resumed.sequence if resumed else self.saver.sequence)
            export_live(weights, assets, self.saver.folder / FINAL, self.manifest.precision, mark, self.world)
            self.journal.event("saved", step=state.step, seconds=time.perf_counter() - began, final=True)

    def _save(self, last: bool) -> None:
        if not self.saver:
            return
        progress.report(phase=progress.SAVING)
        began, step = time.perf_counter(), self.state.step
        if is_new := step != self.saved_step:
            tensors = with_prefix(stored_tensors(self.network.model)) | self.optimizer.state()
            manifest = CheckpointManifest(
                **dict(self.manifest), step=step, time=time.time(), state=replace(self.state), sequence=0, files={}
            )
            self.saver.save(tensors, manifest, in_background=self.job.checkpoint.async_save and not last)
            self.saved_step = step
        if last:
            self.saver.wait()
        if is_new:
            self.journal.event("saved", step=step, seconds=time.perf_counter() - began)

    def _evaluate(self) -> None:
        held_out = self.data.evaluation
        if held_out and self.evaluated_step != self.state.step:
            progress.report(phase=progress.EVALUATING)
            began, self.evaluated_step = time.perf_counter(), self.state.step
            batches = evaluation_batches(self.network, held_out, self.job, self.layout.batch_size)
            result = evaluate(self.network, batches, len(held_out.tasks))
            self.journal.evaluation(self.state.step, result, held_out.tasks, time.perf_counter() - began)
        elif not held_out and self.job.evaluation.eval_iters and self.evaluated_step is None:
            self.evaluated_step = self.state.step
            self.world.say(
                "warning: eval_iters has no effect: there is no evaluation data (--eval_data, --eval_share)."
            )

    def _inspect(self) -> None:
        if self.job.logging.inspect_iters:
            table = parameter_table(self.optimizer, self.state.step)
            if self.world.is_main:
                logger.log(ROUTINE, table)

    def _log_memory(self) -> None:
        peak = max(self.world.gather(torch.cuda.max_memory_allocated()))
        shape, job, estimate = shape_of(self.manifest.model), self.job, None
        if shape:
            work = Workload(
                shape,
                self.world.dims,
                self.layout,
                job.batch.max_length,
                job.parallel,
                self.manifest.precision,
                self.network.offloaded,
            )
            estimate = estimate_memory(work).tensors
        self.journal.event("memory", peak=peak, reserved=torch.cuda.max_memory_reserved(), estimate=estimate)
        self.world.say(f"GPU memory for tensors: peak {size(peak)}, estimated {size(estimate) if estimate else 'not'}")
