"""Proving that a run survives faults: the same small training once unbroken, and once under them."""

import logging
import math
import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.api.trials import run_trial, trial_name, trial_plan
from launcher.config.layers import Flags, resolve
from launcher.config.locate import BUNDLED, DATASET, MODEL, TRAIN
from launcher.config.settings import SPECS, Settings
from launcher.config.training import SeedSettings
from launcher.errors import LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.events import RunState, Started, read_events
from launcher.runs.metrics import StepMetrics, kept_steps, read_metrics
from launcher.runs.paths import RunPaths
from launcher.storage import Record
from launcher.supervisor.faults import Fault, FaultRequest
from launcher.units import duration

logger = logging.getLogger(__name__)

USUAL_FAULTS = [Fault.KILL_RANK, Fault.KILL_IN_SAVE, Fault.FREEZE, Fault.PREEMPT]
STEPS_PER_FAULT = 30
# Of those steps, the first in which a fault may come: by then there is a checkpoint to go back to.
EARLIEST_FAULT_STEP = 12
SMALL_RUN = {
    "model_config": str(BUNDLED / MODEL / "tiny.json"),
    "dataset_config": str(BUNDLED / DATASET / "tiny.json"),
    "tokenizer_path": "bytes",
    "batch_size": 4,
    "max_length": 128,
    "lr": 3e-3,
    "use_checkpoint": False,
    "deterministic": True,
    "save_iters": 10,
    "save_total_limit": 2,
    "inspect_iters": 0,
    "hang_timeout": 10,
}
# Of the user's training settings, those that change what a fault meets.
LAYOUT_KEYS = ("tp_size", "replicas", "async_save", "precision", "offload", "seed", "hang_timeout")


@dataclass
class FaultResult:
    fault: Fault
    rank: int | None = None
    step: int | None = None
    """The last before the fault; until it is dealt, the one that it waits for."""
    dealt: bool = False
    recovery_s: float | None = None
    """From the fault to the next step. None if none came."""
    repeated: int | None = None
    """Steps that had to be made again."""
    checkpoint_whole: bool = False
    same_losses: bool = False
    """As the unbroken run's, up to the next fault."""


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
    faults = USUAL_FAULTS
    if fault_count:
        faults = dice.sample(list(Fault) * math.ceil(fault_count / len(Fault)), fault_count)
    unbroken, broken = _plan_both_runs(user, len(faults))

    logger.info(f"Training {unbroken.job.batch.train_iters} steps unbroken ...")
    run = run_trial(unbroken)
    if run.state is not RunState.FINISHED:
        reason = run.diagnosis.describe() if run.diagnosis else f"See {run.paths.logs}."
        raise LaunchError(f"The unbroken run ended as {run.state}.", reason)

    logger.info(f"Training again, under {len(faults)} faults ...")
    director = _Director(broken, faults, dice)
    run = run_trial(broken, director.direct)
    # Only a scheduler that requeues takes a preempted run up again by itself.
    while run.state is RunState.STOPPED and director.claim_relaunch():
        run = run_trial(broken, director.direct)
    director.direct()

    report = _report(unbroken.paths, broken.paths, director.results, run.state)
    if report.passed:
        for paths in (unbroken.paths, broken.paths):
            shutil.rmtree(paths.checkpoints, ignore_errors=True)
    return report


def _plan_both_runs(user: Settings, fault_count: int) -> tuple[LaunchPlan, LaunchPlan]:
    flags = {
        **SMALL_RUN,
        **{key: user[key].value for key in LAYOUT_KEYS if user.chosen(key)},
        "train_iters": STEPS_PER_FAULT * (fault_count + 2),
        "max_restarts": fault_count,
    }
    name = trial_name("drill")
    unbroken = trial_plan(user, f"{name}-unbroken", flags)
    return unbroken, trial_plan(user, f"{name}-broken", {**flags, "allow_faults": True})


class _Director:
    """Asks for one fault at a time, and notes how each went."""

    def __init__(self, plan: LaunchPlan, faults: list[Fault], dice: random.Random) -> None:
        self.results = [FaultResult(fault) for fault in faults]
        self._paths = plan.paths
        self._world_size = plan.topology.world_size
        self._dice = dice
        self._requested = 0
        self._relaunches = 0

    def direct(self) -> None:
        current = self.results[self._requested - 1] if self._requested else None
        if current and current.recovery_s is None:
            self._look_for_recovery(current)
        elif self._requested < len(self.results) and self._paths.control.is_dir():
            self._request(self.results[self._requested])
            self._requested += 1

    def claim_relaunch(self) -> bool:
        """Whether the run has stopped for a preemption of ours, for which it has not been launched again yet."""
        self.direct()
        preemptions = sum(1 for result in self.results if result.fault is Fault.PREEMPT and result.dealt)
        if preemptions <= self._relaunches:
            return False
        self._relaunches += 1
        return True

    def _request(self, result: FaultResult) -> None:
        result.rank = self._dice.randrange(self._world_size)
        result.step = STEPS_PER_FAULT * self._requested + self._dice.randrange(EARLIEST_FAULT_STEP, STEPS_PER_FAULT)
        request = FaultRequest(kind=result.fault, rank=result.rank, step=result.step)
        request.write(self._paths.fault_request, durable=False)

    def _look_for_recovery(self, result: FaultResult) -> None:
        request = FaultRequest.read(self._paths.fault_request)
        if not request or request.time is None:
            return
        result.dealt = True
        restarted_at = _first_start(self._paths, after=request.time)
        if restarted_at is None:
            return
        steps = [line for line in read_metrics(self._paths) if isinstance(line, StepMetrics)]
        first_after = next((line for line in steps if line.time > restarted_at), None)
        if first_after is None:
            return
        result.step = [line.step for line in steps if line.time < restarted_at][-1]
        result.recovery_s = first_after.time - request.time
        result.repeated = result.step + 1 - first_after.step
        result.checkpoint_whole = not any(one.damage() for one in list_checkpoints(self._paths.checkpoints)[:1])
        logger.info(f"  {result.fault} at step {result.step}: training again after {duration(result.recovery_s)}")


def _first_start(paths: RunPaths, after: float = 0) -> float | None:
    starts = (event.time for event in read_events(paths) if isinstance(event, Started) and event.time > after)
    return next(starts, None)


def _report(unbroken: RunPaths, broken: RunPaths, results: list[FaultResult], state: RunState) -> DrillReport:
    reference = kept_steps(unbroken)
    found = {line.step: line.loss for line in kept_steps(broken)}
    next_faults = [result.step for result in results[1:]]
    for result, until in zip(results, [*next_faults, None], strict=True):
        result.same_losses = all(found.get(line.step) == line.loss for line in reference[:until])
    recovered = all(one.recovery_s is not None and one.same_losses and one.checkpoint_whole for one in results)
    differences = [abs(found[line.step] - line.loss) for line in reference if line.step in found]
    return DrillReport(
        passed=state is RunState.FINISHED and recovered,
        state=state,
        faults=results,
        cold_start_s=reference[0].time - (_first_start(unbroken) or reference[0].time),
        largest_difference=max(differences, default=None),
        runs=[unbroken.run_id, broken.run_id],
    )
