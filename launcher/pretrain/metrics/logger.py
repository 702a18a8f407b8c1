"""What a run says as it trains: metrics.jsonl, trainer.jsonl, TensorBoard, and lines or a bar on the console."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

from launcher import retry
from launcher.config.job import JobPaths
from launcher.config.training import LoggingSettings
from launcher.console import ROUTINE, ProgressBar
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.metrics.memory import MemoryMonitor
from launcher.pretrain.metrics.mfu import MfuMeter
from launcher.pretrain.metrics.parameter_stats import parameter_table
from launcher.pretrain.metrics.sources import SourceCounter
from launcher.pretrain.metrics.stragglers import StragglerDetector
from launcher.pretrain.metrics.tensorboard import TensorBoardWriter
from launcher.pretrain.metrics.totals import Totals
from launcher.pretrain.optim.base import Optimizer
from launcher.retry import StorageError
from launcher.runs.append_log import AppendLog
from launcher.runs.lease import Claim, Fence
from launcher.runs.manifest import TrainState
from launcher.runs.metrics import (
    EvalMetrics,
    Evaluated,
    RolledBack,
    StepMetrics,
    TrainerEvent,
    latest_evaluation,
    latest_step,
)
from launcher.runs.paths import INSPECT, METRICS, SOURCES, TRAINER_EVENTS
from launcher.units import GIB, duration, size

logger = logging.getLogger(__name__)

CLAIM_HOLDS_S = 1
LAST_TRIES_S = 10
SOURCES_EVERY_S = 2
STEPS_TO_PEAK_MEMORY = 2
"""By then everything that a step needs has been allocated."""


@dataclass(frozen=True)
class StepReport:
    """A step that was applied."""

    totals: Totals
    lr: float
    loss_scale: float
    seconds: float
    data_seconds: float
    """The part of `seconds` that this rank waited for its rows."""

    @property
    def grad_norm(self) -> float:
        return math.sqrt(self.totals.squared_grad_norm) / self.loss_scale

    @property
    def tokens_per_s(self) -> float:
        return self.totals.tokens / self.seconds


class MetricsLogger:
    """Every rank calls every method, since some gather from all ranks. Only rank 0 writes."""

    def __init__(
        self,
        model: ParallelModel,
        settings: LoggingSettings,
        paths: JobPaths,
        *,
        optimizer: Optimizer,
        memory: MemoryMonitor,
        stragglers: StragglerDetector,
        sources: SourceCounter,
        first_step: int,
        total_steps: int | None,
    ) -> None:
        self.context = model.context
        self.settings = settings
        self.log_dir = Path(paths.log_dir)
        self.memory = memory
        self.stragglers = stragglers
        self.first_step = first_step
        self.total_steps = total_steps
        self._optimizer = optimizer
        self._sources = sources
        self._sources_due = 0.0
        self._bar = ProgressBar()
        self._mfu_meter: MfuMeter | None = None
        self._tensorboard: TensorBoardWriter | None = None
        self._metrics_log = AppendLog(self.log_dir / METRICS)
        self._events_log = AppendLog(self.log_dir / TRAINER_EVENTS)
        self._inspect_log = AppendLog(self.log_dir / INSPECT)
        self._fence = Fence(Claim.inherited(), CLAIM_HOLDS_S)
        if self.context.is_main:
            self._mfu_meter = MfuMeter.of(model.hf_model, self.context, paths.cache_dir)
            if paths.tensorboard:
                self._tensorboard = TensorBoardWriter(paths.tensorboard, first_step)

    def log_event(self, event: TrainerEvent) -> None:
        if self.context.is_main:
            self._write(self._events_log, event.to_line())

    def log_rollback(self, event: RolledBack) -> None:
        self.log_event(event)
        if self._tensorboard:
            self._tensorboard.void_after(event.spike.ended or 0)

    def logged_before(self) -> tuple[int, int | None]:
        """The last step that metrics.jsonl has, and the last that it has an evaluation of."""

        def read() -> tuple[int, int | None]:
            try:
                step, evaluation = latest_step(self._metrics_log.path), latest_evaluation(self._metrics_log.path)
            except StorageError:
                return 0, None
            return step.step if step else 0, evaluation.step if evaluation else None

        return self.context.run_on_main(read)

    def log_step(self, state: TrainState, report: StepReport) -> None:
        """`state` already counts the step."""
        if self.context.is_main:
            self._write_step(state, report)
        for slow in self.stragglers.record_step(state.step, report.seconds, report.data_seconds):
            self.log_event(slow)
            logger.warning(f"rank {slow.rank} on {slow.host} holds the others up: it {slow.reason}.")
        if self.context.on_gpu and state.step == self.first_step + STEPS_TO_PEAK_MEMORY:
            self._log_gpu_memory()

    def log_evaluation(self, step: int, totals: Totals, seconds: float, data: str) -> None:
        if not self.context.is_main:
            return
        line = EvalMetrics(
            step=step,
            eval_loss=totals.loss,
            eval_perplexity=totals.perplexity,
            time=time.time(),
            eval_loss_by_task=totals.loss_by_task,
        )
        self._write(self._metrics_log, line.to_line())
        if self._tensorboard:
            self._tensorboard.write_evaluation(line, totals.loss_by_task)
        self.log_event(Evaluated(step=step, seconds=seconds, data=data))
        by_task = ", ".join(f"{task} {loss:.4f}" for task, loss in totals.loss_by_task.items())
        perplexity = format(totals.perplexity, ",.2f" if totals.perplexity < 1e9 else ".2e")
        summary = f"Evaluation at step {step}: loss {totals.loss:.4f}, perplexity {perplexity}"
        logger.info(f"{summary} ({by_task})" if len(totals.tasks) > 1 else summary)

    def log_parameters(self, step: int) -> None:
        """The table of their statistics, unless inspect_iters turns it off."""
        if not self.settings.inspect_iters:
            return
        table = parameter_table(self._optimizer, self.context, step)
        if self.context.is_main:
            self._write(self._inspect_log, f"{table}\n".encode())
        if self.settings.print_inspect:
            logger.log(ROUTINE, table)

    def log_parameters_if_due(self, step: int) -> None:
        if self.settings.inspect_iters and step % self.settings.inspect_iters == 0:
            self.log_parameters(step)

    def close(self) -> None:
        """Gives what could not be written a last few tries."""
        self._bar.close()
        if self.context.is_main and not self._fence.is_lost():
            self._post_sources()
        logs = [self._metrics_log, self._events_log, self._inspect_log]
        if self._tensorboard:
            logs.append(self._tensorboard.log)
        for pause in (0, *retry.pauses(min(retry.patience(), LAST_TRIES_S))):
            logs = [log for log in logs if log.waiting_bytes and not self._fence.is_lost()]
            if not logs:
                return
            time.sleep(pause)
            for log in logs:
                log.flush()
        for log in logs:
            if log.waiting_bytes:
                logger.warning(f"{log.path} lacks its last lines, since it could not be written.")

    def _write(self, log: AppendLog, record: bytes) -> None:
        self._fence.check()
        log.write(record)

    def _write_step(self, state: TrainState, report: StepReport) -> None:
        assert self._mfu_meter
        line = StepMetrics(
            step=state.step,
            loss=report.totals.loss,
            lr=report.lr,
            grad_norm=report.grad_norm,
            tokens=state.tokens,
            tokens_per_s=report.tokens_per_s,
            time=time.time(),
            seconds=report.seconds,
            skipped=state.skipped,
            loss_scale=report.loss_scale,
            mfu=self._mfu_meter.mfu(report.totals, report.seconds),
            memory_gib=self.memory.used_bytes() / GIB,
            aux_loss=report.totals.aux_loss,
            expert_load=report.totals.expert_load,
        )
        self._write(self._metrics_log, line.to_line())
        if self._tensorboard:
            self._tensorboard.write_step(line, report.totals.loss_by_task)
        if time.monotonic() >= self._sources_due:
            self._post_sources()
        self._show_step(line)

    def _post_sources(self) -> None:
        self._sources.report().post(self.log_dir / SOURCES)
        self._sources_due = time.monotonic() + SOURCES_EVERY_S

    def _show_step(self, line: StepMetrics) -> None:
        total = self.total_steps
        place = f"{line.step}/{total}" if total else str(line.step)
        summary = f"step {place}  loss {line.loss:.4f}  {line.tokens_per_s:,.0f} tokens/s"
        self._bar.show("training", line.step, total, summary)
        is_due = line.step % self.settings.log_iters == 0 or line.step in (self.first_step + 1, total)
        if self._bar.drawn or not is_due:
            return
        text = f"{summary}  lr {line.lr:.2e}  grad_norm {line.grad_norm:.3f}  mfu {line.mfu:.0%}"
        if line.aux_loss is not None:
            text += f"  aux_loss {line.aux_loss:.3f}  expert_load {line.expert_load:.2f}"
        if total:
            text += f"  {duration(max(0, total - line.step) * line.seconds)} left"
        logger.log(ROUTINE, text)

    def _log_gpu_memory(self) -> None:
        event = self.memory.gpu_peak()
        self.log_event(event)
        estimate = f"estimated {size(event.estimate)}" if event.estimate else "not estimated"
        logger.info(f"GPU memory for tensors: peak {size(event.peak)}, {estimate}")
