"""The numbers that a user's script has given `progress.report`, as lines of metrics.jsonl."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from launcher import formats
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.paths import RunPaths
from launcher.storage import JsonObject, read_lines

ATTEMPT = "attempt"
"""The field that only such lines have: the number of the attempt that wrote it."""
LATEST_BYTES = 2**18


@dataclass(frozen=True)
class ReportedStep:
    step: int
    time: float
    numbers: dict[str, float]

    def to_json(self) -> JsonObject:
        return {"step": self.step, "time": self.time, **self.numbers}


def steps_that_hold(lines: Iterable[JsonObject]) -> list[ReportedStep]:
    """The reports of one step become one. An attempt voids what earlier ones reported from its first step on.

    Step 0 voids nothing: a script may report there before it has loaded its checkpoint.
    """
    at_start: list[ReportedStep] = []
    kept: list[ReportedStep] = []
    attempt = None
    for line in lines:
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
        if not {ATTEMPT, "step", "time"} <= numbers.keys():
            continue
        step, time, its_attempt = int(numbers.pop("step")), numbers.pop("time"), numbers.pop(ATTEMPT)
        if step and its_attempt != attempt:
            attempt = its_attempt
            # Other numbers at the very same step are no repeat of it, but such as an evaluation of its checkpoint.
            while kept and (kept[-1].step > step or (kept[-1].step == step and numbers.keys() & kept[-1].numbers)):
                kept.pop()
        steps = kept if step else at_start
        if steps and steps[-1].step == step:
            numbers = steps.pop().numbers | numbers
        steps.append(ReportedStep(step, time, numbers))
    return at_start + kept


def read_reported(paths: RunPaths) -> list[ReportedStep]:
    return steps_that_hold(read_lines(paths.metrics, formats.METRICS))


def latest_numbers(paths: RunPaths, earlier: Iterable[ReportedStep] = ()) -> dict[str, float | None]:
    """The last of each name; None for one that is not finite. Only the file's end is read, so give the `earlier`."""
    latest: dict[str, float] = {}
    for one in (*earlier, *steps_that_hold(read_lines(paths.metrics, formats.METRICS, LATEST_BYTES))):
        latest |= one.numbers
    # The heartbeat is more recent, and has even a number that was reported only once, long ago.
    if beat := Heartbeat.read(paths.progress):
        figures = {**(beat.model_extra or {}), "loss": beat.loss if "loss" in latest else None}
        latest |= {name: value for name, value in figures.items() if isinstance(value, int | float)}
    return {name: value if math.isfinite(value) else None for name, value in latest.items()}
