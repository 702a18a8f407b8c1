"""What the trainer does about a spike: it reports it, and as `on_divergence` says goes on, stops or goes back."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import replace

from launcher import progress
from launcher.config.training import DivergenceAction
from launcher.errors import FailureKind, LaunchError
from launcher.pretrain.checkpoint.checkpointer import Checkpointer
from launcher.pretrain.dataloader import DataLoader
from launcher.pretrain.divergence.detector import SPIKES_KEPT, WINDOW_STEPS, SpikeDetector
from launcher.pretrain.evaluator import totals_without_gradient
from launcher.pretrain.metrics.logger import MetricsLogger
from launcher.pretrain.objective import NextTokenObjective
from launcher.runs.events import Alert, Diagnosis
from launcher.runs.manifest import RowRange, SeenStep, Spike, TrainState
from launcher.runs.metrics import Diverged, Recovered, RolledBack

logger = logging.getLogger(__name__)

SKIPPED_STEPS = (16, 64, 256)
"""How many steps' rows before a spike each try skips, but none from before the checkpoint."""
ALERTS_KEPT = 5
ROLLING_BACK = "rolling back"
"""A phase with the allowance of `starting`, in which a stop nevertheless waits."""
LOWER_RATE = "Resume with a lower --lr."


class RollbackDue(Exception):
    """Ends the training loop, which starts again after `DivergenceGuard.roll_back`."""


