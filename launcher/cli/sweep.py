"""`fmlaunch sweep`."""

import itertools
import math
import os
import subprocess
import time

import click

from launcher.cli.messages import command_for, value_text
from launcher.cli.options import Flags, SettingsCommand, json_option, print_json
from launcher.cli.starting import spawn_detached
from launcher.cli.status import show_sweep
from launcher.config.layers import resolve
from launcher.config.settings import SPECS, Settings
from launcher.config.values import as_text
from launcher.console import columns, say, warn
from launcher.errors import EXIT_FAILED, EXIT_STOPPED, InputError, LaunchError, raise_all
from launcher.launch.checks import check_plan
from launcher.launch.plan import CERTAIN, LaunchPlan, make_plan
from launcher.runs import stopping
from launcher.runs.ids import run_label, slug
from launcher.runs.paths import RunPaths
from launcher.runs.resume import is_finished
from launcher.runs.signals import StopWatch
from launcher.runs.sweeps import record_sweep
from launcher.schedulers.arrays import submit_all
from launcher.schedulers.states import ACTIVE, run_states
from launcher.storage import Json, digest

# A comma means something else in these.
NEVER_LISTS = ("hosts", "nodelist", "exclude", "constraint", "dependency", "partition", "container", "on_event")
OF_THE_SWEEP = ("model_unique", "exp_group", "work_dir", "scheduler")


@click.command("sweep", cls=SettingsCommand)
@click.option("--dry-run", is_flag=True, help="List the runs; write and start nothing.")
@click.option("--max_runs", type=click.IntRange(1), default=32, help="The largest grid to accept. [32]")
@click.option("--parallel", type=click.IntRange(1), help="Runs at a time. [as many as the GPUs hold; 1 on a CPU]")
@json_option
def sweep_command(
    flags: Flags, extra_args: list[str], dry_run: bool, max_runs: int, parallel: int | None, as_json: bool
) -> int:
    """Run every combination of lists such as --lr 1e-5,3e-5. --model_unique names the sweep."""
    name, members = _members(flags, extra_args, max_runs)
    plans = _checked_plans(members, dry_run)
    varied = {plan.run_id: values for plan, (_, values) in zip(plans, members, strict=True)}
    states = {state.paths.run_id: state.state for state in run_states([plan.paths for plan in plans]) if state.events}
    to_run = [plan for plan in plans if not _is_taken_care_of(plan, states.get(plan.run_id))]
    pending = {plan.run_id for plan in to_run}
    table: list[tuple[str, ...]] = [
        (run, *(f"{key}={value_text(value)}" for key, value in values.items()), "" if run in pending else states[run])
        for run, values in varied.items()
    ]
    say(f"Sweep {name}: {len(plans)} runs, {len(to_run)} to start\n{columns(table, '  ')}", dry_run and not as_json)
    listing = {
        "sweep": name,
        "runs": [{"run_id": r, "settings": v, "to_start": r in pending} for r, v in varied.items()],
    }
    first = plans[0]
    if not dry_run:
        record_sweep(first.paths.work_dir, name, varied)
        if first.settings.launch.scheduler in ("local", "ssh"):
            status = _run_here(to_run, parallel)
            show_sweep(first.paths.work_dir, {"runs": varied}, as_json)
            return status
        listing["jobs"] = jobs = submit_all(to_run, parallel)
        ranking = command_for("status", RunPaths(first.paths.work_dir, name))
        submitted = f"Submitted as {', '.join(jobs)}" if jobs else "Nothing is left to submit"
        say(f"{submitted}. To rank the runs: {ranking}", not as_json)
    if as_json:
        print_json(listing)
    return 0


def _is_taken_care_of(plan: LaunchPlan, state: str | None) -> bool:
    finished = is_finished(plan.job, plan.start) if plan.start and plan.job.checkpoint.save else True
    return state in ACTIVE or (state == "finished" and finished)


