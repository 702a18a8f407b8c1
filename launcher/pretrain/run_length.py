"""When a run ends: after so many steps, when its rows run out, or only when it is stopped."""

import math
from dataclasses import dataclass

from launcher.config.training import BatchSettings
from launcher.runs.manifest import TrainState


@dataclass(frozen=True)
class RunLength:
    batch: BatchSettings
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
            passed_over = sum(max(0, min(end, rows) - max(start, state.rows)) for start, end in state.passed_over)
            data_ends_at = state.step + max(0, math.ceil((rows - state.rows - passed_over) / rows_per_step))
        schedule_steps = (data_ends_at or state.step) if batch.epochs else batch.train_iters
        max_steps = schedule_steps if batch.stop_when_end or batch.epochs else None
        return cls(
            batch=batch,
            rows_per_step=rows_per_step,
            rows=rows,
            train_iters=None if batch.epochs else batch.train_iters,
            schedule_steps=schedule_steps,
            max_steps=max_steps,
            expected_steps=min((limit for limit in (max_steps, data_ends_at) if limit), default=None),
        )

    def seen_from(self, state: TrainState) -> "RunLength":
        """After a rollback, whose skipped rows may bring the end of the data nearer."""
        return RunLength.of(self.batch, self.rows, self.rows_per_step, state)

    def is_reached(self, state: TrainState) -> bool:
        out_of_rows = self.rows is not None and state.rows >= self.rows
        out_of_steps = self.max_steps is not None and state.step >= self.max_steps
        return out_of_rows or out_of_steps

    def next_row(self, state: TrainState) -> int:
        """Where the data stands after the step that began at `state.rows`. The last step may be a short one."""
        row = state.first_kept_row(state.rows + self.rows_per_step)
        return row if self.rows is None else min(row, self.rows)
