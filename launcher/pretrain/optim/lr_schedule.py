"""Learning-rate schedules, as factors of the peak rate."""

import math
from dataclasses import dataclass

from launcher.config.training import TrainSettings

OLD_FLOOR = 0.1


@dataclass(frozen=True)
class Schedule:
    train: TrainSettings
    total: int
    start: int = 0
    """The step from which resume_no_optimze warms up again."""

    @property
    def warmup(self) -> int:
        return self._updates(self.train.warmup_iters)

    def __call__(self, done: int) -> float:
        """The factor of the update that follows `done` updates."""
        train, name = self.train, self.train.lr_scheduler
        warmup, drop = self.warmup, self._updates(train.drop_iters)
        default_floor = OLD_FLOOR if name in ("cosine", "warmupstabledrop") else 0.0
        floor = default_floor if train.lr_floor is None else train.lr_floor
        if name == "noam":
            rising = (done + 1) * max(1, warmup) ** -1.5
            return float(min(rising, max(floor, (done + 1) ** -0.5)))
        if name.startswith("warmupstable") and done < self.start + train.resume_no_optimze and train.resume_no_optimze:
            return (done - self.start) / train.resume_no_optimze
        if done < warmup:
            return done / warmup
        elapsed = min(1.0, (done - warmup) / max(1, self.total - warmup))
        if name == "warmupstableexp":
            decaying = drop > 0 and done > train.drop_begin
            return max(floor, math.pow(train.drop_rate, (done - train.drop_begin) / drop)) if decaying else 1.0
        if name == "warmupstabledrop":
            left = 1.0 if done <= self.total - max(0, drop) else max(0, self.total - done) / max(1, drop)
        else:
            left = {"cosine": (1 + math.cos(math.pi * elapsed)) / 2, "linear": 1 - elapsed, "constant": 1.0}[name]
        return floor + (1 - floor) * left

    def _updates(self, value: float) -> int:
        return math.floor(value * self.total) if 0 < value < 1 else int(value)
