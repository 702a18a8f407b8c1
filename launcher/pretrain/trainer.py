"""The training loop, and one step of it."""

import contextlib
import itertools
import logging
import math
import time
from dataclasses import dataclass, replace

import torch

from launcher import progress
from launcher.config.training import OptimizerSettings
from launcher.data.cache.blocks import CacheError
from launcher.errors import FailureKind, LaunchError
from launcher.pretrain.checkpoint.checkpointer import Checkpointer
from launcher.pretrain.dataloader import DataLoader
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.divergence.guard import DivergenceGuard, RollbackDue
from launcher.pretrain.evaluator import Evaluator
from launcher.pretrain.metrics.logger import MetricsLogger, StepReport
from launcher.pretrain.metrics.totals import Accumulator, PendingTotals, Totals
from launcher.pretrain.model.inputs import MicroBatch
from launcher.pretrain.objective import NextTokenObjective
from launcher.pretrain.optim.base import Optimizer
from launcher.pretrain.optim.clipping import clip_divisor, local_squared_grad_norm
from launcher.pretrain.optim.lr_schedule import LRSchedule
from launcher.pretrain.optim.scaler import LossScaler
from launcher.pretrain.run_length import RunLength
from launcher.pretrain.seeding import seed_generators
from launcher.pretrain.speed.applying import SpeedControl
from launcher.runs.manifest import Score, SeenStep, TrainState
from launcher.runs.metrics import StepSkipped, TrainingStarted

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SkippedStep:
    """A step that changed no weight. Its rows are passed over."""

    out_of_memory: bool
    """Otherwise its loss or its gradient was not finite."""
    stop_requested: bool
    loss: float | None = None

    @property
    def reason(self) -> str:
        return "ran out of GPU memory" if self.out_of_memory else "had a non-finite loss or gradient"


