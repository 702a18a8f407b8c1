"""The output of torchrun and of each rank: copied to the log folder, and shown."""

import ctypes
import logging
import os
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from launcher import console
from launcher.launch.topology import Topology
from launcher.runs.append_log import AppendLog
from launcher.runs.control import Pacer
from launcher.runs.paths import RunPaths

TAIL_LINES = 200
READ_BYTES = 2**22
FREED_AT_ONCE_BYTES = 2**18
PUNCH_HOLE = 0x02 | 0x01  # FALLOC_FL_PUNCH_HOLE, which needs FALLOC_FL_KEEP_SIZE.
# A node appends to one of its logs so often, after the first few times; and to any that has this much waiting.
LOG_WRITE_S, LOG_WRITE_BURST = 5, 20
LOG_WAITING_BYTES = 2**22
# torch puts this before each line of a rank's traceback.
TRACEBACK_LINE = re.compile(r"\[rank\d+\]:")

_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)


@dataclass(frozen=True)
class Line:
    level: int
    text: str


@dataclass
class Stream:
    """A file that a process is writing."""

    file: BinaryIO
    log: AppendLog
    local_rank: int | None
    is_stdout: bool = False
    unfinished: bytes = b""
    freed_bytes: int = 0
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=TAIL_LINES))

    def read_lines(self, last: bool) -> list[Line]:
        """The lines that are new, which are also added to `log`. Unless `last`, an unfinished one waits."""
        text = self.unfinished + self.file.read(READ_BYTES)
        self._free_what_was_read()
        # A bar such as tqdm's ends its lines with \r.
        end = len(text) if last or len(text) > READ_BYTES else max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        whole, self.unfinished = text[:end], text[end:]
        if not whole:
            return []
        if not whole.endswith((b"\n", b"\r")):
            whole += b"\n"
        tagged = [console.split_level(line) for line in whole.splitlines(keepends=True)]
        self.log.add(b"".join(line for _, line in tagged))
        lines = [Line(level, line.rstrip(b"\r\n").decode(errors="replace")) for level, line in tagged]
        lines = [line for line in lines if line.text]
        self.tail.extend(line.text for line in lines)
        return lines

    @property
    def has_more(self) -> bool:
        return self.file.tell() < os.fstat(self.file.fileno()).st_size

    def _free_what_was_read(self) -> None:
        """Or a talkative job would fill the node's temporary folder. The writer's place in the file stays as it is."""
        if _fallocate and self.file.tell() - self.freed_bytes >= FREED_AT_ONCE_BYTES:
            self.freed_bytes = self.file.tell()
            _fallocate(self.file.fileno(), PUNCH_HOLE, ctypes.c_int64(0), ctypes.c_int64(self.freed_bytes))


class Output:
    def __init__(self, paths: RunPaths, topology: Topology, scratch: Path, bundled: bool, bar_is_drawn: bool) -> None:
        self.paths = paths
        self.topology = topology
        self.scratch = scratch
        self.bundled = bundled
        self.bar_is_drawn = bar_is_drawn
        self.torchrun_path = scratch / "torchrun.log"
        self._logs: deque[AppendLog] = deque()
        """The one that was written longest ago first."""
        self._writing = Pacer(LOG_WRITE_S, LOG_WRITE_BURST)
        self.torchrun = Stream(self.torchrun_path.open("w+b"), self._log_at(paths.node_log(topology.node_rank)), None)
        self.ranks: dict[Path, Stream] = {}

    @property
    def variables(self) -> dict[str, str]:
        """torchrun reads its options from PET_* too, which keeps these out of the printed command."""
        return {"PET_REDIRECTS": "3", "PET_LOG_DIR": str(self.scratch / "ranks"), "PYTHONUNBUFFERED": "1"}

    def stderr_tail(self, local_rank: int) -> str:
        streams = (one for one in self.ranks.values() if one.local_rank == local_rank and not one.is_stdout)
        return "\n".join(line for stream in streams for line in stream.tail)

    def pump(self, last: bool = False) -> None:
        """Copy and show what has been written since the last call."""
        if len(self.ranks) < 2 * self.topology.nproc_per_node:
            self._open_new_streams()
        # torchrun's own words, mostly a traceback of itself, are only kept for the diagnosis.
        self.torchrun.read_lines(last)
        for stream in self.ranks.values():
            rank = self.topology.global_rank(stream.local_rank or 0)
            for line in stream.read_lines(last):
                if self._is_shown(line, rank):
                    console.relay(f"[rank {rank}] {line.text}" if rank else line.text, stream.is_stdout)
        for log in [log for log in self._logs if log.waiting_bytes]:
            if last or log.waiting_bytes > LOG_WAITING_BYTES or self._writing.allows():
                log.flush()
                self._logs.remove(log)
                self._logs.append(log)

    def close(self, keeps_logs: bool) -> None:
        if keeps_logs:
            self._open_new_streams()
            while any(stream.has_more for stream in (self.torchrun, *self.ranks.values())):
                self.pump()
            self.pump(last=True)
        for stream in (self.torchrun, *self.ranks.values()):
            stream.file.close()

    def adopt(self, *logs: AppendLog) -> None:
        """They then take turns with the ranks' logs, and so add no requests to the file system."""
        self._logs.extend(logs)

    def add_to_log(self, local_rank: int, text: str) -> None:
        self._log_at(self.paths.rank_log(self.topology.global_rank(local_rank))).add(text.encode(errors="replace"))

    def _log_at(self, path: Path) -> AppendLog:
        if not any(log.path == path for log in self._logs):
            self._logs.append(AppendLog(path))
        return next(log for log in self._logs if log.path == path)

    def _open_new_streams(self) -> None:
        for path in set(self.scratch.glob("ranks/*/attempt_*/*/std*.log")) - self.ranks.keys():
            local_rank = int(path.parent.name)
            log = self._log_at(self.paths.rank_log(self.topology.global_rank(local_rank)))
            self.ranks[path] = Stream(path.open("r+b"), log, local_rank, is_stdout=path.name == "stdout.log")

    def _is_shown(self, line: Line, rank: int) -> bool:
        if not self.bundled:
            return True
        if rank != 0:
            return False
        if line.level >= logging.ERROR or TRACEBACK_LINE.match(line.text):
            return False  # The diagnosis sums these up.
        return not (self.bar_is_drawn and line.level == console.ROUTINE)
