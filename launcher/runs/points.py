"""metrics.jsonl as a stream of numbers, whichever entry point wrote it. It is quick enough for millions of lines."""

import bisect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pydantic_core

from launcher import formats
from launcher.runs.reported import ATTEMPT
from launcher.storage import read_blocks

NUMBER_TYPES = (int, float)
BY_TASK = "eval_loss_by_task"


class Point(NamedTuple):
    """One line."""

    step: int
    time: float
    fields: dict[str, object]
    """Its others."""
    voids_from: int | None
    """If the run has gone back here: the first step of those before it that no longer hold."""
    end: int
    """The offset of the next line."""
    is_reported: bool
    """By a script of the user's own."""

    @property
    def numbers(self) -> dict[str, float]:
        """A task's loss is named `eval_loss/TASK`."""
        by_task = self.fields.get(BY_TASK)
        tasks = {f"eval_loss/{task}": loss for task, loss in by_task.items()} if isinstance(by_task, dict) else {}
        return {name: value for name, value in (self.fields | tasks).items() if isinstance(value, NUMBER_TYPES)}


def read_points(file: Path, offset: int = 0) -> Iterator[Point]:
    """The whole lines from `offset` on. They void each other as `lines_that_hold` and `steps_that_hold` say."""
    highest, last_attempt = -1, None
    for end, block in read_blocks(file, offset):
        for line in block.split(b"\n")[:-1]:
            end += len(line) + 1
            try:
                fields = pydantic_core.from_json(line)
                step, time = fields.pop("step"), fields.pop("time")
            except (ValueError, KeyError, AttributeError, TypeError):
                continue
            if not (isinstance(step, int) and isinstance(time, NUMBER_TYPES)):
                continue
            if "format" in fields:
                formats.METRICS.check(fields.pop("format"), file)
            voids_from, attempt = None, fields.pop(ATTEMPT, None)
            if attempt is not None:
                if step and attempt != last_attempt:
                    last_attempt, voids_from = attempt, step + 1 if step < highest else None
            elif step <= highest and "eval_loss" not in fields:
                voids_from = step
            highest = max(highest, step) if voids_from is None else step
            yield Point(step, time, fields, voids_from, end, attempt is not None)


def points_that_hold(file: Path, offset: int = 0, end: int | None = None) -> Iterator[Point]:
    """Of the lines between two offsets, those that no other of them voids. The file is read twice, in flat memory."""

    def points() -> Iterator[Point]:
        return itertools.takewhile(lambda point: end is None or point.end <= end, read_points(file, offset))

    places, floors, last = [], [], offset
    for point in points():
        last = point.end
        if point.voids_from is not None:
            places.append(point.end)
            floors.append(point.voids_from)
    end = last  # The run may go on writing meanwhile.
    lowest_to_come = list(itertools.accumulate(reversed(floors), min))[::-1]
    for point in points():
        next_return = bisect.bisect(places, point.end)
        if next_return == len(places) or point.step < lowest_to_come[next_return]:
            yield point
