"""Schedulers with a queue: they take a rendered script, and answer with a job's id."""

import contextlib
import os
import time
from abc import abstractmethod
from collections.abc import Sequence

from launcher.errors import FailureKind, InputError, LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.runs.chains import add_successor, note_hold
from launcher.runs.events import Diagnosis, Ended, RunState, Submitted
from launcher.runs.job_files import store_script
from launcher.runs.record import Submission, make_folders
from launcher.schedulers.base import JobStatus, Scheduler
from launcher.schedulers.rendering import NODE_TEMPLATE, Variables, render, template_variables

# Keys of SchedulerSettings: those that every queue acts on, and those of every script with directives.
REQUEST_SETTINGS = frozenset(
    {"partition", "time", "cpus_per_task", "mem", "setup", "template", "container", "forward_env"}
)
SCRIPT_SETTINGS = REQUEST_SETTINGS | {"account", "dependency", "directives"}


class BatchScheduler(Scheduler):
    """A new one needs `capabilities`, and what is abstract here."""

    @property
    @abstractmethod
    def template(self) -> str:
        """A file of templates/."""

    releaser: tuple[str, ...] = ()
    """The command that ends the hold on a job, whose id follows it."""

    @abstractmethod
    def submit(self, plan: LaunchPlan, script: str) -> str:
        """On hold, if the plan has a predecessor. Returns the job's id. Raises LaunchError if the job is refused."""

    @abstractmethod
    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]: ...

    @abstractmethod
    def cancel(self, job_id: str) -> None: ...

    def own_variables(self, plan: LaunchPlan, shared: Variables) -> Variables:
        """What its template needs besides the shared variables."""
        return {}

    def check(self, plan: LaunchPlan, script: str) -> None:
        """Raises LaunchError if the scheduler could never run this."""

    def release_command(self, job_id: str) -> list[str]:
        return [*self.releaser, job_id]

    def script(self, plan: LaunchPlan) -> str:
        shared = template_variables(plan) | {"release": list(self.releaser)}
        variables = {**shared, **self.own_variables(plan, shared), "node_script": render(NODE_TEMPLATE, shared)}
        return render(self.template, variables, plan.scheduler.template)

    def check_all(self, plans: Sequence[LaunchPlan]) -> None:
        """Of the plans that make the same request, the first stands for all."""
        requests = {(plan.scheduler, plan.topology.nnodes, plan.topology.devices): plan for plan in reversed(plans)}
        for plan in requests.values():
            if not plan.skips_checks:
                self.check(plan, self.script(plan))

    def start(self, plan: LaunchPlan) -> str:
        return self._record_and_submit(plan, self.script(plan))

    def start_all(self, plans: Sequence[LaunchPlan], parallel: int | None) -> list[str]:
        if parallel:
            raise InputError(f"--parallel does not work for a sweep on {plans[0].scheduler.name}.", "Leave it out.")
        scripts = [self.script(plan) for plan in plans]  # So that a bad template stops the sweep before any job.
        return [self._record_and_submit(plan, script) for plan, script in zip(plans, scripts, strict=True)]

    def _record_and_submit(self, plan: LaunchPlan, script: str) -> str:
        record_submission(plan, script)
        try:
            job_id = self.submit(plan, script)
        except LaunchError as error:
            record_refusal(plan, error)
            raise
        return record_job_id(plan, job_id)


def record_submission(plan: LaunchPlan, script: str) -> None:
    """Before the scheduler is asked, since the job may start before it has answered."""
    paths = plan.paths
    make_folders(paths)
    plan.record(script)
    store_script(paths, script)
    paths.script_exit.unlink(missing_ok=True)
    paths.submission.unlink(missing_ok=True)
    note_hold(paths, plan.predecessor)
    if plan.scheduler.container:
        with contextlib.suppress(OSError):  # What is to be mounted must exist.
            os.makedirs(plan.job.paths.cache_dir, exist_ok=True)
    Submitted(scheduler=plan.scheduler.name).append_to(paths.events)


def record_job_id(plan: LaunchPlan, address: str) -> str:
    """Returns the id without its cluster."""
    job_id, _, cluster = address.partition(";")
    submission = Submission(scheduler=plan.scheduler.name, job=job_id, cluster=cluster, time=time.time())
    submission.write(plan.paths.submission)
    if plan.predecessor:
        add_successor(plan.predecessor, submission)
    return job_id


def record_refusal(plan: LaunchPlan, error: LaunchError) -> None:
    diagnosis = Diagnosis(FailureKind.SCHEDULER, error.message, error.hint, retry=False)
    Ended(outcome=RunState.FAILED, diagnosis=diagnosis).append_to(plan.paths.events)
