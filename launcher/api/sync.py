"""Sending a run's trackers what they have missed."""

from collections.abc import Sequence

from launcher.errors import InputError
from launcher.launch.trackers import missing_client
from launcher.runs.paths import RunPaths
from launcher.runs.record import read_record
from launcher.tracking.sender import sync
from launcher.tracking.state import TrackerStatus, tracker_statuses


def sync_run(paths: RunPaths, trackers: Sequence[str]) -> list[TrackerStatus]:
    """With no `trackers`, those that the run has had."""
    had = [*read_record(paths).requested.tracking.trackers, *(one.tracker for one in tracker_statuses(paths))]
    chosen = list(dict.fromkeys(trackers or had))
    if not chosen:
        raise InputError(f"Run {paths.run_id} has no tracker.", "Name one with --report_to wandb or mlflow.")
    for error in filter(None, map(missing_client, chosen)):
        raise error
    return [sync(paths, tracker) for tracker in chosen]