def _members(flags: Flags, extra_args: list[str], max_runs: int) -> tuple[str, list[tuple[Settings, Json]]]:
    """The sweep's name; and each run's settings, with the values that set it apart."""
    lists = {
        key: [item.strip() for item in text.split(",")]
        for key, text in flags.items()
        if isinstance(text, str) and "," in text and key not in (*NEVER_LISTS, *OF_THE_SWEEP)
    }
    if not lists or not all(item for items in lists.values() for item in items):
        raise InputError("A sweep needs a list of values, none of them empty.", "Such as --lr 1e-5,3e-5.")
    if (count := math.prod(map(len, lists.values()))) > max_runs:
        raise InputError(
            f"That is a grid of {count} runs, more than {max_runs}.", f"If you mean it, add --max_runs {count}."
        )
    lists = {key: lists[key] for key in SPECS if key in lists}
    grid = [
        resolve(flags | dict(zip(lists, row, strict=True)), extra_args) for row in itertools.product(*lists.values())
    ]

    # The name leaves the lists' values out, so that a wider grid goes on with the runs that it shares.
    base = grid[0]
    shared = {key: base[key].value for key in base.given if key not in lists and SPECS[key].role != "launcher"}
    tag = digest([shared, list(lists), base.launch.entry, extra_args], 6)
    name = base.train.model_unique or f"{'sweep' if 'config' in lists else run_label(base)}-{tag}"
    members = {}
    for settings in grid:
        values = {key: settings[key].value for key in lists}
        spelled = "-".join(f"{key}_{as_text(value)}" for key, value in values.items())
        label = spelled if slug(spelled, 90) == spelled else f"{slug(spelled, 80)}-{digest(spelled, 4)}"
        run_id, group = f"{name}-{label}", base.train.exp_group or f"{name}/"
        members[run_id] = (settings.derive("the sweep", model_unique=run_id, exp_group=group), values)
    return name, list(members.values())


def _checked_plans(members: list[tuple[Settings, Json]], dry_run: bool) -> list[LaunchPlan]:
    plans = [check_plan(make_plan(settings, os.environ)) for settings, _ in members]
    problems: dict[str, LaunchError] = {}
    for plan, (_, values) in zip(plans, members, strict=True):
        for problem in plan.settings.refusals if plan.settings.launch.skip_checks else plan.problems:
            which = " ".join(f"{key}={as_text(value)}" for key, value in values.items())
            named = type(problem)(f"{which}: {problem.message}", problem.hint, problem.kind)
            problems.setdefault(problem.message, named)
    raise_all([problem for problem in problems.values() if not dry_run or problem.kind == CERTAIN])
    for text in [*dict.fromkeys(text for plan in plans for text in plan.warnings), *map(str, problems.values())]:
        warn(text)
    return plans


def _run_here(plans: list[LaunchPlan], parallel: int | None) -> int:
    """Each run takes its n_gpus from the GPUs that no other holds."""
    if not plans:
        return 0
    free = [gpu.uuid or str(gpu.index) for gpu in plans[0].gpus]
    limit = parallel or (len(plans) if free else 1)
    queue, statuses = list(plans), []
    running: dict[subprocess.Popen[bytes], tuple[LaunchPlan, list[str]]] = {}
    stop, passed_on = StopWatch(None), ""
    with stop.catching_signals():
        while running or (queue and not stop.reason):
            needs = queue[0].n_gpus if queue and queue[0].gpus else 0
            if queue and not stop.reason and len(running) < limit and (needs <= len(free) or not running):
                plan, taken, free = queue.pop(0), free[:needs], free[needs:]
                env = {"CUDA_VISIBLE_DEVICES": ",".join(taken)} if taken else {}
                # The runs share the cores, as the ranks of one do.
                at_once = min(limit, len(plans), len(plan.gpus) // needs if needs else limit)
                if "OMP_NUM_THREADS" not in os.environ and not plan.is_remote:
                    env["OMP_NUM_THREADS"] = str(max(1, int(plan.env["OMP_NUM_THREADS"]) // max(1, at_once)))
                running[spawn_detached(plan, env)] = (plan, taken)
                say(f"{plan.run_id} started; its output is in {plan.paths.job_log}")
            for process in [process for process in running if process.poll() is not None]:
                plan, taken = running.pop(process)
                free += taken
                statuses.append(process.returncode)
                say(f"{plan.run_id} ended with status {process.returncode}")
                if process.returncode == EXIT_STOPPED:
                    queue = []  # Someone is stopping the sweep; the same command goes on with the rest.
            if stop.poll() != passed_on:
                passed_on = stop.reason
                for process, (plan, _) in running.items():
                    process.terminate()  # One that is only starting would take the file for an old request.
                    stopping.request_stop(plan.paths, stop.reason)
            time.sleep(0.1)
    return EXIT_STOPPED if stop.reason or EXIT_STOPPED in statuses else EXIT_FAILED if any(statuses) else 0
