"""Proving that a run survives faults: the same small training once unbroken, and once under them."""

import logging
import math
import os
import random
import shutil
from collections.abc import Sequence

from launcher.api.drill_observer import FaultResult, Observer
from launcher.api.trials import run_trial, trial_name, trial_plan
from launcher.config.layers import Flags, resolve
from launcher.config.locate import BUNDLED, DATASET, MODEL, TRAIN
from launcher.config.settings import SPECS, Settings
from launcher.config.training import SeedSettings
from launcher.errors import LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import RunState, Started, read_events
from launcher.runs.faults import Fault, FaultSchedule, PlannedFault
from launcher.runs.metrics import kept_steps
from launcher.runs.paths import RunPaths
from launcher.runs.record import make_folders
from launcher.storage import Record

logger = logging.getLogger(__name__)

USUAL_FAULTS = [fault for fault in Fault if fault is not Fault.KILL_TORCHRUN]
# Of faults at random, every so many come with a second.
DOUBLE_EVERY = 5
STEPS_PER_FAULT = 30
# Of those steps, the first in which a fault may come: by then there are two checkpoints to go back to.
EARLIEST_FAULT_STEP = 12
MAX_RESTARTS = 3
SMALL_RUN = {
    "model_config": str(BUNDLED / MODEL / "drill.json"),
    "dataset_config": str(BUNDLED / DATASET / "tiny.json"),
    "tokenizer_path": "bytes",
    "batch_size": 4,
    "max_length": 128,
    "lr": 3e-3,
    "use_checkpoint": False,
    "compile": False,
    "deterministic": True,
    "save_iters": 10,
    "save_total_limit": 2,
    "inspect_iters": 0,
    "hang_timeout": 10,
    "save_timeout": 30,  # A rank may be frozen in the midst of a save.
}
# Of the user's training settings, those that change what a fault meets.
LAYOUT_KEYS = ("tp_size", "cp_size", "replicas", "async_save", "precision", "offload", "seed", "hang_timeout")


class DrillReport(Record):
    """The fields of `fmlaunch drill --json`."""

    passed: bool
    state: RunState
    faults: list[FaultResult]
    cold_start_s: float
    largest_difference: float | None
    runs: list[str]
    """The unbroken one, and the other."""


def run_drill(flags: Flags, extra_args: Sequence[str], fault_count: int | None) -> DrillReport:
    """With no `fault_count`, one fault of each usual kind."""
    user = resolve({"config": str(BUNDLED / TRAIN / "tiny.json"), **flags}, extra_args)
    left_out = [key for key in flags if SPECS[key].role != "launcher" and key not in (*LAYOUT_KEYS, "config")]
    if left_out:
        logger.info(f"The drill trains its own small model, so it leaves out {', '.join(left_out)}.")
    dice = random.Random(SeedSettings.from_values(user.values).seed)
    kinds = _draw_kinds(fault_count, dice) if fault_count else [(fault,) for fault in USUAL_FAULTS]
    unbroken, broken = _plan_both_runs(user, len(kinds))
    faults = [
        PlannedFault(
            kinds=its_kinds,
            rank=dice.randrange(broken.topology.world_size),
            step=STEPS_PER_FAULT * number + dice.randrange(EARLIEST_FAULT_STEP, STEPS_PER_FAULT),
        )
        for number, its_kinds in enumerate(kinds, 1)
    ]

    logger.info(f"Training {unbroken.job.batch.train_iters} steps unbroken ...")
    run = run_trial(unbroken)
    if run.state is not RunState.FINISHED:
        reason = run.diagnosis.describe() if run.diagnosis else f"See {run.paths.logs}."
        raise LaunchError(f"The unbroken run ended as {run.state}.", reason)

    logger.info(f"Training again, under {len(faults)} faults ...")
    make_folders(broken.paths)
    FaultSchedule(faults=faults).write(broken.paths.fault_schedule)
    observer = Observer(broken.paths, faults)
    run = run_trial(broken, observer.look)
    # Only a scheduler that requeues takes a preempted run up again by itself.
    while run.state is not RunState.FINISHED and observer.claim_relaunch():
        run = run_trial(broken, observer.look)
    results = observer.results(has_finished=run.state is RunState.FINISHED)
    if run.diagnosis:
        logger.info(run.diagnosis.describe())

    report = _report(unbroken.paths, broken.paths, results, run.state)
    shutil.rmtree(broken.job.paths.cache_dir, ignore_errors=True)
    if report.passed:
        for paths in (unbroken.paths, broken.paths):
            shutil.rmtree(paths.checkpoints, ignore_errors=True)
    return report


def _draw_kinds(count: int, dice: random.Random) -> list[tuple[Fault, ...]]:
    """Each kind about equally often."""
    firsts = dice.sample(list(Fault) * math.ceil(count / len(Fault)), count)
    return [
        (first,) if number % DOUBLE_EVERY else (first, dice.choice([fault for fault in Fault if fault is not first]))
        for number, first in enumerate(firsts, 1)
    ]


def _plan_both_runs(user: Settings, fault_count: int) -> tuple[LaunchPlan, LaunchPlan]:
    flags = {
        **SMALL_RUN,
        **{key: user[key].value for key in LAYOUT_KEYS if user.chosen(key)},
        "train_iters": STEPS_PER_FAULT * (fault_count + 3),
        "max_restarts": MAX_RESTARTS,
    }
    name = trial_name("drill")
    unbroken = trial_plan(user, f"{name}-unbroken", flags)
    own_cache = os.path.join(unbroken.job.paths.cache_dir, name)  # It is damaged and deleted.
    return unbroken, trial_plan(user, f"{name}-broken", {**flags, "allow_faults": True, "cache_dir": own_cache})


def _first_start(paths: RunPaths) -> float | None:
    return next((event.time for event in read_events(paths) if isinstance(event, Started)), None)


def _report(unbroken: RunPaths, broken: RunPaths, results: list[FaultResult], state: RunState) -> DrillReport:
    reference = kept_steps(unbroken)
    found = {line.step: line.loss for line in kept_steps(broken)}
    next_faults = [result.step for result in results[1:]]
    for result, until in zip(results, [*next_faults, None], strict=True):
        result.same_losses = all(found.get(line.step) == line.loss for line in reference[:until])
    differences = [abs(found[line.step] - line.loss) for line in reference if line.step in found]
    return DrillReport(
        passed=state is RunState.FINISHED and all(result.passed for result in results),
        state=state,
        faults=results,
        cold_start_s=reference[0].time - (_first_start(unbroken) or reference[0].time),
        largest_difference=max(differences, default=None),
        runs=[unbroken.run_id, broken.run_id],
    )
