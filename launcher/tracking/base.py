"""What a tracker's client has to do. Any of these may raise anything; the sender then connects anew."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from launcher.config.fields import SettingValue
from launcher.runs.events import RunState
from launcher.runs.paths import RunPaths
from launcher.runs.points import Point

DEFAULT_PROJECT = "fmlaunch"


@dataclass(frozen=True)
class TrackedRun:
    paths: RunPaths
    identity: str
    """The same through all of a run's launches, and another for a run of the same ID in another work folder."""
    group: str


class Connection(Protocol):
    """To the one run there that stands for a run here. Making it finds that run, or creates it."""

    remote_id: str
    place: str
    offset: int
    """Where in metrics.jsonl it needs the lines from."""
    can_forget: bool
    """Whether a new connection starts an empty history, which takes the place of the old."""

    def send_settings(self, settings: dict[str, SettingValue]) -> None: ...

    def send(self, points: Sequence[Point]) -> None: ...

    def close(self, state: RunState) -> None:
        """Returns once all has arrived."""
