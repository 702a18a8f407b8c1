"""Freezing the user's code, as the last thing before a launch is carried out."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from launcher.launch.plan import LaunchPlan
from launcher.runs.events import Started, read_events
from launcher.runs.record import Code, RunRecord
from launcher.snapshots.sources import TooLarge, find_sources
from launcher.snapshots.store import store_code

logger = logging.getLogger(__name__)


def with_snapshot(plan: LaunchPlan) -> LaunchPlan:
    return with_snapshots([plan])[0]


def with_snapshots(plans: Sequence[LaunchPlan]) -> list[LaunchPlan]:
    """The runs of a sweep that have one entry point get one snapshot."""
    taken: dict[str, Code | None] = {}
    frozen = []
    for plan in plans:
        script = plan.entry_point.script
        if plan.requested.entry.snapshot and not plan.entry_point.is_bundled:
            if script not in taken:
                taken[script] = _code_before_requeue(plan) or _take(plan)
            plan = replace(plan, code=taken[script])
        frozen.append(plan)
    return frozen


def _take(plan: LaunchPlan) -> Code | None:
    try:
        return store_code(find_sources(plan), plan.paths.snapshots, freezes=True)
    except TooLarge as reason:
        logger.warning(
            f"There is no snapshot, since {reason}. The job runs the code as it is whenever it starts or restarts. "
            "To have one, keep the code in a git repository that ignores the data."
        )
        return None


def _code_before_requeue(plan: LaunchPlan) -> Code | None:
    """A batch script of the user's own runs the whole command again, though it is still the same launch."""
    allocation = plan.topology.nodes.allocation
    if not (allocation and allocation.is_requeued):
        return None
    is_same_job = any(
        isinstance(event, Started) and event.job == allocation.job_id for event in read_events(plan.paths)
    )
    record = RunRecord.read(plan.paths.record) if is_same_job else None
    return record.code if record else None
