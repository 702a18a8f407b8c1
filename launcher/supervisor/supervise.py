"""The supervisor of one node: takes the lock, and runs attempts until the job's leader says it is over."""

import contextlib
from collections.abc import Callable

from launcher import console, retry
from launcher.errors import LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.runs.job_files import read_frozen_configs
from launcher.runs.lease import already_running, node_lease
from launcher.runs.record import make_folders
from launcher.runs.stop import REASONS_WITH_NOTICE, SIGNAL_REASONS, StopMonitor
from launcher.runs.weather import Weather
from launcher.supervisor.addresses import NoLeader, settle_addresses
from launcher.supervisor.following_node import FollowingNode
from launcher.supervisor.frozen_code import with_checked_snapshot
from launcher.supervisor.hooks import JobContext
from launcher.supervisor.leading_node import LeadingNode
from launcher.supervisor.time_limit import keep_time_limit
from launcher.supervisor.trackers import reporting


def supervise(plan: LaunchPlan, context: JobContext, check: Callable[[], None] = lambda: None) -> int:
    """Runs this node's part of the job, and returns the exit status. It catches signals, so it needs the main thread.

    `check` raises if this node is unfit, which then fails the whole job.
    """
    make_folders(plan.paths)
    lease = node_lease(plan.paths.control, plan.topology.node_rank)
    stop = StopMonitor(plan.paths, file_is_fresh=context.scripted)
    with retry.patiently(), contextlib.ExitStack() as outlasting_lease:
        if not lease.acquire(context.job, context.start):
            raise already_running(plan.run_id, lease.holder())
        reasons = REASONS_WITH_NOTICE if context.scripted and plan.capabilities.gives_notice else SIGNAL_REASONS
        with stop.catching_signals(reasons), console.never_waiting(gives_up=lambda: stop.poll() is not None):
            try:
                if plan.capabilities.restarts_nodes and plan.topology.node_rank == 0:
                    keep_time_limit(plan, context.job, stop)
                unfit, configs = None, {}
                try:
                    configs = read_frozen_configs(
                        plan.paths, [plan.job.model.config_path, plan.job.data.dataset_config]
                    )
                    check()
                    plan = with_checked_snapshot(plan)
                    plan = settle_addresses(plan, stop)
                    if plan.recovery.allow_faults:
                        Weather(plan.paths.absolute().dealt_fault, plan.paths.work_dir, is_rank=False).begin()
                except NoLeader:
                    raise
                except LaunchError as problem:
                    unfit = problem
                outlasting_lease.enter_context(reporting(plan))
                role = LeadingNode if plan.topology.node_rank == 0 else FollowingNode
                return role(plan, context, stop, lease.fence, unfit, configs).run()
            finally:
                lease.release()
