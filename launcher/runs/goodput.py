"""Where a run's time went."""

import itertools

from launcher.runs.events import Ended, NextAction, RunEvent, RunState, Started, Submitted
from launcher.runs.history import StepHistory
from launcher.runs.metrics import Evaluated, Saved, TrainerEvent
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
    history: StepHistory,
    trainer_events: list[TrainerEvent],
    state: RunState,
    idle_s: float,
    alive_at: float,
) -> TimeAccount:
    """`idle_s` is the age of the last event, and `alive_at` the file system's time of the last sign of life."""
    in_steps = history.useful_s + history.repeated_s
    saving = sum(event.seconds for event in trainer_events if isinstance(event, Saved))
    evaluating = sum(event.seconds for event in trainer_events if isinstance(event, Evaluated))

    events = in_order(events)
    # Each event begins a span that lasts until the next. The last lasts until now, or until the last sign of life.
    spans = [(event, seconds_between(event, following)) for event, following in itertools.pairwise(events)]
    if events:
        last = events[-1]
        if state is (RunState.RUNNING if isinstance(last, Started) else RunState.QUEUED):
            spans.append((last, idle_s))
        elif isinstance(last, Started) and last.fs_time is not None:
            # Not by the last step's own time: it may be of an earlier attempt, on another host.
            spans.append((last, max(0.0, alive_at - last.fs_time)))
        elif isinstance(last, Started) and history.steps:
            spans.append((last, max(0.0, history.steps[-1].time - last.time)))
    running = sum(seconds for event, seconds in spans if isinstance(event, Started))
    queued = sum(seconds for event, seconds in spans if begins_wait_in_queue(event))
    return TimeAccount(
        useful=history.useful_s,
        repeated=history.repeated_s,
        saving=saving,
        evaluating=evaluating,
        starting=max(0.0, running - in_steps - saving - evaluating),
        queued=queued,
    )


def in_order(events: list[RunEvent]) -> list[RunEvent]:
    """As they happened. The end of a lost attempt is recorded by the next, and so after that one's submission."""
    ordered: list[RunEvent] = []
    open_attempt: tuple[int, str] | None = None
    for event in events:
        if open_attempt and isinstance(event, Ended) and event.job == open_attempt[1]:
            ordered.insert(open_attempt[0] + 1, event)
            open_attempt = None
            continue
        if isinstance(event, Started):
            open_attempt = len(ordered), event.job
        ordered.append(event)
    return ordered


def seconds_between(event: RunEvent, following: RunEvent) -> float:
    """An attempt is timed by its supervisor, and any other span by the file system, since two hosts mark its ends."""
    if isinstance(event, Started) and isinstance(following, Ended) and following.seconds is not None:
        return following.seconds
    if event.fs_time is not None and following.fs_time is not None:
        return max(0.0, following.fs_time - event.fs_time)
    return max(0.0, following.time - event.time)


def begins_wait_in_queue(event: RunEvent) -> bool:
    return isinstance(event, Submitted) or (isinstance(event, Ended) and event.next is NextAction.REQUEUE)
