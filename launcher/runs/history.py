"""A run's steps in outline, read in a time and a memory that do not grow with the run."""

import statistics
from dataclasses import dataclass

from launcher import formats
from launcher.runs.metrics import (
    RolledBack,
    StepMetrics,
    TrainerEvent,
    TrainingStarted,
    as_metrics,
    lines_that_hold,
    read_metrics,
)
from launcher.runs.paths import RunPaths
from launcher.storage import parse_lines, read_range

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


def read_history(paths: RunPaths, trainer_events: list[TrainerEvent]) -> StepHistory:
    try:
        size = paths.metrics.stat().st_size
    except OSError:
        size = 0
    if size <= READ_WHOLE_UP_TO_BYTES:
        lines = read_metrics(paths)
        steps = [line for line in lines_that_hold(lines) if isinstance(line, StepMetrics)]
        useful = sum(step.seconds for step in steps)
        return StepHistory(steps, useful, sum(line.seconds for line in lines if isinstance(line, StepMetrics)) - useful)

    offsets = (number * (size - SAMPLE_BYTES) // (SAMPLES - 1) for number in range(SAMPLES))
    texts = (read_range(paths.metrics, offset, SAMPLE_BYTES) for offset in offsets)
    sample = as_metrics(line for text in texts for line in parse_lines(text, formats.METRICS, paths.metrics))
    steps = [line for line in lines_that_hold(sample) if isinstance(line, StepMetrics)]
    if not steps:
        return StepHistory([], 0, 0)
    # The first steps of an attempt are slow, and the file's start is always in the sample.
    usual_s = statistics.fmean(step.seconds for step in steps[1:] or steps)
    undone = sum(event.undone for event in trainer_events if isinstance(event, TrainingStarted | RolledBack))
    return StepHistory(steps, usual_s * (steps[-1].step - steps[0].step + 1), usual_s * undone)
