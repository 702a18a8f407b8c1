"""Carrying what a user's script reports from the node's scratch folder to metrics.jsonl and TensorBoard."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import formats, progress
from launcher.launch.plan import LaunchPlan
from launcher.runs.append_log import AppendLog
from launcher.runs.events import Started, read_events
from launcher.runs.reported import ATTEMPT
from launcher.storage import parse_lines
from launcher.supervisor.output import Output

if TYPE_CHECKING:
    from launcher.runs.event_file import EventFile


class MetricsRelay:
    """It finds something only on the node that has rank 0. The bundled entry point writes its metrics itself."""

    def __init__(self, plan: LaunchPlan, scratch: Path, output: Output) -> None:
        self._output = output
        self._paths = plan.paths
        self._source = None if plan.entry_point.is_bundled else scratch / "metrics"
        self._offset = 0
        self._attempt = 0
        self._is_first = False
        self._log = AppendLog(plan.paths.metrics)
        self._events: EventFile | None = None

    @property
    def variables(self) -> dict[str, str]:
        return {progress.METRICS_VARIABLE: str(self._source or "")}

    def pump(self, now: bool = False) -> None:
        """Unless `now`, the two files are written when their turn among the node's logs comes."""
        if not (self._source and self._source.exists()):
            return
        with self._source.open("rb") as file:
            file.seek(self._offset)
            text = file.read()
        text = text[: text.rfind(b"\n") + 1]
        self._offset += len(text)
        for line in parse_lines(text, formats.METRICS, self._source):
            if not self._attempt:
                self._attempt = sum(isinstance(event, Started) for event in read_events(self._paths))
                self._is_first = not self._paths.metrics.exists()
                self._output.adopt(self._log)
            self._log.add(json.dumps({**line, ATTEMPT: self._attempt}).encode() + b"\n")
            step, _ = line.pop("step"), line.pop("time")
            if step or self._is_first:  # TensorBoard would take a second step 0 for a new beginning.
                (self._events or self._open_events(step)).write(step, line)
        if now:
            self._log.flush()
        if now and self._events:
            self._events.log.flush()

    def _open_events(self, step: int) -> "EventFile":
        from launcher.runs.event_file import EventFile  # A supervisor that relays nothing is spared TensorBoard.

        self._events = EventFile(str(self._paths.tensorboard), first_step=step - 1, flush_s=math.inf)
        self._output.adopt(self._events.log)
        return self._events
