"""A run's steps in outline, read in a time and a memory that do not grow with the run."""

import statistics
from dataclasses import dataclass, field

from launcher import formats
from launcher.runs.metrics import (
    RolledBack,
    StepMetrics,
    TrainerEvent,
    TrainingStarted,
    as_metrics,
    lines_that_hold,
)
from launcher.runs.paths import RunPaths
from launcher.runs.reported import ReportedStep, steps_that_hold
from launcher.storage import parse_lines, read_lines, read_range

READ_WHOLE_UP_TO_BYTES = 2**22
SAMPLES, SAMPLE_BYTES = 500, 2**13


@dataclass(frozen=True)
class StepHistory:
    steps: list[StepMetrics]
    """Those that hold, in order: all of them, or of a long run an even sample with the first and the last."""
    useful_s: float
    """In the steps that hold."""
    repeated_s: float
    """In those that a restart or a rollback undid."""
    reported: list[ReportedStep] = field(default_factory=list)
    """The same as `steps`, for a script of the user's own."""


def read_history(paths: RunPaths, trainer_events: list[TrainerEvent]) -> StepHistory:
    try:
        size = paths.metrics.stat().st_size
    except OSError:
        size = 0
    if size <= READ_WHOLE_UP_TO_BYTES:
        stored = list(read_lines(paths.metrics, formats.METRICS))
        lines = as_metrics(stored)
        steps = [line for line in lines_that_hold(lines) if isinstance(line, StepMetrics)]
        useful = sum(step.seconds for step in steps)
        repeated = sum(line.seconds for line in lines if isinstance(line, StepMetrics)) - useful
        return StepHistory(steps, useful, repeated, steps_that_hold(stored))

    offsets = (number * (size - SAMPLE_BYTES) // (SAMPLES - 1) for number in range(SAMPLES))
    texts = (read_range(paths.metrics, offset, SAMPLE_BYTES) for offset in offsets)
    sample = [line for text in texts for line in parse_lines(text, formats.METRICS, paths.metrics)]
    steps = [line for line in lines_that_hold(as_metrics(sample)) if isinstance(line, StepMetrics)]
    if not steps:
        return StepHistory([], 0, 0, steps_that_hold(sample))
    # The first steps of an attempt are slow, and the file's start is always in the sample.
    usual_s = statistics.fmean(step.seconds for step in steps[1:] or steps)
    undone = sum(event.undone for event in trainer_events if isinstance(event, TrainingStarted | RolledBack))
    return StepHistory(steps, usual_s * (steps[-1].step - steps[0].step + 1), usual_s * undone)
