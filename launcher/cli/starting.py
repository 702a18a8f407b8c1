"""Carrying out a plan: here, in the background, over SSH, through srun or in a queue."""

import os
import subprocess
import time
from dataclasses import replace

from launcher.cli.control import follow_job
from launcher.cli.messages import command_for, show_end, show_plan
from launcher.cli.options import print_json
from launcher.console import columns, say, warn
from launcher.errors import EXIT_STOPPED, InputError, LaunchError, raise_all
from launcher.launch.command import own_program
from launcher.launch.job import Job
from launcher.launch.plan import LaunchPlan
from launcher.runs.lease import already_running, node_lease, run_holder
from launcher.runs.record import add_event, make_folders
from launcher.runs.resume import is_finished
from launcher.runs.signals import StopWatch
from launcher.schedulers.states import ACTIVE, run_state
from launcher.supervisor.addresses import check_port
from launcher.supervisor.node import own_job, supervise


def start(
    plan: LaunchPlan,
    as_json: bool = False,
    all_settings: bool = False,
    follow: bool = False,
    detach: bool = False,
) -> int:
    refuse_if_active(plan)
    if plan.start and is_finished(plan.job, plan.start):
        say(f"Run {plan.run_id} is already finished; nothing more is trained unless train_iters or epochs grows.")
        if plan.paths.events.exists() and plan.node_rank == 0 and run_state(plan.paths).state != "finished":
            add_event(plan.paths, "ended", outcome="finished")  # A later launch had failed before it trained.
        if as_json:
            print_json({"run_id": plan.run_id, "job_id": None})
        else:
            show_end(plan.paths, "finished")
        return 0
    enforce_checks(plan)
    show_plan(plan, all_settings)
    if detach:
        _detach(plan)
        return _announce(plan, None, as_json)
    if plan.settings.launch.scheduler in ("local", "ssh"):
        return run_attached(plan)
    from launcher.schedulers.submission import Submission

    _announce(plan, Submission.of(plan).submit(), as_json)
    return follow_job(plan.paths) if follow else 0


def refuse_if_active(plan: LaunchPlan) -> None:
    # Of nodes that are started one by one, each answers only for itself.
    one_of_many = plan.nnodes > 1 and not plan.is_remote
    holder = node_lease(plan.paths.control, plan.node_rank).holder() if one_of_many else run_holder(plan.paths.control)
    if plan.paths.submission.exists() and not one_of_many:
        state = run_state(plan.paths)
        if state.submission and state.state in ACTIVE:
            job = f"{state.submission['scheduler']} job {state.submission['job']}"
            raise InputError(
                f"Run {plan.run_id} is already {state.state}, as {job}.",
                f"To end it: {command_for('stop', plan.paths)}",
            )
    if holder and not (plan.allocation and plan.allocation.start and holder.get("job") == plan.allocation.job_id):
        raise already_running(plan.run_id, holder)


def enforce_checks(plan: LaunchPlan) -> None:
    raise_all(plan.settings.refusals if plan.settings.launch.skip_checks else plan.problems)
    for problem in plan.problems:
        warn(f"launching in spite of this: {problem.message}")
    if not plan.is_remote:
        check_port(plan)


def run_attached(plan: LaunchPlan) -> int:
    if not plan.is_remote:
        context, allocation = own_job(), plan.allocation
        if allocation and allocation.start:
            # A requeued job takes over from its earlier life; a second launch within one life does not.
            context = replace(context, job=allocation.job_id, start=allocation.start)
        status = supervise(plan, context)
    else:
        from launcher.schedulers.ssh import SshJob
        from launcher.schedulers.submission import Submission

        submission = Submission.of(plan)
        if plan.settings.launch.scheduler == "ssh":
            status = SshJob(plan, submission.job, submission.node_script).run(submission.script)
        else:
            status = _run_script(plan, submission.script)
    if plan.node_rank == 0:
        show_end(plan.paths, {0: "finished", EXIT_STOPPED: "stopped"}.get(status, "failed"))
    return status


def _run_script(plan: LaunchPlan, script: str) -> int:
    """Inside an allocation: the job's script, run here, starts the nodes through srun."""
    make_folders(plan.paths)
    plan.paths.job_script.write_text(script, errors="surrogateescape")
    stop = StopWatch(plan.paths)
    with stop.catching_signals():
        process = subprocess.Popen(["bash", plan.paths.job_script], stdin=subprocess.DEVNULL, start_new_session=True)
        while process.poll() is None:
            stop.poll()
            time.sleep(0.1)
    return process.returncode


def spawn_detached(plan: LaunchPlan, env: dict[str, str] | None = None) -> "subprocess.Popen[bytes]":
    make_folders(plan.paths)
    command = [*own_program("fmlaunch", "launcher"), "detached", str(Job.freeze(plan).write())]
    with plan.paths.job_log.open("ab") as log:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            env=os.environ | (env or {}),
        )


def _detach(plan: LaunchPlan) -> None:
    """Waits until the run has recorded its start, so that `status` and `stop` work at once."""
    before = plan.paths.events.stat().st_size if plan.paths.events.exists() else 0
    process = spawn_detached(plan)
    while process.poll() is None and not (plan.paths.events.exists() and plan.paths.events.stat().st_size > before):
        time.sleep(0.05)
    if process.poll() or run_state(plan.paths).state == "failed":
        raise LaunchError(f"Run {plan.run_id} ended at once.", f"See {plan.paths.job_log}.")


def _announce(plan: LaunchPlan, job_id: str | None, as_json: bool) -> int:
    if as_json:
        print_json({"run_id": plan.run_id, "job_id": job_id})
        return 0
    where = f"is submitted as {plan.settings.launch.scheduler} job {job_id}" if job_id else "goes on in the background"
    verbs = [("follow", ("logs", "-f")), ("state", ("status",)), ("stop", ("stop",))]
    hints = [(label, command_for(words[0], plan.paths, *words[1:])) for label, words in verbs]
    say(f"Run {plan.run_id} {where}.\n{columns(hints, indent='  ')}", to_stdout=True)
    return 0
