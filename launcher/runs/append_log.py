"""A log that never ends the work that it describes."""

import logging
import os
import threading
from pathlib import Path

from launcher.storage import ends_in_newline

logger = logging.getLogger(__name__)

OPEN_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT
MOST_PENDING_BYTES = 2**25


class AppendLog:
    """What cannot be written waits in memory for the next write, which goes on from the very byte. Thread-safe."""

    def __init__(self, path: Path, has_lines: bool = True) -> None:
        self.path = path
        self._may_end_in_half_a_line = has_lines
        self._pending = bytearray()
        self._is_failing = False
        self._lock = threading.Lock()

    @property
    def waiting_bytes(self) -> int:
        return len(self._pending)

    def add(self, record: bytes) -> None:
        """Without writing yet. If too much is waiting, the record is dropped whole."""
        with self._lock:
            if len(self._pending) < MOST_PENDING_BYTES:
                self._pending += record

    def write(self, record: bytes) -> None:
        self.add(record)
        self.flush()

    def flush(self) -> None:
        with self._lock:
            try:
                if self._pending:
                    self._append_pending()
                self._is_failing = False
            except OSError as error:
                if not self._is_failing:
                    logger.warning(f"cannot write {self.path} ({error.strerror}); that is made up for once it can be.")
                    self._is_failing = True

    def _append_pending(self) -> None:
        try:
            descriptor = os.open(self.path, OPEN_FLAGS, 0o666)
        except FileNotFoundError:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, OPEN_FLAGS, 0o666)
        try:
            if self._may_end_in_half_a_line and not ends_in_newline(descriptor):
                self._pending[:0] = b"\n"
            self._may_end_in_half_a_line = False
            while self._pending:
                del self._pending[: os.write(descriptor, self._pending)]
        finally:
            os.close(descriptor)
