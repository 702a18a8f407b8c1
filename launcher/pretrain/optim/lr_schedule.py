"""Learning-rate schedules, as factors of the peak rate."""

import math
from dataclasses import dataclass

from launcher.config.job import TrainJob

OLD_FLOOR = 0.1


@dataclass(frozen=True)
class Schedule:
    job: TrainJob
    total: int
    start: int = 0
    """The step from which resume_no_optimze warms up again."""

    @property
    def warmup(self) -> int:
        return self._updates(self.job.schedule.warmup_iters)

    def __call__(self, done: int) -> float:
        """The factor of the update that follows `done` updates."""
        job, name = self.job, self.job.schedule.lr_scheduler
        warmup, drop = self.warmup, self._updates(job.schedule.drop_iters)
        default_floor = OLD_FLOOR if name in ("cosine", "warmupstabledrop") else 0.0
        floor = default_floor if job.schedule.lr_floor is None else job.schedule.lr_floor
        if name == "noam":
            rising = (done + 1) * max(1, warmup) ** -1.5
            return float(min(rising, max(floor, (done + 1) ** -0.5)))
        if (
            name.startswith("warmupstable")
            and done < self.start + job.schedule.resume_no_optimze
            and job.schedule.resume_no_optimze
        ):
            return (done - self.start) / job.schedule.resume_no_optimze
        if done < warmup:
            return done / warmup
        elapsed = min(1.0, (done - warmup) / max(1, self.total - warmup))
        if name == "warmupstableexp":
            decaying = drop > 0 and done > job.schedule.drop_begin
            return (
                max(floor, math.pow(job.schedule.drop_rate, (done - job.schedule.drop_begin) / drop))
                if decaying
                else 1.0
            )
        if name == "warmupstabledrop":
            left = 1.0 if done <= self.total - max(0, drop) else max(0, self.total - done) / max(1, drop)
        else:
            left = {"cosine": (1 + math.cos(math.pi * elapsed)) / 2, "linear": 1 - elapsed, "constant": 1.0}[name]
        return floor + (1 - floor) * left

    def _updates(self, value: float) -> int:
        return math.floor(value * self.total) if 0 < value < 1 else int(value)
