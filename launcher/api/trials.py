"""Small runs that `doctor` and `drill` start on the user's own machines."""

import os
import time
from collections.abc import Callable

from launcher.api.control import await_end, stop_run
from launcher.api.launching import start_in_background
from launcher.api.planning import plan_launch, scheduler_of
from launcher.config.layers import Flags, override
from launcher.config.settings import SPECS, Settings
from launcher.launch.checks import enforce_checks
from launcher.launch.plan import LaunchPlan
from launcher.schedulers.states import ObservedRun

NOT_FOR_TRIALS = (
    "report_to",
    "entry",
    "module",
    "pass_settings",
    "snapshot",
    "after",
    "on_event",
    "dependency",
    "max_restarts",
    "hang_timeout",
)


def trial_name(kind: str) -> str:
    return f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def trial_plan(user: Settings, name: str, flags: Flags) -> LaunchPlan:
    """The user's machines and scheduler, with `flags` for all else."""
    where = {key: one for key, one in user.given.items() if SPECS[key].role == "launcher" and key not in NOT_FOR_TRIALS}
    plan = plan_launch(override(Settings(where), {**flags, "model_unique": name}))
    enforce_checks(plan)
    scheduler_of(plan).check_all([plan])
    return plan


def run_trial(plan: LaunchPlan, meanwhile: Callable[[], None] = lambda: None) -> ObservedRun:
    """Starts it and waits for its end. If the waiting is cut short, so is the run."""
    try:
        start_in_background(plan)
        return await_end(plan.paths, meanwhile)
    except BaseException:
        stop_run(plan.paths, now=True)
        raise
