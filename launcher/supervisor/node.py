"""What every node does, whether it leads or follows: one attempt, and its report."""

import socket
from collections.abc import Callable
from pathlib import Path

from launcher.errors import FailureKind, InputError, LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.retry import StorageError
from launcher.runs.events import (
    Diagnosis,
    read_events,
)
from launcher.runs.job_files import write_if_different
from launcher.runs.lease import Fence
from launcher.runs.stop import StopMonitor
from launcher.supervisor.attempt import run_attempt
from launcher.supervisor.bad_hosts import HARDWARE_FAULTS
from launcher.supervisor.coordinator import AbortReason, NodeReport
from launcher.supervisor.health import check_health
from launcher.supervisor.hooks import JobContext
from launcher.supervisor.presence import Roll
from launcher.supervisor.restart import RestartPolicy, has_made_progress


class Node:
    def __init__(
        self,
        plan: LaunchPlan,
        context: JobContext,
        stop: StopMonitor,
        fence: Fence,
        unfit: LaunchError | None,
        frozen_configs: dict[Path, str],
    ) -> None:
        assert stop.listing
        self.listing = stop.listing
        self.fence = fence
        self.plan = plan
        self.paths = plan.paths
        self.context = context
        self.stop = stop
        self.unfit = unfit
        self.frozen_configs = frozen_configs
        self.roll = Roll(plan.paths, stop.listing, context.roll)
        self.policy = RestartPolicy(
            node_names=plan.topology.node_names,
            max_restarts=plan.recovery.max_restarts,
            always_resumes=plan.entry_point.is_bundled,
            can_requeue=context.can_requeue,
            port_is_given=plan.topology.rendezvous.port_is_given,
        )

    def attempt(
        self, abort_reason: Callable[[], AbortReason | None], on_ranks_started: Callable[[], None] = lambda: None
    ) -> NodeReport:
        unfit = self.unfit
        try:
            if not unfit:
                check_health(self.plan)
                for path, text in self.frozen_configs.items():  # The ranks of every attempt read them again.
                    write_if_different(path, text)
        except LaunchError as problem:
            unfit = problem
        if unfit:
            return self._unfit_report(unfit)
        plan = self.plan
        restarts_data = plan.entry_point.is_bundled and plan.job.checkpoint.restart_data
        if restarts_data and has_made_progress(read_events(self.paths)):
            plan = plan.without_restart_data()
        report = run_attempt(plan, self.stop, self.fence, abort_reason, on_ranks_started)
        self.fence.check(now=True)
        return report

    def _scheduler_name(self, node: int) -> str:
        """Empty if the scheduler has not named the nodes."""
        allocation = self.plan.topology.nodes.allocation
        return allocation.hosts[node] if allocation and node < len(allocation.hosts) else ""

    def _unfit_report(self, unfit: LaunchError) -> NodeReport:
        host = socket.gethostname()
        if unfit.kind in HARDWARE_FAULTS or unfit.kind is FailureKind.DAMAGE or isinstance(unfit, StorageError):
            kind = unfit.kind
        else:
            kind = FailureKind.INPUT if isinstance(unfit, InputError) else FailureKind.CHECK
        failure = Diagnosis(kind, unfit.message, unfit.hint, host=host, retry=False)
        return NodeReport(node=self.plan.topology.node_rank, host=host, failures=[failure])
