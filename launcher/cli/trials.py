"""Small runs that `doctor` and `drill` start on the user's own machines."""

import os
import subprocess
import time
from collections.abc import Callable

from launcher.cli.control import await_end, stop_run
from launcher.cli.starting import enforce_checks, spawn_detached
from launcher.config.layers import override
from launcher.config.settings import SPECS, Settings
from launcher.launch.checks import check_plan
from launcher.launch.plan import LaunchPlan, make_plan
from launcher.runs.record import read_events
from launcher.schedulers.states import RunState
from launcher.schedulers.submission import Submission
from launcher.storage import Json

NOT_FOR_TRIALS = ("entry", "pass_settings", "on_event", "dependency", "max_restarts", "hang_timeout")


def trial_plan(user: Settings, name: str, flags: Json) -> LaunchPlan:
    """The user's machines and scheduler, with `flags` for all else."""
    where = {key: one for key, one in user.given.items() if SPECS[key].role == "launcher" and key not in NOT_FOR_TRIALS}
    plan = check_plan(make_plan(override(Settings(where), flags | {"model_unique": name}), os.environ))
    enforce_checks(plan)
    return plan


def trial_name(kind: str) -> str:
    return f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def run_trial(plan: LaunchPlan, meanwhile: Callable[[], None] = lambda: None) -> RunState:
    """Starts it and waits for its end. If the waiting is cut short, so is the run."""
    process: subprocess.Popen[bytes] | None = None
    events = read_events(plan.paths)
    if plan.settings.launch.scheduler in ("local", "ssh"):
        process = spawn_detached(plan)
    else:
        Submission.of(plan).submit()
    try:
        while process and process.poll() is None and read_events(plan.paths) == events:
            time.sleep(0.1)
        state = await_end(plan.paths, meanwhile)
    except BaseException:
        stop_run(plan.paths, now=True)
        raise
    if process:
        process.wait()
    return state
