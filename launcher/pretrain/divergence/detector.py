"""Telling a spike from hard data. All that it remembers is in the TrainState, so a resume judges as an unbroken run.

A high loss alone proves nothing: the batch may be one odd row, or the mixture may have changed. So the rows of a few
recent steps are put through the model again. If their loss has risen too, it is the weights that have changed.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from launcher.runs.manifest import SeenStep, Spike, TrainState

WINDOW_STEPS = 48
# The steps whose rows are tried again: as few as have enough targets.
MOST_WITNESSES, ENOUGH_TARGETS = 4, 1000
# A rise counts if it is beyond the larger of these two, and beyond the noise between steps as well.
LEAST_RISE, LEAST_RISE_SHARE = 0.3, 0.2
NOISE_FACTOR = 3
# Of such a rise: so much of it on the earlier rows still leaves no doubt of the weights.
UNHARMED_SHARE = 1 / 3
# Until so many steps have shown the noise, a rise has to be of this much.
STEPS_TO_KNOW_NOISE, EARLY_RISE = 8, 2.0
# No data give sound weights such a loss.
ABSURD_LOSS = 10_000
STEPS_TO_KNOW_NORMS = 16
# A gradient's norm counts if it is so many times the window's largest: in one step, or in a few in a row.
BLOW_UP, SURGE, SURGE_STEPS = 100, 10, 3
# It also counts if it is 0 in so many steps in a row, although there is something to learn.
DEAD_STEPS = 3
RECOVERY_STEPS = 4
SPIKES_KEPT = 3

LossOfSteps = Callable[[Sequence[int]], float]
"""The present weights' mean loss on the steps that begin at these rows."""


@dataclass(frozen=True)
class _Level:
    """The lowest loss that the window has held for some steps."""

    witnesses: tuple[SeenStep, ...]
    loss: float
    margin: float

    @property
    def limit(self) -> float:
        return self.loss + self.margin


@dataclass(frozen=True)
class SpikeDetector:
    state: TrainState
    loss_of: LossOfSteps

    def observe(self, step: int, seen: SeenStep) -> Spike | None:
        """Takes in a step that was made or skipped. Returns a spike that begins or ends with it."""
        state = self.state
        spike = None if state.open_spike else self.judge_loss(step, seen.loss, may_forget=True)
        if not (math.isfinite(seen.loss) and math.isfinite(seen.grad_norm) and seen.targets):
            return spike
        state.recent = (*state.recent, seen)[-WINDOW_STEPS:]
        if spike:
            return spike
        return self._recovery(step) if state.open_spike else self._judge_norms(step)

    def judge_loss(self, step: int, loss: float, may_forget: bool = False) -> Spike | None:
        """Whether `step`, which has this loss or is about to, shows a spike. If so, that is now open."""
        level = _level(self.state.recent)
        # Written so that NaN is beyond every limit.
        if not level or loss <= level.limit:
            return None
        # The witnesses see the weights after the update. An absurd loss may have left those so large that every
        # logit is 0, which early in a run is no worse than the level.
        if not ABSURD_LOSS < loss < math.inf:
            again = self.loss_of([witness.first_row for witness in level.witnesses])
            if again <= level.limit:
                if may_forget and again <= level.loss + UNHARMED_SHARE * level.margin and math.isfinite(loss):
                    self.forget()  # It is other data, to which the earlier losses are no guide.
                return None
        value = loss if math.isfinite(loss) else None
        return self._open(Spike(step, "loss", value, usual=level.loss, limit=level.loss + level.margin / 2))

    def forget(self) -> None:
        """For a change of the data."""
        self.state.recent = ()

    def _judge_norms(self, step: int) -> Spike | None:
        recent = self.state.recent
        living = [one.grad_norm for one in recent if one.grad_norm]
        if living and all(map(_is_dead, recent[-DEAD_STEPS:])):
            usual = statistics.median(living)
            return self._open(Spike(step - DEAD_STEPS + 1, "grad_norm", 0.0, usual, limit=2 * max(living)))
        for count, factor in ((1, BLOW_UP), (SURGE_STEPS, SURGE)):
            before, latest = recent[:-count], recent[-count:]
            if len(before) < STEPS_TO_KNOW_NORMS:
                continue
            largest = max(one.grad_norm for one in before)
            is_large = min(one.grad_norm for one in latest) > factor * largest > 0
            if is_large and min(map(_steepness, latest)) > factor * max(map(_steepness, before)):
                usual = statistics.median(one.grad_norm for one in before)
                return self._open(Spike(step - count + 1, "grad_norm", latest[0].grad_norm, usual, limit=2 * largest))
        return None

    def _open(self, spike: Spike) -> Spike:
        self.state.spikes = (*self.state.spikes, spike)[-SPIKES_KEPT:]
        return spike

    def _recovery(self, step: int) -> Spike | None:
        state = self.state
        spike, latest = state.spikes[-1], state.recent[-RECOVERY_STEPS:]
        now = _mean_loss(latest) if spike.measure == "loss" else max(one.grad_norm for one in latest)
        if step < spike.step + RECOVERY_STEPS or now > spike.limit or any(map(_is_dead, latest)):
            return None
        state.spikes = (*state.spikes[:-1], replace(spike, ended=step))
        state.recent = latest
        return state.spikes[-1]


def _is_dead(step: SeenStep) -> bool:
    return not step.grad_norm and step.loss > LEAST_RISE


def _steepness(step: SeenStep) -> float:
    """Where a row is known by heart, its gradient shrinks with its loss. The next new row is then no blow-up."""
    return step.grad_norm / min(1.0, max(step.loss, 1e-9))


def _mean_loss(steps: Sequence[SeenStep]) -> float:
    return sum(step.loss * step.targets for step in steps) / sum(step.targets for step in steps)


def _level(recent: tuple[SeenStep, ...]) -> _Level | None:
    if not recent:
        return None
    usual_targets = statistics.median(step.targets for step in recent)
    count = min(MOST_WITNESSES, math.ceil(ENOUGH_TARGETS / usual_targets), len(recent))
    witnesses = min((recent[first : first + count] for first in range(len(recent) - count + 1)), key=_mean_loss)
    loss = _mean_loss(witnesses)
    # From the changes between steps, which a steady fall of the loss hardly adds to.
    changes = [abs(one.loss - other.loss) for one, other in itertools.pairwise(recent)]
    noise = statistics.fmean(changes) if changes else 0.0
    least = EARLY_RISE if len(recent) < STEPS_TO_KNOW_NOISE else LEAST_RISE
    return _Level(witnesses, loss, margin=max(least, LEAST_RISE_SHARE * loss) + NOISE_FACTOR * noise)
