"""A file of TensorBoard events."""

import io
import os
import socket
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from launcher.runs.append_log import AppendLog

FLUSH_SECONDS = 10


class EventFile:
    """Not torch's SummaryWriter, whose thread dies of one failed write, and then raises in the training loop."""

    def __init__(self, folder: str, first_step: int, flush_s: float = FLUSH_SECONDS) -> None:
        self._flush_s = flush_s
        name = f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}.{time.monotonic_ns()}"
        self.log = AppendLog(Path(folder, name).absolute(), has_lines=False)
        self._flushed_at = time.monotonic()
        self._add(Event(file_version="brain.Event:2"))
        self.void_after(first_step)
        self.log.flush()

    def void_after(self, step: int) -> None:
        """Hides what was written of later steps, before a restart or a rollback."""
        self._add(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def write(self, step: int, scalars: dict[str, float]) -> None:
        # One event for all of them: one each would cost a small model a tenth of its step.
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
        self._add(Event(step=step, summary=summary))
        if time.monotonic() - self._flushed_at > self._flush_s:
            self._flushed_at = time.monotonic()
            self.log.flush()

    def _add(self, event: Event) -> None:
        event.wall_time = time.time()
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        self.log.add(record.getvalue())
