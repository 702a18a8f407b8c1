"""A time limit that node 0 keeps itself, since a Kubernetes Job's own also counts the time that it waited."""

import itertools
import threading

from launcher.launch.plan import LaunchPlan
from launcher.runs.events import Started, read_events
from launcher.runs.goodput import seconds_between
from launcher.runs.stop import StopMonitor, StopReason


def keep_time_limit(plan: LaunchPlan, job: str, stop: StopMonitor) -> None:
    """Asks for a stop in time. The job's earlier attempts count."""
    if not plan.time_limit_s:
        return
    spans = itertools.pairwise(read_events(plan.paths))
    used = sum(seconds_between(event, end) for event, end in spans if isinstance(event, Started) and event.job == job)
    timer = threading.Timer(max(0, plan.time_limit_s - plan.grace_s - used), stop.request, [StopReason.USR1])
    timer.daemon = True
    timer.start()