@dataclass(kw_only=True)
class Trainer:
    """One launch of a run, on one rank. All ranks take the same path through it."""

    model: ParallelModel
    objective: NextTokenObjective
    dataloader: DataLoader
    optimizer: Optimizer
    lr_schedule: LRSchedule
    scaler: LossScaler
    metrics: MetricsLogger
    evaluator: Evaluator | None
    checkpointer: Checkpointer | None
    guard: DivergenceGuard
    speed: SpeedControl
    state: TrainState
    length: RunLength
    settings: OptimizerSettings
    seed: int
    eval_iters: int
    ignore_cuda_oom: bool

    _has_stepped: bool = False
    _skipped_in_a_row: int = 0
    _evaluated_step: int | None = None

    def train(self) -> None:
        """Trains to the run's end, or until it is asked to stop. Either way it saves."""
        with contextlib.closing(self.metrics):
            try:
                self._report_start()
                if self._train_with_rollbacks():
                    self._finish()
                else:
                    self._stop()
            except CacheError:
                if self.checkpointer:  # The weights are unharmed, and the next start mends the cache.
                    self.checkpointer.save(self.state, wait=True, is_checked=False)
                raise
            except LaunchError:
                if self.checkpointer:
                    self.checkpointer.wait()  # A save in the background is still good to resume from.
                raise

    def _train_with_rollbacks(self) -> bool:
        while True:
            try:
                self.guard.begin()
                reached_end = self._train_loop()
                self.guard.look_ahead()
                return reached_end
            except RollbackDue:
                self.guard.roll_back()
                self.length = self.length.seen_from(self.state)
                self.lr_schedule = replace(self.lr_schedule, total_steps=self.length.schedule_steps)
                self.metrics.total_steps = self.length.expected_steps
                self._skipped_in_a_row = 0
                self._evaluated_step = None

    def _train_loop(self) -> bool:
        """Returns True at the run's end, and False if it was asked to stop before."""
        state = self.state
        began = time.perf_counter()
        with contextlib.closing(self.dataloader.steps(state)) as steps:
            for batches in steps:
                if self.length.is_reached(state):
                    break
                data_seconds = time.perf_counter() - began
                lr = self.lr_schedule.lr_after(state.step)
                outcome = self._train_step(batches, lr)
                seconds = time.perf_counter() - began

                first_row, state.rows = state.rows, self.length.next_row(state)
                if isinstance(outcome, SkippedStep):
                    self._count_skipped_step(outcome, first_row)
                else:
                    report = StepReport(outcome, lr, self.scaler.scale, seconds=seconds, data_seconds=data_seconds)
                    self._count_step(report, first_row)

                if outcome.stop_requested and not self.length.is_reached(state):
                    return False
                if not isinstance(outcome, SkippedStep):
                    self._periodic_work()
                began = time.perf_counter()
        return True

    def _train_step(self, batches: list[MicroBatch], lr: float) -> Totals | SkippedStep:
        """One step, with what may go wrong in it."""
        can_skip = self.ignore_cuda_oom and self.model.can_abandon_step
        while True:
            # Once steps have worked, to skip one costs less than to go back to the last checkpoint.
            leaner = self.speed.leaner(may_restart=not (can_skip and self._has_stepped))
            try:
                totals = self.forward_backward_optimize(batches, lr).wait()
            except torch.OutOfMemoryError:
                if not (leaner or can_skip):
                    raise
                totals = None  # The traceback holds the step's tensors, until this block is left.
            if not totals:
                if self.model.can_abandon_step:
                    self.model.abandon_step()
                if not leaner:
                    return SkippedStep(out_of_memory=True, stop_requested=progress.stop_requested())
                self.speed.fall_back(leaner)
            elif math.isfinite(totals.squared_grad_norm):
                return totals
            # If only fp16's gradients overflowed, the same rows go again at half the scale, so that none is lost.
            elif not (math.isfinite(totals.loss) and self.scaler.back_off()):
                return SkippedStep(out_of_memory=False, stop_requested=totals.stop_requested, loss=totals.loss)
            progress.report(phase=progress.current_phase())

    def forward_backward_optimize(self, batches: list[MicroBatch], lr: float) -> PendingTotals:
        """The device's work in one step. Only expert parallelism makes the host wait for a GPU here."""
        context = self.model.context
        loss_scale = self.scaler.scale
        accumulator = Accumulator(context, self.dataloader.mixture.tasks)
        self.optimizer.zero_grad()

        # The loss is the mean over the targets of all ranks and micro-batches, and the routers' over their tokens.
        own_targets = sum(len(batch.targets) for batch in batches) if context.tp_rank == 0 else 0
        own_tokens = sum(batch.tokens for batch in batches) if context.is_first_of_its_rows else 0
        counts = context.all_reduce(context.counts_to_device([own_targets, own_tokens]))
        # FSDP averages gradients over its ranks, which the first factor undoes.
        per_target, per_token = (context.dims.fsdp_ranks * loss_scale / counts.clamp(min=1)).float()

        for index, batch in enumerate(batches):
            is_last = index == len(batches) - 1
            if len(batches) > 1:
                self.model.set_gradient_sync(is_last)
            # Dropout depends on the place in the data alone, so a resume needs no generator's state.
            seed_generators(context.device, self.seed, self.state.rows, context.rank // context.dims.tp, index)
            losses = self.objective(batch)
            self.objective.backward(losses, per_target, per_token)
            accumulator.add(batch, losses.by_target, losses.balance)
            if not is_last:
                progress.report(phase=progress.current_phase())
        self.model.reshard()
        self.model.finish_gradients()

        totals = accumulator.all_reduce(local_squared_grad_norm(self.optimizer.parameters.values(), context))
        grad_norm = totals.squared_grad_norm.sqrt() / loss_scale
        grad_scale = clip_divisor(grad_norm, self.settings.clip_grad) * loss_scale
        self.optimizer.step(lr, grad_scale=grad_scale, found_inf=~grad_norm.isfinite() | totals.lacks_rows)
        return totals

    def _count_step(self, report: StepReport, first_row: int) -> None:
        self._has_stepped = True
        phase_row = self.dataloader.mixture.phase_at(first_row).first_row
        if phase_row and phase_row not in dict(self.state.phases_begun):
            self.state.phases_begun = (*self.state.phases_begun, (phase_row, self.state.step))
        self.state.step += 1
        self.state.adam_step += 1
        self.state.tokens += report.totals.tokens
        by_source = itertools.zip_longest(self.state.source_tokens, report.totals.task_tokens, fillvalue=0)
        self.state.source_tokens = tuple(map(sum, by_source))
        self._skipped_in_a_row = 0
        self.scaler.count_good_step()
        self.metrics.log_step(self.state, report)
        progress.report(self.state.step, loss=report.totals.loss, tokens_per_s=report.tokens_per_s)
        seen = SeenStep(first_row, report.totals.loss, report.totals.targets, report.grad_norm)
        self.guard.observe(self.state.step, seen)

    def _count_skipped_step(self, skipped: SkippedStep, first_row: int) -> None:
        """Raises LaunchError after too many in a row, or if the data has ended and no step was ever taken."""
        state = self.state
        state.skipped += 1
        self._skipped_in_a_row += 1
        self.metrics.log_event(StepSkipped(step=state.step + 1, reason=skipped.reason))
        logger.warning(f"step {state.step + 1} {skipped.reason}, and was skipped ({state.skipped} so far).")
        if skipped.loss is not None:
            self.guard.observe(state.step + 1, SeenStep(first_row, skipped.loss, targets=0, grad_norm=math.nan))

        learnt_nothing = self.length.is_reached(state) and state.adam_step == 0
        if self._skipped_in_a_row < self.settings.max_skipped_updates and not learnt_nothing:
            return
        message = f"{self._skipped_in_a_row} steps in a row {skipped.reason}."
        if skipped.out_of_memory:
            hint = "`fmlaunch plan` with the same settings shows what would fit."
            raise LaunchError(message, hint, FailureKind.GPU_MEMORY)
        raise LaunchError(message, "Resume with a lower --lr, or from an earlier checkpoint.", FailureKind.NON_FINITE)

    def _periodic_work(self) -> None:
        step = self.state.step
        if self.checkpointer:
            self.checkpointer.raise_if_failed()
        self.metrics.log_parameters_if_due(step)
        self._evaluate_if_due()
        if self.checkpointer and self.checkpointer.is_due(step):
            self.guard.look_ahead()
            self.checkpointer.save(self.state)
        progress.report(phase=progress.TRAINING)

    def _evaluate_if_due(self) -> None:
        step = self.state.step
        if (self.eval_iters and step % self.eval_iters == 0) or (
            self.checkpointer and self.checkpointer.wants_score(step)
        ):
            self._evaluate()

    def _evaluate(self) -> None:
        if not self.evaluator or self._evaluated_step == self.state.step:
            return
        progress.report(phase=progress.EVALUATING)
        began = time.perf_counter()
        totals = self.evaluator.evaluate()
        data = self.evaluator.fingerprint
        self.metrics.log_evaluation(self.state.step, totals, seconds=time.perf_counter() - began, data=data)
        self._evaluated_step = self.state.step
        if self.checkpointer:
            self.checkpointer.note_score(self.state.step, Score(eval_loss=totals.loss, data=data))

    def _report_start(self) -> None:
        step = self.state.step
        total = self.length.expected_steps
        logged_step, evaluated_step = self.metrics.logged_before()
        started = TrainingStarted(
            step=step,
            total=total,
            lr=self.lr_schedule.peak_lr,
            global_batch_size=self.length.rows_per_step,
            world_size=self.model.context.world_size,
            precision=self.scaler.precision,
            undone=max(0, logged_step - step),
        )
        self.metrics.log_event(started)
        if self.eval_iters and not self.evaluator:
            logger.warning("eval_iters has no effect: there is no evaluation data (--eval_data, --eval_share).")
        if step and step == logged_step and evaluated_step != step and not self.length.is_reached(self.state):
            self._evaluate_if_due()  # The last attempt ended between its save and this.
        if step and self.checkpointer and self.checkpointer.start.is_own and self.checkpointer.wants_score(step):
            self._evaluate()
        progress.report(step, progress.COMPILING, total=total)
        self.metrics.log_parameters(step)

    def _stop(self) -> None:
        if self.checkpointer:
            self.checkpointer.save(self.state, wait=True)
        self._evaluate_if_due()  # After the save, which a time limit must not cut short.
        progress.report(phase=progress.DONE, stopped=True)

    def _finish(self) -> None:
        step = self.state.step
        if self.checkpointer and self.checkpointer.was_finished_before(step):
            logger.info(f"The run is already finished, at step {step}; nothing more is trained.")
            return
        if self.length.train_iters and step < self.length.train_iters:
            logger.info(f"The data ran out at step {step}, before train_iters {self.length.train_iters}.")
        if self.checkpointer:
            self.checkpointer.save(self.state, wait=True)
        self._evaluate()
        if self.state.open_spike:
            logger.warning(f"the run ends without having recovered: {self.state.open_spike.describe()}.")
        # Last of all, since it marks the run as finished.
        if self.checkpointer:
            self.checkpointer.export_final_model()
