"""The output of torchrun and of each rank: copied to the log folder, and shown."""

import contextlib
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from launcher.console import say
from launcher.launch.plan import LaunchPlan

TAIL_LINES = 200
# What the progress bar already shows, or would scroll out of sight.
ROUTINE = ("step ", "inspect ", "preparing: ")


@dataclass
class Stream:
    """A file that a process is writing."""

    file: BinaryIO
    log: Path
    local_rank: int | None
    is_stdout: bool = False
    unfinished: bytes = b""
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=TAIL_LINES))

    def read_lines(self, last: bool) -> list[str]:
        chunk = self.file.read(-1 if last else 2**22)
        text = self.unfinished + chunk
        # A bar such as tqdm's ends its lines with \r.
        end = len(text) if last else max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        whole, self.unfinished = text[:end], text[end:]
        if whole:
            with contextlib.suppress(OSError), self.log.open("ab") as log:
                log.write(whole + b"\n" * (not whole.endswith((b"\n", b"\r"))))
        lines = [line.decode(errors="replace") for line in whole.splitlines() if line]
        self.tail.extend(lines)
        return lines


class Output:
    def __init__(self, plan: LaunchPlan, scratch: Path, bar_is_drawn: bool) -> None:
        self.plan, self.scratch = plan, scratch
        self.hide_routine = bar_is_drawn and plan.settings.bundled
        self.agent_path = scratch / "torchrun.log"
        self.agent = Stream(self.agent_path.open("w+b"), plan.paths.node_log(plan.node_rank), None)
        self.ranks: dict[Path, Stream] = {}

    @property
    def variables(self) -> dict[str, str]:
        """torchrun reads its options from PET_* too, which keeps these out of the printed command."""
        return {"PET_REDIRECTS": "3", "PET_LOG_DIR": str(self.scratch / "ranks"), "PYTHONUNBUFFERED": "1"}

    def rank_of(self, local_rank: int) -> int:
        return self.plan.node_rank * self.plan.n_gpus + local_rank

    def tail(self, local_rank: int) -> str:
        errors = (one for one in self.ranks.values() if one.local_rank == local_rank and not one.is_stdout)
        return "\n".join(line for stream in errors for line in stream.tail)

    def pump(self, last: bool = False) -> None:
        if len(self.ranks) < 2 * self.plan.n_gpus:
            for path in set(self.scratch.glob("ranks/*/attempt_*/*/std*.log")) - self.ranks.keys():
                local_rank = int(path.parent.name)
                log = self.plan.paths.rank_log(self.rank_of(local_rank))
                self.ranks[path] = Stream(path.open("rb"), log, local_rank, path.name == "stdout.log")
        # torchrun's own words, mostly a traceback of itself, are kept for the diagnosis.
        self.agent.read_lines(last)
        for stream in self.ranks.values():
            rank = self.rank_of(stream.local_rank or 0)
            for line in stream.read_lines(last):
                if self._is_shown(line, rank):
                    say(f"[rank {rank}] {line}" if rank else line, stream.is_stdout)

    def close(self) -> None:
        self.pump(last=True)
        for stream in (self.agent, *self.ranks.values()):
            stream.file.close()

    def _is_shown(self, line: str, rank: int) -> bool:
        if not self.plan.settings.bundled:
            return True
        # The diagnosis sums up errors. torch marks each line of a rank's traceback.
        is_error = re.match(r"\[rank\d+\]:|error: ", line)
        return rank == 0 and not is_error and not (self.hide_routine and line.startswith(ROUTINE))
