"""Where a run's time went."""

import itertools
import time

from launcher.runs.events import Ended, NextAction, RunEvent, RunState, Started, Submitted
from launcher.runs.metrics import EvalMetrics, Evaluated, Saved, StepMetrics, TrainerEvent, lines_that_hold
from launcher.storage import Record


class TimeAccount(Record):
    """In seconds."""

    useful: float
    """Steps that still count."""
    repeated: float
    """Steps that a restart or a rollback undid."""
    saving: float
    evaluating: float
    starting: float
    """All the running time that nothing else explains: start-up, and waiting out hangs."""
    queued: float

    @property
    def goodput(self) -> float | None:
        """The useful share of the running time. None before the first step."""
        running = self.useful + self.repeated + self.saving + self.evaluating + self.starting
        return self.useful / running if self.useful else None


def account_for_time(
    events: list[RunEvent],
    metrics: list[StepMetrics | EvalMetrics],
    trainer_events: list[TrainerEvent],
    state: RunState,
) -> TimeAccount:
    steps = [line for line in metrics if isinstance(line, StepMetrics)]
    in_steps = sum(step.seconds for step in steps)
    useful = sum(line.seconds for line in lines_that_hold(metrics) if isinstance(line, StepMetrics))
    saving = sum(event.seconds for event in trainer_events if isinstance(event, Saved))
    evaluating = sum(event.seconds for event in trainer_events if isinstance(event, Evaluated))

    # Each event begins a span that lasts until the next. The last lasts until now, or until the last sign of life.
    spans = [(event, following.time) for event, following in itertools.pairwise(events)]
    if events:
        last = events[-1]
        if state is (RunState.RUNNING if isinstance(last, Started) else RunState.QUEUED):
            spans.append((last, time.time()))
        elif isinstance(last, Started) and steps:
            spans.append((last, max(last.time, steps[-1].time)))
    running = sum(until - event.time for event, until in spans if isinstance(event, Started))
    queued = sum(until - event.time for event, until in spans if begins_wait_in_queue(event))
    return TimeAccount(
        useful=useful,
        repeated=in_steps - useful,
        saving=saving,
        evaluating=evaluating,
        starting=max(0.0, running - in_steps - saving - evaluating),
        queued=queued,
    )


def begins_wait_in_queue(event: RunEvent) -> bool:
    return isinstance(event, Submitted) or (isinstance(event, Ended) and event.next is NextAction.REQUEUE)
