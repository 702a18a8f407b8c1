"""Watching how a run recovers from each of a drill's faults. The nodes deal them by themselves."""

import logging
import time
from dataclasses import dataclass, field

from launcher.runs.checkpoints import list_checkpoints, read_checkpoint
from launcher.runs.events import Ended, read_events
from launcher.runs.faults import DealtFault, Fault, FaultLog, PlannedFault
from launcher.runs.integrity import checksum_damage
from launcher.runs.metrics import TrainingStarted, latest_step, read_trainer_events
from launcher.runs.paths import RunPaths
from launcher.units import duration

logger = logging.getLogger(__name__)


@dataclass
class FaultResult:
    fault: Fault
    also: Fault | None = None
    """A second one, at the same moment."""
    rank: int | None = None
    step: int | None = None
    """The last before the fault; until it is dealt, the one that it waits for."""
    dealt: bool = False
    took_effect: bool = False
    """Whether all that a rank had to run into was met."""
    unmet: list[Fault] = field(default_factory=list)
    """Its faults of the disk that no read or write of a rank's ran into, and that so prove nothing."""
    recovery_s: float | None = None
    """From the fault to the next step. None if none came."""
    repeated: int | None = None
    """Steps that had to be made again."""
    failure: str | None = None
    """The diagnosis, if the run ended as failed and the drill launched it again."""
    checkpoint_whole: bool = False
    """Whether the run saved again, and every checkpoint seen from the fault until then fitted its checksums."""
    same_losses: bool = False
    """As the unbroken run's, up to the next fault."""

    @property
    def passed(self) -> bool:
        return self.took_effect and self.recovery_s is not None and self.checkpoint_whole and self.same_losses


class Observer:
    """Times are by this process's own clock. A fault that came and went between two looks is judged as any other."""

    def __init__(self, paths: RunPaths, faults: list[PlannedFault]) -> None:
        self._results = [
            FaultResult(fault.kinds[0], next(iter(fault.kinds[1:]), None), fault.rank, fault.step) for fault in faults
        ]
        self._paths = paths
        self._log = FaultLog(paths.dealt_fault)
        self._dealt: list[DealtFault] = []
        self._seen_at: list[float] = []
        self._looked_at = time.monotonic()
        self._step_when_met: dict[int, int] = {}
        self._is_whole: dict[int, bool] = {}
        """Of each checkpoint that was seen, by its sequence number."""
        self._relaunched_for: int | None = None

    def look(self, has_finished: bool = False) -> None:
        known = len(self._dealt)
        while fault := self._log.dealt(len(self._dealt)):
            if len(self._dealt) > known:
                self._seen_at[-1] = self._looked_at  # It is over already, and took at most the time between the looks.
            self._dealt.append(fault)
            self._seen_at.append(time.monotonic())
            self._results[fault.number].dealt, self._results[fault.number].step = True, fault.step
        self._check_checkpoints(again=len(self._dealt) > known)
        for fault in self._dealt:
            if self._results[fault.number].recovery_s is None:
                self._look_for_recovery(fault, has_finished)
        self._looked_at = time.monotonic()

    def claim_relaunch(self) -> bool:
        """Whether the run has ended for a preemption of ours, for which it has not been launched again yet."""
        self.look()
        fault = self._dealt[-1] if self._dealt else None
        if not fault or Fault.PREEMPT not in fault.kinds or self._relaunched_for == fault.number:
            return False
        self._relaunched_for = fault.number
        end = read_events(self._paths)[-1]
        if isinstance(end, Ended) and end.diagnosis:
            self._results[fault.number].failure = end.diagnosis.cause
        return True

    def results(self, has_finished: bool) -> list[FaultResult]:
        """Once the run has ended. `same_losses` is left to the caller."""
        self.look(has_finished)
        on_purpose = {fault.saves for fault in self._dealt if Fault.DAMAGED_CHECKPOINT in fault.kinds}
        seen = {sequence: is_whole for sequence, is_whole in self._is_whole.items() if sequence not in on_purpose}
        for fault in self._dealt:
            result, following = self._results[fault.number], self._following(fault)
            result.unmet = [kind for kind in fault.kinds if kind.is_of_disk and not self._log.was_met(fault, kind)]
            result.took_effect = self._log.has_taken_effect(fault)
            later = [sequence for sequence in seen if sequence > fault.saves]
            if later:
                last = max(min(later), following.saves) if following else max(later)
                result.checkpoint_whole = all(seen[sequence] for sequence in seen if fault.saves <= sequence <= last)
        return self._results

    def _following(self, fault: DealtFault) -> DealtFault | None:
        return next(iter(self._dealt[fault.number + 1 : fault.number + 2]), None)

    def _check_checkpoints(self, again: bool) -> None:
        for checkpoint in list_checkpoints(self._paths.checkpoints):
            sequence = checkpoint.sequence
            if again or sequence not in self._is_whole:
                is_whole = not checksum_damage(checkpoint.path, checkpoint.manifest.files)
                if is_whole or read_checkpoint(checkpoint.path) == checkpoint:  # Otherwise it has just been pruned.
                    self._is_whole[sequence] = is_whole and self._is_whole.get(sequence, True)

    def _look_for_recovery(self, fault: DealtFault, has_finished: bool) -> None:
        following, latest = self._following(fault), latest_step(self._paths.metrics)
        trainings = [event for event in read_trainer_events(self._paths) if isinstance(event, TrainingStarted)]
        restarts = trainings[fault.trainings : following.trainings if following else None]
        if fault.ends_attempt and not restarts:
            return
        if following or has_finished:
            is_training = True  # The next fault comes only to a run that has got further.
        elif not latest:
            return
        elif fault.ends_attempt:
            # Not by the times: the line may be from before the restart, on another host or under another clock.
            restart = restarts[-1]
            is_training = latest.step > restart.step and latest.step != restart.step + restart.undone
        elif self._log.has_taken_effect(fault):
            # A step from before the ranks met the fault is no recovery from it.
            met_at = self._step_when_met.setdefault(fault.number, latest.step) if fault.must_be_met else 0
            is_training = latest.step > max(met_at, fault.step)
        else:
            return
        if not is_training:
            return
        result = self._results[fault.number]
        result.recovery_s = time.monotonic() - self._seen_at[fault.number]
        result.repeated = sum(restart.undone for restart in restarts)
        logger.info(f"  {' and '.join(fault.kinds)} at step {fault.step}: training after {duration(result.recovery_s)}")
