"""How the supervisors of a job's nodes end an attempt together, through the run folder.

Node 0 leads. It announces each attempt on the board, gathers a report from every node, and gives one verdict, so
that all nodes restart, stop or fail alike. torchrun cannot do this when the node with its store dies.
"""

import contextlib
import os
import time
from pathlib import Path

from pydantic import Field

from launcher import formats
from launcher.runs.events import Diagnosis
from launcher.runs.lease import node_lease
from launcher.runs.paths import RunPaths
from launcher.storage import Record, RecordFile
from launcher.strenum import StrEnum
from launcher.supervisor.diagnosis import RankStack

POLL_S = 0.1
REPORT_WAIT_S = 15
# NFS may show a new file a minute late.
VERDICT_WAIT_S = 90
# A node that has only just been started may not hold its lease yet.
LEASE_GRACE_S = 1

AttemptId = tuple[str, int]
"""The leader's name, and the number of its attempt."""


class AbortReason(StrEnum):
    """Why the other nodes should end their part of an attempt."""

    CRASH = "crash"
    HANG = "hang"
    """They dump their ranks' stacks first."""


class NodeReport(Record):
    """How one node's part of an attempt ended."""

    node: int
    host: str = ""
    clean: bool = False
    """torchrun exited with 0."""
    stopped: bool = False
    """The ranks ended early because they were asked to."""
    step: int = 0
    failures: list[Diagnosis] = Field(default_factory=list)
    silence: float | None = None
    """For how long its ranks were silent, if that is why it ended them."""
    stacks: list[RankStack] = Field(default_factory=list)


class Verdict(Record):
    status: int | None
    """The exit status; None to start again."""
    port: int | None = None


class Board(RecordFile):
    """The leader's word on the current attempt."""

    FORMAT = formats.ATTEMPT_BOARD

    leader: str
    number: int
    abort: AbortReason | None = None
    verdict: Verdict | None = None
    port: int | None = None
    """That of the last verdict, for a follower that missed it."""

    @property
    def attempt(self) -> AttemptId:
        return self.leader, self.number


class PostedReport(RecordFile):
    FORMAT = formats.NODE_REPORT

    attempt: AttemptId
    report: NodeReport


def _board_path(paths: RunPaths) -> Path:
    return paths.control / "attempt.json"


def _reports_folder(paths: RunPaths) -> Path:
    return paths.control / "reports"


class Leader:
    """For each attempt: `open`, `abort_reason` while it runs, `gather`, `close`."""

    def __init__(self, paths: RunPaths, nnodes: int) -> None:
        self._paths = paths
        self._nnodes = nnodes
        self._board = Board(leader=os.urandom(6).hex(), number=0)
        self._reports: dict[int, NodeReport] = {}

    def open(self) -> None:
        self._reports = {}
        folder = _reports_folder(self._paths)
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            path.unlink(missing_ok=True)
        self._announce(Board(leader=self._board.leader, number=self._board.number + 1, port=self._board.port))

    def abort_reason(self) -> AbortReason | None:
        """Takes in new reports. After the first that is not clean, every node is told to end its part."""
        if self._nnodes > 1:
            folder = _reports_folder(self._paths)
            taken = {f"{node}.json" for node in self._reports}
            for name in set(os.listdir(folder)) - taken:
                posted = None if name.startswith(".") else PostedReport.read(folder / name)
                if posted and posted.attempt == self._board.attempt:
                    self._take(posted.report)
        return self._board.abort

    def gather(self, own: NodeReport, patience: float) -> list[NodeReport]:
        """All reports by node, but for those of nodes that stay silent. After a failure they get little time."""
        self._take(own)
        began = time.monotonic()
        deadline = began + patience
        while len(self._reports) < self._nnodes and time.monotonic() < deadline:
            time.sleep(POLL_S)
            if self.abort_reason():
                deadline = min(deadline, time.monotonic() + REPORT_WAIT_S)
            if time.monotonic() - began > LEASE_GRACE_S and not self._could_still_report():
                break
        return [self._reports[node] for node in sorted(self._reports)]

    def close(self, verdict: Verdict) -> None:
        self._announce(self._board.model_copy(update={"verdict": verdict, "port": verdict.port}))

    def _could_still_report(self) -> bool:
        missing = set(range(self._nnodes)) - self._reports.keys()
        return any(node_lease(self._paths.control, node).holder() for node in missing)

    def _take(self, report: NodeReport) -> None:
        self._reports[report.node] = report
        if not report.clean and not self._board.abort:
            reason = AbortReason.HANG if report.silence else AbortReason.CRASH
            self._announce(self._board.model_copy(update={"abort": reason}))

    def _announce(self, board: Board) -> None:
        self._board = board
        if self._nnodes > 1:
            with contextlib.suppress(OSError):  # On a full disk the others give up by themselves.
                board.write(_board_path(self._paths), durable=False)


class Follower:
    """For each attempt: `abort_reason` while it runs, `await_verdict`, and `open` for the next."""

    def __init__(self, paths: RunPaths) -> None:
        self._paths = paths
        self._attempt: AttemptId | None = None
        self._verdict: Verdict | None = None
        # The board may still show the end of an earlier attempt, which is none of this node's business.
        board = Board.read(_board_path(paths))
        self._past_attempt = board.attempt if board and (board.abort or board.verdict) else None

    def open(self) -> None:
        self._past_attempt = self._attempt or self._past_attempt
        self._attempt = None
        self._verdict = None

    def abort_reason(self) -> AbortReason | None:
        """Reads the board."""
        board = Board.read(_board_path(self._paths))
        if not board or board.attempt == self._past_attempt:
            return None
        if self._attempt and self._attempt[0] == board.leader and self._attempt != board.attempt:
            # The leader has gone on to the next attempt, so its verdict on this one was a restart.
            self._verdict = Verdict(status=None, port=board.port)
            return AbortReason.CRASH
        self._attempt = board.attempt
        self._verdict = board.verdict
        if board.verdict and not board.abort:
            return AbortReason.CRASH
        return board.abort

    def await_verdict(self, report: NodeReport, patience: float) -> Verdict | None:
        """Posts `report`. None if no leader shows up: it is dead, or the nodes do not share this folder."""
        began, posted_for = time.monotonic(), None
        while True:
            self.abort_reason()
            if self._verdict:
                return self._verdict
            if self._attempt is None:
                # A clean part needs no verdict from a leader that it has never seen.
                allowed = 0.0 if report.clean else REPORT_WAIT_S
            else:
                allowed = patience if report.clean else VERDICT_WAIT_S
                if posted_for != self._attempt:
                    posted_for = self._attempt
                    self._post(PostedReport(attempt=self._attempt, report=report))
                if not node_lease(self._paths.control, 0).holder():
                    self.abort_reason()  # Its last act may have been the verdict.
                    return self._verdict
            if time.monotonic() - began >= allowed:
                return None
            time.sleep(POLL_S)

    def _post(self, posted: PostedReport) -> None:
        with contextlib.suppress(OSError):
            posted.write(_reports_folder(self._paths) / f"{posted.report.node}.json", durable=False)
