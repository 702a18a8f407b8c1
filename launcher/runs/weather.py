"""Read errors, write errors, a full disk and a wrong clock, which a drill's processes bring on themselves.

They need no privilege, and so work on any cluster. Each lasts a moment, in every process that sees it dealt.
"""

import errno
import os
import random
import resource
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from launcher.runs.faults import DealtFault, Fault, FaultLog

LOOK_S = 0.05
ERRORS, ERROR_SHARE = 5, 0.3
FULL_S = 3
ROOM_WHEN_FULL_BYTES = 4096
CLOCK_STEP_S = 7200
WRITE_EVENTS = ("os.mkdir", "os.rename", "os.remove")
READ_EVENTS = ("os.listdir", "os.scandir")
TRUE_TIME = time.time


class Weather:
    def __init__(self, fault_file: Path, work_dir: str, is_rank: bool = True) -> None:
        """Only what a rank runs into is noted, since it is the ranks that read and write the checkpoints."""
        self._is_rank = is_rank
        self._log = FaultLog(Path(os.path.abspath(fault_file)))
        self._fault_file = fault_file
        self._work_dir = os.path.abspath(work_dir) + os.sep
        self._fault: DealtFault | None = None
        self._errors_left = {Fault.READ_ERRORS: 0, Fault.WRITE_ERRORS: 0}
        self._dice = random.Random()
        self._limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def begin(self) -> None:
        """For the rest of the process's life. It needs the main thread."""
        # The kernel sends this for each write that it refuses.
        signal.signal(signal.SIGXFSZ, lambda *_: self._note_met(Fault.FULL_DISK))
        signal.siginterrupt(signal.SIGXFSZ, False)
        self._watcher.start()
        sys.addaudithook(self._on_event)

    def _watch(self) -> None:
        while True:
            fault = DealtFault.peek(self._fault_file)
            if fault and fault != self._fault:
                self._fault = fault
                self._bring_on(fault)
            time.sleep(LOOK_S)

    def _bring_on(self, fault: DealtFault) -> None:
        self._errors_left = {kind: ERRORS * (kind in fault.kinds) for kind in self._errors_left}
        is_off = Fault.CLOCK_STEP in fault.kinds and fault.host == socket.gethostname()
        offset = CLOCK_STEP_S * (-1) ** fault.number * is_off
        time.time = lambda: TRUE_TIME() + offset
        if Fault.FULL_DISK in fault.kinds:
            # The kernel itself then cuts writes short, also those of torch's own code.
            resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM_WHEN_FULL_BYTES, self._limits[1]))
            time.sleep(FULL_S)
            resource.setrlimit(resource.RLIMIT_FSIZE, self._limits)

    def _note_met(self, kind: Fault) -> None:
        if self._is_rank and self._fault:
            self._log.note_met(self._fault, kind)

    def _on_event(self, event: str, arguments: tuple[object, ...]) -> None:
        if event == "open":
            is_write = isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        elif event in WRITE_EVENTS or event in READ_EVENTS:
            is_write = event in WRITE_EVENTS
        else:
            return
        kind = Fault.WRITE_ERRORS if is_write else Fault.READ_ERRORS
        path = arguments[0]
        if (
            not self._errors_left[kind]
            or not isinstance(path, str | Path)
            or threading.current_thread() is self._watcher
        ):
            return
        folder = os.path.dirname(os.path.abspath(path))
        if not (folder + os.sep).startswith(self._work_dir) or folder == str(self._log.folder):
            return
        if self._errors_left[kind] == ERRORS or self._dice.random() < ERROR_SHARE:  # The first is not left to chance.
            self._errors_left[kind] -= 1
            self._note_met(kind)
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
