"""Proving that a run survives faults: the same small training once unbroken, and once under them."""

import logging
import math
import os
import random
import shutil
import time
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
from launcher.runs.events import Ended, RunState, Started, read_events
from launcher.runs.faults import DealtFault, Fault, FaultSchedule, PlannedFault
from launcher.runs.metrics import TrainingStarted, kept_steps, latest_step, read_trainer_events
from launcher.runs.paths import RunPaths
from launcher.runs.record import make_folders
from launcher.storage import Record
from launcher.units import duration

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
    "deterministic": True,
    "save_iters": 10,
    "save_total_limit": 2,
    "inspect_iters": 0,
    "hang_timeout": 10,
    "save_timeout": 30,  # A rank may be frozen in the midst of a save.
}
# Of the user's training settings, those that change what a fault meets.
LAYOUT_KEYS = ("tp_size", "replicas", "async_save", "precision", "offload", "seed", "hang_timeout")


@dataclass
class FaultResult:
    fault: Fault
    also: Fault | None = None
    """A second one, at the same moment."""
    rank: int | None = None
    step: int | None = None
    """The last before the fault; until it is dealt, the one that it waits for."""
    dealt: bool = False
    recovery_s: float | None = None
    """From the fault to the next step. None if none came."""
    repeated: int | None = None
    """Steps that had to be made again."""
    failure: str | None = None
    """The diagnosis, if the run ended as failed and the drill launched it again."""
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
    observer = _Observer(broken.paths, faults)
    run = run_trial(broken, observer.look)
    # Only a scheduler that requeues takes a preempted run up again by itself.
    while run.state is not RunState.FINISHED and observer.claim_relaunch():
        run = run_trial(broken, observer.look)
    observer.look()
    if run.diagnosis:
        logger.info(run.diagnosis.describe())

    report = _report(unbroken.paths, broken.paths, observer.results, run.state)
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


class _Observer:
    """Notes how each fault goes, by this process's own clock. The nodes deal them by themselves."""

    def __init__(self, paths: RunPaths, faults: list[PlannedFault]) -> None:
        self.results = [
            FaultResult(fault.kinds[0], next(iter(fault.kinds[1:]), None), fault.rank, fault.step) for fault in faults
        ]
        self._paths = paths
        self._current: DealtFault | None = None
        self._seen_at = self._looked_at = time.monotonic()
        self._trainings_before = 0
        self._relaunched_for: int | None = None

    def look(self) -> None:
        dealt = DealtFault.peek(self._paths.dealt_fault)
        is_new = dealt is not None and dealt != self._current
        self._look_for_recovery(is_overtaken=is_new)
        if dealt and is_new:
            # One that ends no attempt may have come and gone between two looks.
            for missed in self.results[self._current.number + 1 if self._current else 0 : dealt.number]:
                missed.dealt = missed.checkpoint_whole = True
                missed.recovery_s, missed.repeated = time.monotonic() - self._looked_at, 0
            self._current, self._seen_at = dealt, time.monotonic()
            self._trainings_before = len(self._trainings())
            self.results[dealt.number].dealt = True
            self.results[dealt.number].step = dealt.step
        self._looked_at = time.monotonic()

    def claim_relaunch(self) -> bool:
        """Whether the run has ended for a preemption of ours, for which it has not been launched again yet."""
        self.look()
        fault = self._current
        if not fault or Fault.PREEMPT not in fault.kinds or self._relaunched_for == fault.number:
            return False
        self._relaunched_for = fault.number
        end = read_events(self._paths)[-1]
        if isinstance(end, Ended) and end.diagnosis:
            self.results[fault.number].failure = end.diagnosis.cause
        return True

    def _trainings(self) -> list[TrainingStarted]:
        return [event for event in read_trainer_events(self._paths) if isinstance(event, TrainingStarted)]

    def _look_for_recovery(self, is_overtaken: bool) -> None:
        """`is_overtaken` says that the next fault has come, which it does only to a run that has got further."""
        fault = self._current
        if not fault or self.results[fault.number].recovery_s is not None:
            return
        restarts = self._trainings()[self._trainings_before :]
        latest = latest_step(self._paths.metrics)
        if any(kind.ends_attempt for kind in fault.kinds):
            is_training = restarts and latest and latest.time > restarts[-1].time  # Both are from rank 0's clock.
        else:
            is_training = latest and latest.step > fault.step
        if not (is_training or is_overtaken):
            return
        result = self.results[fault.number]
        result.recovery_s = time.monotonic() - self._seen_at
        result.repeated = sum(restart.undone for restart in restarts)
        result.checkpoint_whole = not any(one.damage() for one in list_checkpoints(self._paths.checkpoints)[:1])
        logger.info(f"  {' and '.join(fault.kinds)} at step {fault.step}: training after {duration(result.recovery_s)}")


def _first_start(paths: RunPaths) -> float | None:
    return next((event.time for event in read_events(paths) if isinstance(event, Started)), None)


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
