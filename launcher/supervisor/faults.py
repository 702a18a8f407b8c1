"""Dealing a drill's faults. A node's supervisor does that to its own processes, so it works under any scheduler."""

import contextlib
import os
import shutil
import signal
import socket
import time
from pathlib import Path

import psutil

from launcher.launch.plan import LaunchPlan
from launcher.retry import retrying
from launcher.runs.checkpoints import UNFINISHED, list_checkpoints
from launcher.runs.events import Started, read_events
from launcher.runs.faults import FAULT_VARIABLE, DealtFault, Fault, FaultLog, FaultSchedule
from launcher.runs.heartbeat import Phase
from launcher.runs.metrics import TrainingStarted, read_trainer_events
from launcher.supervisor.heartbeats import Heartbeats

SAVE_WATCH_S = 1
# More than from one of the drill's saves to the next.
STEPS_BETWEEN_FAULTS = 12
# The next fault would end one of the disk that no rank has run into yet.
STEPS_TO_TAKE_EFFECT = 45
DAMAGE_EVERY_BYTES = 2048
WITH_KILL = (Fault.KILL_RANK, Fault.KILL_IN_SAVE, Fault.READ_ERRORS, Fault.DAMAGED_CHECKPOINT)


class FaultDealer:
    def __init__(self, plan: LaunchPlan, heartbeats: Heartbeats) -> None:
        self._plan = plan
        self._paths = plan.paths
        self._heartbeats = heartbeats
        schedule = FaultSchedule.read(plan.paths.fault_schedule)
        self._faults = schedule.faults if schedule else []
        self._last = DealtFault.read(plan.paths.dealt_fault)
        self._log = FaultLog(plan.paths.dealt_fault)
        self._has_ended_attempt = False

    @property
    def variables(self) -> dict[str, str]:
        """For the ranks."""
        return {FAULT_VARIABLE: str(self._paths.absolute().dealt_fault)}

    def deal(self) -> None:
        """The next fault, if it is this node's and its time has come."""
        last = self._last = DealtFault.peek(self._paths.dealt_fault) or self._last
        number = last.number + 1 if last else 0
        if number >= len(self._faults) or self._has_ended_attempt:
            return
        fault = self._faults[number]
        local_rank = self._plan.topology.local_rank(fault.rank)
        if local_rank is None or local_rank not in self._heartbeats.processes:
            return
        beat = self._heartbeats.beats[local_rank]
        earliest = max(fault.step, last.step + STEPS_BETWEEN_FAULTS if last else 0)
        if beat.phase not in (Phase.TRAINING, Phase.SAVING) or beat.step < earliest:
            return
        if last and beat.step < last.step + STEPS_TO_TAKE_EFFECT and not self._log.has_taken_effect(last):
            return
        attempts = sum(isinstance(event, Started) for event in read_events(self._paths))
        if last and last.attempts == attempts and last.ends_attempt:
            return  # Another node's has yet to take effect.
        trainings = sum(isinstance(event, TrainingStarted) for event in read_trainer_events(self._paths))
        if Fault.KILL_IN_SAVE in fault.kinds and not self._await_save():
            return
        with contextlib.suppress(psutil.Error):
            self._strike(fault.kinds, self._heartbeats.processes[local_rank])
        latest = next(iter(list_checkpoints(self._paths.checkpoints)), None)
        if latest and Fault.DAMAGED_CHECKPOINT in fault.kinds:
            _damage(latest.path / max(latest.tensor_files))
        self._has_ended_attempt = fault.ends_attempt
        self._last = DealtFault(
            kinds=fault.kinds,
            rank=fault.rank,
            step=beat.step,
            number=number,
            host=socket.gethostname(),
            attempts=attempts,
            trainings=trainings,
            saves=latest.sequence if latest else 0,
        )
        self._log.add(self._last)

    def _strike(self, kinds: tuple[Fault, ...], worker: psutil.Process) -> None:
        torchrun = psutil.Process(worker.ppid())
        if any(kind in WITH_KILL for kind in kinds):
            worker.kill()
        elif Fault.FREEZE in kinds:
            worker.suspend()
        if Fault.PREEMPT in kinds:
            os.kill(os.getpid(), signal.SIGUSR1)
        cache = Path(self._plan.job.paths.cache_dir)
        if Fault.DAMAGED_CACHE in kinds:
            for shard in cache.rglob("*.shard"):
                _damage(shard)
        if Fault.DELETED_CACHE in kinds:
            for index in cache.rglob("*.pieces"):
                os.truncate(index, 0)  # On a local disk, a file that is open would outlive its name.
            shutil.rmtree(cache, ignore_errors=True)
        if Fault.KILL_TORCHRUN in kinds:
            torchrun.kill()

    def _await_save(self) -> bool:
        """A small model's save is over between two of the supervisor's usual looks."""
        deadline = time.monotonic() + SAVE_WATCH_S
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if any(self._paths.checkpoints.glob(f"{UNFINISHED}[0-9]*")):
                    return True
            time.sleep(0.002)
        return False


def _damage(path: Path) -> None:
    """Flips a bit here and there."""

    def flip() -> None:
        with path.open("r+b") as file:
            content = bytearray(file.read())
            content[::DAMAGE_EVERY_BYTES] = bytes(byte ^ 1 for byte in content[::DAMAGE_EVERY_BYTES])
            file.seek(0)
            file.write(content)

    retrying(flip, f"damage {path}")
