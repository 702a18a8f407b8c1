"""TRACKER.json: how much of a run a tracker has."""

from pydantic import Field

from launcher import formats
from launcher.config.launching import TRACKERS
from launcher.runs.paths import RunPaths
from launcher.storage import Record, RecordFile


class TrackerStatus(Record):
    """The fields of each tracker in `fmlaunch status ID --json` and `fmlaunch sync --json`."""

    tracker: str
    place: str = ""
    """The run's URL there, or the folder of an offline one."""
    step: int = 0
    """The last that was sent."""
    error: str = ""
    """Why the last try failed."""

    def describe(self) -> str:
        sent = f"has the run up to step {self.step}" if self.step else "has no step of the run yet"
        return f"{self.tracker} {sent}: {self.error or self.place}".removesuffix(": ")


class TrackerState(TrackerStatus, RecordFile):
    FORMAT = formats.TRACKER

    variables: dict[str, str] = Field(default_factory=dict)
    """Those that said where to send it, without any login."""
    remote_id: str = ""
    offset: int = 0
    """In metrics.jsonl: the run of that id has all that stands before it."""

    @property
    def status(self) -> TrackerStatus:
        return TrackerStatus.model_validate(self.to_json())


def read_state(paths: RunPaths, tracker: str) -> TrackerState:
    return TrackerState.peek(paths.tracker_state(tracker)) or TrackerState(tracker=tracker)


def tracker_statuses(paths: RunPaths) -> list[TrackerStatus]:
    return [read_state(paths, name).status for name in TRACKERS if paths.tracker_state(name).exists()]
