"""When a run ends: after so many steps, when its rows run out, or only when it is stopped."""

import math
from dataclasses import dataclass

from launcher.config.training import BatchSettings
from launcher.runs.manifest import TrainState


@dataclass(frozen=True)
class RunLength:
    rows_per_step: int
    rows: int | None
    """Of the data. None if it repeats without end."""
    train_iters: int | None
    """None where `epochs` takes its place."""
    schedule_steps: int
    """Over how many steps the learning rate decays."""
    max_steps: int | None
    """None if training goes on past the schedule's end."""
    expected_steps: int | None
    """The step at which the run will end, by either limit, unless steps are skipped."""

    @classmethod
    def of(cls, batch: BatchSettings, rows: int | None, rows_per_step: int, state: TrainState) -> "RunLength":
        """For a launch that starts at `state`."""
        data_ends_at = None
        if rows is not None:
            data_ends_at = state.step + max(0, math.ceil((rows - state.rows) / rows_per_step))
        schedule_steps = (data_ends_at or state.step) if batch.epochs else batch.train_iters
        max_steps = schedule_steps if batch.stop_when_end or batch.epochs else None
        return cls(
            rows_per_step=rows_per_step,
            rows=rows,
            train_iters=None if batch.epochs else batch.train_iters,
            schedule_steps=schedule_steps,
            max_steps=max_steps,
            expected_steps=min((limit for limit in (max_steps, data_ends_at) if limit), default=None),
        )

    def is_reached(self, state: TrainState) -> bool:
        out_of_rows = self.rows is not None and state.rows >= self.rows
        out_of_steps = self.max_steps is not None and state.step >= self.max_steps
        return out_of_rows or out_of_steps

    def next_row(self, first_row: int) -> int:
        """Where the data stands after the step that began at `first_row`. The last step may be a short one."""
        row = first_row + self.rows_per_step
        return row if self.rows is None else min(row, self.rows)