class DivergenceGuard:
    """Every rank has one, and makes the same calls with the same figures."""

    def __init__(
        self,
        action: DivergenceAction,
        state: TrainState,
        objective: NextTokenObjective,
        dataloader: DataLoader,
        checkpointer: Checkpointer | None,
        metrics: MetricsLogger,
    ) -> None:
        self.action = action
        self.state = state
        self.objective = objective
        self.dataloader = dataloader
        self.checkpointer = checkpointer
        self.metrics = metrics
        self._detector = SpikeDetector(state, self._loss_of)
        self._alerts: list[Alert] = []
        self._shares = dataloader.mixture.shares_at(state.rows)
        self._looked_ahead_at = state.step

    def begin(self) -> None:
        """Raises RollbackDue for a run that is resumed in the midst of a spike."""
        if self.action != "rollback" or not self.checkpointer:
            return
        if self.state.open_spike:
            raise RollbackDue
        if not self.checkpointer.can_go_back_before(self.state.step + 1):
            self.checkpointer.save(self.state)  # Or an early spike would have nowhere to go back to.

    def observe(self, step: int, seen: SeenStep) -> None:
        """After each step, once the state counts it. Raises RollbackDue, or LaunchError if the run is to stop."""
        state = self.state
        if self._has_other_data(seen) and not state.open_spike:
            self._detector.forget()
        if state.rollbacks and step > max(spike.step for spike in state.spikes) + WINDOW_STEPS:
            state.rollbacks = 0
        spike = self._detector.observe(step, seen)
        if spike and spike.ended is not None:
            self.metrics.log_event(Recovered(spike=spike))
            logger.info(f"By step {step} the run has recovered from the spike of step {spike.step}.")
        elif spike:
            self._respond(spike)

    def look_ahead(self) -> None:
        """Before a save: whether the latest update has done harm, which only the next step would show."""
        state = self.state
        if state.open_spike or not state.recent or self._looked_ahead_at == state.step:
            return
        self._looked_ahead_at = state.step
        mixture, last = self.dataloader.mixture, state.recent[-1].first_row
        has_more = mixture.length is None or state.rows < mixture.length
        first_row = state.rows if has_more and mixture.phase_at(state.rows) is mixture.phase_at(last) else last
        spike = self._detector.judge_loss(state.step + 1, self._loss_of([first_row]))
        if spike:
            self._respond(spike)

    def roll_back(self) -> None:
        """Puts the weights, the optimizer and the state back. Raises LaunchError if that cannot help."""
        assert self.checkpointer
        state, before = self.state, replace(self.state)
        spike = before.spikes[-1]
        if before.rollbacks >= len(SKIPPED_STEPS):
            raise _failure(spike, f", again after {before.rollbacks} rollbacks", LOWER_RATE)
        progress.report(phase=ROLLING_BACK)
        earlier = self.checkpointer.go_back_before(spike.step)
        if not earlier:
            raise _failure(spike, ", and no checkpoint from before it is whole", "Start anew with a lower --lr.")

        # A run that is resumed may be far past its spike.
        rows_per_step = self.dataloader.layout.global_batch_size
        end = max(earlier.rows, before.rows - max(0, before.step - spike.step) * rows_per_step)
        skipped = max(earlier.rows, end - SKIPPED_STEPS[before.rollbacks] * rows_per_step), end
        spike = replace(spike, kept=earlier.step, ended=earlier.step)
        vars(state).update(vars(earlier))  # In place, since the trainer's other parts hold it too.
        state.spikes = (*before.spikes[:-1], spike)[-SPIKES_KEPT:]
        state.rollbacks = before.rollbacks + 1
        state.passed_over = _merged([*before.passed_over, skipped])
        state.rows = state.first_kept_row(state.rows)
        self._shares = self.dataloader.mixture.shares_at(state.rows)
        self._looked_ahead_at = state.step

        self.metrics.log_rollback(RolledBack(spike=spike, rows=skipped, undone=before.step - state.step))
        logger.warning(f"rolled back to step {state.step}; rows {skipped[0]:,} to {skipped[1] - 1:,} are skipped.")
        progress.report(state.step)

    def _has_other_data(self, seen: SeenStep) -> bool:
        """Whether a source was used up in this step, or the steps before it are of another phase of the mixture."""
        mixture, state = self.dataloader.mixture, self.state
        phase = mixture.phase_at(seen.first_row)
        before, self._shares = self._shares, mixture.shares_at(state.rows)
        is_used_up = mixture.phase_at(state.rows) is phase and any(self._shares) and before != self._shares
        return is_used_up or any(step.first_row < phase.first_row for step in state.recent[:1])

    def _respond(self, spike: Spike) -> None:
        earlier = self.checkpointer.sound_before(spike.step) if self.checkpointer else []
        spike = replace(spike, kept=earlier[0].step if earlier else None)
        self.state.spikes = (*self.state.spikes[:-1], spike)
        self.metrics.log_event(Diverged(spike=spike))
        kept = f"the checkpoint of step {spike.kept} is kept" if earlier else "there is no checkpoint from before"
        hint = "If the run does not recover, resume it with --on_divergence rollback, or with a lower --lr."
        if self.action == "rollback":
            hint = "The run goes back by itself."
        diagnosis = Diagnosis(FailureKind.DIVERGENCE, f"{spike.describe()}; {kept}.", hint)
        logger.warning(diagnosis.cause)
        number = self._alerts[-1].number + 1 if self._alerts else 1
        self._alerts = [*self._alerts, Alert(number, spike.step, diagnosis)][-ALERTS_KEPT:]
        progress.report(phase=progress.current_phase(), alerts=list(map(dataclasses.asdict, self._alerts)))
        if self.action == "stop":
            raise _failure(spike, f"; {kept}", f"{LOWER_RATE} --on_divergence rollback would skip the rows before it.")
        if self.action == "rollback" and self.checkpointer:
            raise RollbackDue

    def _loss_of(self, first_rows: Sequence[int]) -> float:
        batches = (batch for first_row in first_rows for batch in self.dataloader.read_step(first_row))
        return totals_without_gradient(self.objective, batches, self.dataloader.mixture.tasks).loss


def _failure(spike: Spike, circumstance: str, hint: str) -> LaunchError:
    return LaunchError(f"Training diverged: {spike.describe()}{circumstance}.", hint, FailureKind.DIVERGENCE)


def _merged(ranges: list[RowRange]) -> tuple[RowRange, ...]:
    merged: list[RowRange] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return tuple(merged)
