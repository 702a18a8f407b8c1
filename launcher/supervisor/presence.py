"""Which nodes have come and gone, under the schedulers that let the others run on when one is lost."""

import contextlib
import socket
from pathlib import Path

from launcher import formats
from launcher.errors import FailureKind
from launcher.retry import StorageError
from launcher.runs.control import ControlListing
from launcher.runs.events import Diagnosis
from launcher.runs.lease import node_lease
from launcher.runs.paths import RunPaths
from launcher.storage import RecordFile, read_range
from launcher.supervisor.diagnosis import lost_node

LOG_TAIL_BYTES = 2048
LINES_QUOTED = 3

AttemptId = tuple[str, int]
"""The leader's name, and the number of its attempt."""


class Presence(RecordFile):
    """What a follower leaves beside its lease, for whoever has to account for its loss."""

    FORMAT = formats.PRESENCE

    roll: str
    host: str
    attempt: AttemptId | None = None
    """The last that its ranks took part in."""


class Roll:
    """The nodes that were started together. The job's script writes `gone-NAME-RANK` when the command of one ends."""

    def __init__(self, paths: RunPaths, listing: ControlListing, name: str) -> None:
        self._paths = paths
        self._listing = listing
        self._name = name

    def gone(self) -> set[int]:
        """As of the last listing."""
        prefix = f"gone-{self._name}-"
        ranks = (name.removeprefix(prefix) for name in self._listing.names() if name.startswith(prefix))
        return {int(rank) for rank in ranks if rank.isdigit()}

    def sign(self, node: int, attempt: AttemptId | None = None) -> None:
        Presence(roll=self._name, host=socket.gethostname(), attempt=attempt).post(self._file(node))

    def presence(self, node: int) -> Presence | None:
        """None if fmlaunch has not run there since these nodes were started."""
        presence = Presence.peek(self._file(node))
        return presence if presence and presence.roll == self._name else None

    def diagnose(self, node: int, host: str) -> Diagnosis:
        """Why a node has not reported. `host` is the scheduler's name for it, if it has one."""
        if presence := self.presence(node):
            return lost_node(host or presence.host)
        host = host or f"node {node}"
        if node not in self.gone():
            hint = "If the nodes start that far apart, raise --start_timeout."
            return Diagnosis(FailureKind.NODE, "the node never joined the others.", hint, host=host)
        log, lines = self._paths.node_script_log(node), []
        with contextlib.suppress(StorageError):
            lines = read_range(log, -LOG_TAIL_BYTES, LOG_TAIL_BYTES).decode(errors="replace").splitlines()
        return Diagnosis(
            FailureKind.SCRIPT,
            "its command ended before fmlaunch started there.",
            "Check the setup lines, and that the host sees the same folders.",
            host=host,
            log=str(log if lines else self._paths.job_log),
            frames=[line[:200] for line in lines[-LINES_QUOTED:]],
            retry=False,
        )

    def _file(self, node: int) -> Path:
        return node_lease(self._paths.control, node).folder / "presence.json"
