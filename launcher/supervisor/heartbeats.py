"""What this node's ranks last reported, and whether they have been silent for too long."""

import contextlib
import time
from pathlib import Path

import psutil

from launcher import progress
from launcher.config.launching import LaunchSettings
from launcher.storage import Json, read_json

SLOW_STEP_FACTOR = 3


class Heartbeats:
    def __init__(self, scratch: Path, launch: LaunchSettings) -> None:
        self.scratch, self.launch = scratch, launch
        self.beats: dict[int, Json] = {}
        self.processes: dict[int, psutil.Process] = {}
        self._last_change = self._last_look = time.monotonic()
        self._longest_step = 0.0

    def refresh(self) -> None:
        now = time.monotonic()
        if now - self._last_look > 5:
            self._last_change = now  # The whole job was suspended, and this process with it.
        self._last_look = now
        for local_rank in range(self.launch.n_gpus or 1):
            beat = read_json(self.scratch / f"beat-{local_rank}")
            if beat and beat != self.beats.get(local_rank):
                if self.phases() == {progress.TRAINING}:
                    self._longest_step = max(self._longest_step, now - self._last_change)
                self.beats[local_rank], self._last_change = beat, now
                with contextlib.suppress(psutil.Error):
                    if local_rank not in self.processes:
                        self.processes[local_rank] = psutil.Process(beat["pid"])

    def phases(self) -> set[str]:
        return {beat["phase"] for beat in self.beats.values()}

    def is_alive(self, local_rank: int) -> bool:
        try:
            process = self.processes[local_rank]
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except (KeyError, psutil.Error):
            return False

    def casualties(self) -> list[int]:
        """Ranks that raised an error, or went away without a farewell."""
        gone = [local_rank for local_rank in self.beats if not self.is_alive(local_rank)]
        if gone:
            self.refresh()  # Its farewell may have come since the last look.
        ended = {rank: beat["phase"] for rank, beat in self.beats.items()}
        return [
            rank
            for rank, phase in ended.items()
            if phase == progress.FAILED or (rank in gone and phase != progress.DONE)
        ]

    def silence(self) -> float | None:
        """How long all ranks have been silent, if that is longer than their phase allows."""
        if not self.beats or not self.launch.hang_timeout:
            return None
        training = max(self.launch.hang_timeout, SLOW_STEP_FACTOR * self._longest_step)
        own = {
            progress.TRAINING: training,
            progress.SAVING: self.launch.save_timeout,
            progress.DONE: self.launch.save_timeout,
        }
        allowance = max(own.get(phase, self.launch.start_timeout) for phase in self.phases())
        silent = time.monotonic() - self._last_change
        return silent if silent > allowance else None

    def dump_stacks(self) -> dict[int, str]:
        """Each live rank's Python stacks. Empty for one that cannot answer, because it is frozen."""
        files = {rank: self.scratch / f"stack-{rank}" for rank in self.beats if self.is_alive(rank)}
        for local_rank in files:
            with contextlib.suppress(psutil.Error):
                self.processes[local_rank].send_signal(progress.STACK_SIGNAL)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and not all(path.stat().st_size for path in files.values()):
            time.sleep(0.05)
        time.sleep(0.05)
        return {local_rank: path.read_text(errors="replace") for local_rank, path in files.items()}
