"""Bringing one tracker up to date with a run's folder: once, or again and again while the run goes on."""

import contextlib
import itertools
import logging
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator

from launcher.config.fields import SettingValue
from launcher.config.secrets import HIDDEN, SECRET_NAME, without_logins
from launcher.errors import InputError, LaunchError, first_line
from launcher.runs.events import Ended, RunState, read_events
from launcher.runs.lease import Lease
from launcher.runs.paths import RunPaths
from launcher.runs.points import Point, points_that_hold
from launcher.runs.record import read_record
from launcher.storage import digest
from launcher.tracking.base import Connection, TrackedRun
from launcher.tracking.mlflow import MlflowConnection
from launcher.tracking.state import TrackerState, TrackerStatus, read_state
from launcher.tracking.wandb import WandbConnection

logger = logging.getLogger(__name__)

CONNECTIONS: dict[str, Callable[[TrackedRun, TrackerState], Connection]] = {
    "wandb": WandbConnection,
    "mlflow": MlflowConnection,
}
DESTINATIONS = {
    "wandb": ("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT"),
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"),
}
EVERY_S, LONGEST_PAUSE_S = 5, 120
POINTS_PER_BATCH = 500
TIMINGS = ("tokens_per_s", "seconds", "mfu", "memory_gib")
LONGEST_ERROR, SHORTEST_KEY = 300, 6
STDIN = 0


class Sender:
    def __init__(self, paths: RunPaths, tracker: str) -> None:
        self.paths = paths
        self.tracker = tracker
        self.state = read_state(paths, tracker)
        self.lease = Lease(paths.control / "locks" / tracker)
        self._connection: Connection | None = None
        self._settings: dict[str, SettingValue] = {}
        self._sent_before: set[str] = set()

    def catch_up(self, closes: bool) -> bool:
        """Returns whether it worked. If not, the state says why."""
        try:
            self._catch_up()
            if closes:
                self._close()
        except Exception as error:  # The clients have no common base for their errors.
            self._connection = None
            self._note(error=_without_keys(_cause_of(error))[:LONGEST_ERROR])
        else:
            self._note(error="")
        return not self.state.error

    def _catch_up(self) -> None:
        connection = self._connection or self._connect()
        settings = read_record(self.paths).shareable_settings
        if settings != self._settings:
            connection.send_settings(settings)
            self._settings = settings
        points = points_that_hold(self.paths.metrics, self.state.offset)
        batch = list(itertools.islice(points, POINTS_PER_BATCH))
        # Within these lines, what was undone is left out already. Only their start can undo what has been sent.
        first = next((point for point in batch if point.step), None)
        if first and self.state.offset and _goes_back(first, self.state.step):
            if connection.can_forget:
                self._close()
                self._catch_up()
                return
            earlier = points_that_hold(self.paths.metrics, end=self.state.offset)
            self._sent_before |= {_content(point) for point in earlier if point.step >= first.step}
        while batch:
            connection.send(list(self._unsent(batch)))
            self._note(offset=batch[-1].end, step=batch[-1].step or self.state.step)
            batch = list(itertools.islice(points, POINTS_PER_BATCH))

    def _unsent(self, points: list[Point]) -> Iterator[Point]:
        """A restart makes some steps again, often to the same bits. The tracker has those already."""
        for point in points:
            if self._sent_before and _content(point) in self._sent_before:
                continue
            self._sent_before = set()  # The run has taken another course.
            yield point

    def _connect(self) -> Connection:
        record, events = read_record(self.paths), read_events(self.paths)
        if not events:
            raise LaunchError("The run has not begun.")
        self._note(variables=_destination(self.tracker))
        identity = digest([self.paths.run_id, events[0].time], 16)
        run = TrackedRun(self.paths, identity, group=record.requested.names.exp_group.strip("/"))
        self._connection = connection = CONNECTIONS[self.tracker](run, self.state)
        self._settings, self._sent_before = {}, set()
        step = self.state.step if connection.offset else 0
        self._note(remote_id=connection.remote_id, place=connection.place, offset=connection.offset, step=step)
        return connection

    def _close(self) -> None:
        assert self._connection
        last = read_events(self.paths)[-1]
        self._connection.close(last.outcome if isinstance(last, Ended) and not last.next else RunState.RUNNING)
        self._connection = None

    def _note(self, **changes: object) -> None:
        state = self.state.model_copy(update=changes)
        if state != self.state:
            self.state = state
            state.post(self.paths.tracker_state(self.tracker))


def _destination(tracker: str) -> dict[str, str]:
    return {name: without_logins(os.environ[name]) for name in DESTINATIONS[tracker] if name in os.environ}


def _goes_back(point: Point, last_step: int) -> bool:
    is_step_again = point.step == last_step and "loss" in point.fields and not point.is_reported
    return point.step < last_step or is_step_again


def _content(point: Point) -> str:
    return digest([point.step, {name: value for name, value in point.numbers.items() if name not in TIMINGS}])


def _cause_of(error: BaseException) -> str:
    """An HTTP client wraps `Connection refused` in several errors, each of which repeats the address."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return first_line(error)


def _without_keys(text: str) -> str:
    """A client's error may quote what it was given."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST_KEY:
            text = text.replace(value, HIDDEN)
    return without_logins(text)


def sync(paths: RunPaths, tracker: str) -> TrackerStatus:
    """Sends what the tracker lacks, in this process. It goes where the run's did, unless a variable is set."""
    sender = Sender(paths, tracker)
    for name, value in sender.state.variables.items():
        os.environ.setdefault(name, value)
    if sender.state.place and _destination(tracker) != sender.state.variables:
        logger.warning(f"the variables name another place than {sender.state.place}, which had the run so far.")
    if not sender.lease.acquire():
        raise InputError(f"Run {paths.run_id} is sending to {tracker} itself.", "Try again once it has ended.")
    try:
        sender.catch_up(closes=True)
    finally:
        sender.lease.release()
    return sender.state.status


def follow(paths: RunPaths, tracker: str) -> bool:
    """Until stdin ends, and then once more. Returns whether the tracker has all."""

    def has_ended_within(seconds: float) -> bool:
        return bool(select.select([STDIN], [], [], seconds)[0])

    sender = Sender(paths, tracker)
    while not sender.lease.acquire():  # The last launch's sender may still be finishing.
        if has_ended_within(EVERY_S):
            return False
    sender.state = read_state(paths, tracker)
    try:
        pause: float = 1
        while not has_ended_within(pause):
            pause = EVERY_S if sender.catch_up(closes=False) else min(2 * pause, LONGEST_PAUSE_S)
        return sender.catch_up(closes=True)
    finally:
        sender.lease.release()


def main() -> None:
    """A scheduler may signal every process of a job. This one ends when its supervisor says so."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        os.nice(10)
    work_dir, run_id, tracker = sys.argv[1:]
    sys.exit(0 if follow(RunPaths(work_dir, run_id), tracker) else 1)
