"""What this node's ranks last reported, and whether they have been silent for too long."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from launcher import progress
from launcher.config.launching import RecoverySettings
from launcher.runs.heartbeat import Heartbeat, OwnPhase, Phase, beat_file

SLOW_STEP_FACTOR = 3
# The supervisor looks ten times a second. After a longer gap than this, it was itself not running.
SUSPENDED_AFTER_S = 5
STACK_DUMP_WAIT_S = 1
BEAT_BYTES = 4096
UNSENT_STOP = "stop.unsent"


class Heartbeats:
    """Everything here is by local rank."""

    def __init__(
        self, folder: Path, ranks: int, recovery: RecoverySettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.beats: dict[int, Heartbeat] = {}
        self.processes: dict[int, psutil.Process] = {}
        self._folder = folder
        self._ranks = ranks
        self._recovery = recovery
        self._clock = clock
        self._last_change = self._last_look = clock()
        self._longest_step = 0.0
        self._last_step = self._last_change
        self._heard_at: dict[int, float] = {}
        # These take their room now. Should the disk fill up, a rank writes over its file, and a stop is a rename.
        with contextlib.suppress(OSError):
            (folder / UNSENT_STOP).touch()
            for local_rank in range(ranks):
                beat_file(folder, local_rank).write_text(" " * BEAT_BYTES)

    def refresh(self) -> None:
        now = self._clock()
        if now - self._last_look > SUSPENDED_AFTER_S:
            self._last_change = now  # The whole job was suspended, and this process with it.
        self._last_look = now
        for local_rank in range(self._ranks):
            beat = Heartbeat.peek(beat_file(self._folder, local_rank))
            earlier = self.beats.get(local_rank)
            # Not by equality: a loss of NaN differs even from itself.
            if not beat or (earlier and beat.time == earlier.time):
                continue
            if self.phases() == {Phase.TRAINING}:
                self._longest_step = max(self._longest_step, now - self._last_change)
            if not earlier or beat.step != earlier.step:
                self._last_step = now
            self.beats[local_rank] = beat
            self._heard_at[local_rank] = now
            self._last_change = now
            if local_rank not in self.processes:
                with contextlib.suppress(psutil.Error):
                    self.processes[local_rank] = psutil.Process(beat.pid)

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / UNSENT_STOP).rename(self._folder / "stop")

    def since_step(self) -> float:
        return self._clock() - self._last_step

    def last_heard_first(self, local_ranks: Iterable[int]) -> list[int]:
        """In the order of their last reports. Within one look, their own times tell."""

        def heard(local_rank: int) -> tuple[float, float, int]:
            beat = self.beats.get(local_rank)
            return self._heard_at.get(local_rank, math.inf), beat.time if beat else 0, local_rank

        return sorted(local_ranks, key=heard)

    def phases(self) -> set[Phase | OwnPhase]:
        return {beat.phase for beat in self.beats.values()}

    def is_alive(self, local_rank: int) -> bool:
        try:
            process = self.processes[local_rank]
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except (KeyError, psutil.Error):
            return False

    def failed_ranks(self) -> list[int]:
        """Those that raised an error, or went away without reporting that they were done."""
        gone = [local_rank for local_rank in self.beats if not self.is_alive(local_rank)]
        if gone:
            self.refresh()  # Its last report may have come since the last look.
        return [
            local_rank
            for local_rank, beat in self.beats.items()
            if beat.phase is Phase.FAILED or (local_rank in gone and beat.phase is not Phase.DONE)
        ]

    def silence(self) -> float | None:
        """How long all ranks have been silent, if that is longer than their phase allows."""
        if not self.beats or not self._recovery.hang_timeout:
            return None
        silent = self._clock() - self._last_change
        return silent if silent > max(map(self._allowance, self.phases())) else None

    def _allowance(self, phase: Phase | OwnPhase) -> float:
        if phase is Phase.TRAINING:
            return max(self._recovery.hang_timeout, SLOW_STEP_FACTOR * self._longest_step)
        if phase in (Phase.SAVING, Phase.DONE):
            return self._recovery.save_timeout
        return self._recovery.start_timeout

    def dump_stacks(self) -> dict[int, str]:
        """Each live rank's Python stacks. Empty for one that cannot answer, because it is frozen."""
        files = {rank: self._folder / f"stack-{rank}" for rank in self.beats if self.is_alive(rank)}
        for local_rank in files:
            with contextlib.suppress(psutil.Error):
                self.processes[local_rank].send_signal(progress.STACK_SIGNAL)
        deadline = time.monotonic() + STACK_DUMP_WAIT_S
        while time.monotonic() < deadline and not all(map(_dump_in, files.values())):
            time.sleep(0.05)
        time.sleep(0.05)  # For the rest of a dump that has only begun.
        return {local_rank: _dump_in(path) for local_rank, path in files.items()}


def _dump_in(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
