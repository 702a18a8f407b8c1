"""Learning-rate schedules. Those that the old trainer has give its values."""

import math
from dataclasses import dataclass

from launcher.config.training import ScheduleSettings

DEFAULT_FLOORS = {"cosine": 0.1, "warmupstabledrop": 0.1}
"""The old trainer's. The other schedules decay to 0."""


@dataclass(frozen=True)
class LRSchedule:
    settings: ScheduleSettings
    peak_lr: float
    """The setting `lr`, or what `auto` came to."""
    total_steps: int
    rewarm_from: int = 0
    """The step from which resume_no_optimze warms up again."""

    @property
    def warmup_steps(self) -> int:
        return self._as_steps(self.settings.warmup_iters)

    def lr_after(self, steps_done: int) -> float:
        """The rate of the step that follows `steps_done` steps."""
        return self.peak_lr * self._multiplier(steps_done)

    def _multiplier(self, steps_done: int) -> float:
        name = self.settings.lr_scheduler
        if name == "noam":
            return self._noam(steps_done + 1)
        rewarm_steps = self.settings.resume_no_optimze if name in ("warmupstabledrop", "warmupstableexp") else 0
        if rewarm_steps and steps_done < self.rewarm_from + rewarm_steps:
            return (steps_done - self.rewarm_from) / rewarm_steps
        if steps_done < self.warmup_steps:
            return steps_done / self.warmup_steps
        if name == "warmupstableexp":
            return self._exponential(steps_done)

        elapsed = min(1.0, (steps_done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        match name:  # How far above the floor it is, from 1 to 0.
            case "cosine":
                height = (1 + math.cos(math.pi * elapsed)) / 2
            case "linear":
                height = 1 - elapsed
            case "constant":
                height = 1.0
            case "warmupstabledrop":
                height = self._final_drop(steps_done)
        return self._floor + (1 - self._floor) * height

    def _noam(self, step: int) -> float:
        rising = step * math.pow(max(1, self.warmup_steps), -1.5)
        falling = math.pow(step, -0.5)
        return min(rising, max(self._floor, falling))

    def _exponential(self, steps_done: int) -> float:
        steps_decayed = steps_done - self.settings.drop_begin
        if self._drop_steps <= 0 or steps_decayed <= 0:
            return 1.0
        return max(self._floor, math.pow(self.settings.drop_rate, steps_decayed / self._drop_steps))

    def _final_drop(self, steps_done: int) -> float:
        steps_left = self.total_steps - steps_done
        if steps_left >= max(0, self._drop_steps):
            return 1.0
        return max(0, steps_left) / max(1, self._drop_steps)

    @property
    def _drop_steps(self) -> int:
        return self._as_steps(self.settings.drop_iters)

    @property
    def _floor(self) -> float:
        if self.settings.lr_floor is None:
            return DEFAULT_FLOORS.get(self.settings.lr_scheduler, 0.0)
        return self.settings.lr_floor

    def _as_steps(self, steps_or_share: float) -> int:
        if 0 < steps_or_share < 1:
            return math.floor(steps_or_share * self.total_steps)
        return int(steps_or_share)
