"""Starting a job's nodes over SSH, and holding on to them: a node that loses its session ends its workers."""

import logging
import os
import time

from launcher import console, retry
from launcher.errors import EXIT_STOPPED, FailureKind, LaunchError
from launcher.launch.capabilities import Capabilities
from launcher.launch.frozen_job import FrozenJob
from launcher.launch.hostlist import read_hosts
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import Diagnosis, Ended, NextAction, RunState, exit_status, read_events
from launcher.runs.lease import Fence, LeaseLostError, already_running, head_lease
from launcher.runs.notify import notify
from launcher.runs.record import make_folders
from launcher.runs.stop import StopMonitor
from launcher.schedulers.direct import DirectScheduler, new_job_name
from launcher.schedulers.rendering import NODE_TEMPLATE, render, template_variables
from launcher.schedulers.ssh_hosts import healthy_hosts
from launcher.schedulers.ssh_session import RemoteFmlaunch, SshSession, ssh_command
from launcher.schedulers.variables import with_trackers
from launcher.storage import read_range
from launcher.supervisor.bad_hosts import taken_out

logger = logging.getLogger(__name__)

HOST_RETURN_S = 120
# How long the other nodes get once one has ended: if that one was lost, and otherwise.
AFTER_LOSS_S = 0.5
AFTER_END_S = 60


class Ssh(DirectScheduler):
    capabilities = Capabilities(
        settings=frozenset({"hosts", "ssh_config", "forward_env", "setup", "template", "container"}), queues=False
    )

    def script(self, plan: LaunchPlan) -> str:
        """It starts the same nodes as `run`, but checks no host and watches no session."""
        variables = {
            **template_variables(plan),
            "node_script": _node_script(plan),
            "hosts": list(plan.topology.nodes.hosts)[: plan.topology.nnodes],
            "ssh": ssh_command(plan.scheduler),
        }
        return render("ssh.sh.j2", variables)

    def replace_hosts(self, plan: LaunchPlan, job_id: str, hosts: list[str]) -> NextAction | None:
        """The head reads in the run's events which hosts are out, and starts the nodes again."""
        listed, _ = read_hosts(plan.scheduler.hosts)
        return NextAction.RESTART if len(set(listed) - set(hosts)) >= plan.topology.nnodes else None

    def run(self, plan: LaunchPlan) -> int:
        paths, script, name = plan.paths, self.script(plan), new_job_name()
        make_folders(paths)
        lease = head_lease(paths.control)
        if not lease.acquire(name):
            raise already_running(plan.run_id, lease.holder())
        try:
            job = FrozenJob.of(plan)
            job.save()
            plan.record(script)
            paths.stop_request.unlink(missing_ok=True)
            stop = StopMonitor(paths)
            with stop.catching_signals(), retry.patiently(), console.never_waiting(lambda: stop.poll() is not None):
                return _Head(plan, job, name, stop, lease.fence).run()
        finally:
            lease.release()


def _node_script(plan: LaunchPlan) -> str:
    return render(NODE_TEMPLATE, template_variables(plan), plan.scheduler.template)


class _Head:
    """Does for nodes over SSH what the job's script does under a queue."""

    def __init__(self, plan: LaunchPlan, job: FrozenJob, name: str, stop: StopMonitor, fence: Fence) -> None:
        self.plan = plan
        self.job = job
        self.name = name
        self.stop = stop
        self.fence = fence
        self.remote = RemoteFmlaunch(with_trackers(plan.settings), _node_script(plan))

    def run(self) -> int:
        try:
            status = self._run_until_over()
        except LeaseLostError:
            raise
        except LaunchError as error:
            diagnosis = Diagnosis(FailureKind.NODE, error.message, error.hint, retry=False)
            logger.info(diagnosis.describe())
            return self._record_end(Ended(outcome=RunState.FAILED, diagnosis=diagnosis, job=self.name))
        if status is None:
            return self._record_end(Ended(outcome=RunState.STOPPED, job=self.name))
        return status

    def _run_until_over(self) -> int | None:
        """The exit status that node 0 has recorded. None if the run was stopped while no node could record that."""
        hosts = healthy_hosts(self.remote, self.job, self.plan.topology, use_spares=False, bad=[])
        first_to_end = ""
        while not self.stop.poll():
            self.plan.paths.outcome.unlink(missing_ok=True)
            self.job.save()  # It may have been damaged since the nodes last read it.
            first_to_end = self._run_nodes(hosts, lost_host=first_to_end)
            outcome = self._read_outcome()
            if outcome.isdigit():
                return int(outcome)
            self.fence.check(now=True)
            if self.stop.poll(now=True):
                break
            if not outcome or not self.plan.recovery.max_restarts:
                message = f"{first_to_end} was lost, or its fmlaunch ended without a word."
                raise LaunchError(message, "See the lines above.")
            bad = taken_out(read_events(self.plan.paths), self.name)
            if not set(bad) & set(hosts):
                logger.info(f"{first_to_end} was lost; checking the hosts.")
            hosts = self._await_hosts(bad) or hosts
        return None

    def _record_end(self, ended: Ended) -> int:
        self.fence.check(now=True)
        ended.append_to(self.plan.paths.events)
        notify(self.plan.recovery.on_event, self.plan.paths, ended)
        return exit_status(ended.outcome)

    def _await_hosts(self, bad: list[str]) -> dict[str, str] | None:
        """Until the lost host is back, or a spare can take its place. None if the run is stopped meanwhile."""
        deadline = time.monotonic() + min(HOST_RETURN_S, self.plan.recovery.start_timeout)
        while not self.stop.poll():
            try:
                return healthy_hosts(self.remote, self.job, self.plan.topology, use_spares=True, bad=bad)
            except LaunchError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(2)
        return None

    def _run_nodes(self, addresses: dict[str, str], lost_host: str) -> str:
        """Until all nodes have ended, or one has without the job's being over. Returns the first host to end."""
        sessions = self._open_sessions(addresses, lost_host)
        statuses: dict[str, int] = {}
        first_end = None
        try:
            while len(statuses) < len(sessions):
                self.stop.poll()  # Passes signals on to the nodes.
                for host, session in sessions.items():
                    status = session.poll()
                    if status is not None:
                        statuses[host] = status
                if statuses:
                    first_end = first_end or time.monotonic()
                    if time.monotonic() - first_end > self._patience(list(statuses.values())):
                        break
                time.sleep(0.1)
        finally:
            for session in sessions.values():
                session.hang_up()
            for session in sessions.values():
                session.wait()
        return next(iter(statuses))

    def _open_sessions(self, addresses: dict[str, str], lost_host: str) -> dict[str, SshSession]:
        shared = ["node", str(self.job.file), "--job", self.name, "--start", os.urandom(4).hex(), "--on_line"]
        shared += ["--master_addr", next(iter(addresses.values()))]
        sessions = {}
        for node_rank, host in enumerate(addresses):
            args = [*shared, "--node_rank", str(node_rank)]
            if node_rank == 0:
                args += ["--hosts", ",".join(addresses), *([f"--lost_host={lost_host}"] if lost_host else [])]
            sessions[host] = SshSession(self.remote, host, args)
        return sessions

    def _patience(self, statuses: list[int]) -> float:
        """Nodes without a leader, or with nothing left to do, end by themselves; a lost one ends the rest."""
        one_broke = any(status not in (0, EXIT_STOPPED) for status in statuses)
        return AFTER_LOSS_S if one_broke and not self._read_outcome().isdigit() else AFTER_END_S

    def _read_outcome(self) -> str:
        return read_range(self.plan.paths.outcome, 0, 100).decode(errors="replace").strip()
