"""How the supervisors of a job's nodes end an attempt together, through the run folder.

Node 0 leads. It announces each attempt on the board, gathers a report from every node, and gives one verdict, so
that all nodes restart, stop or fail alike. torchrun cannot do this when the node with its store dies.

Each announcement and each report is a file under a new name, which no cache can hold an older version of.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from launcher import formats
from launcher.retry import StorageError, retrying
from launcher.runs.control import CALM_POLL_S, ControlListing, quick_poll_s
from launcher.runs.events import Diagnosis
from launcher.runs.lease import node_lease
from launcher.runs.paths import RunPaths
from launcher.storage import Record, RecordFile, write_json
from launcher.strenum import StrEnum
from launcher.supervisor.diagnosis import RankStack
from launcher.supervisor.presence import AttemptId, Roll

REPORT_WAIT_S = 15
VERDICT_WAIT_S = 90
# A node that has only just been started may not hold its lease yet.
LEASE_GRACE_S = 1
LEASE_LOOK_S = 2
BOARD_NAME = re.compile(r"board-(\d+)-\w+\.json")
ALARM = "alarm-"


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
    """The earliest first."""
    since_step: float = 0
    """Seconds from its last step to its end. Ranks step together, so this tells which node ended first."""
    silence: float | None = None
    """For how long its ranks were silent, if that is why it ended them."""
    stacks: list[RankStack] = Field(default_factory=list)
    flight_records: str = ""
    """The folder in which it has left dumps of NCCL's flight recorder."""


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


def _latest_board(names: frozenset[str]) -> tuple[int, str]:
    """Its serial number, and its file's name."""
    boards = ((int(match[1]), name) for name in names if (match := BOARD_NAME.fullmatch(name)))
    return max(boards, default=(0, ""))


def _alarm_name(attempt: AttemptId) -> str:
    """Of an empty file, which says that the reports are worth a look."""
    return f"{ALARM}{attempt[0]}-{attempt[1]}"


def _reports_folder(paths: RunPaths) -> Path:
    return paths.control / "reports"


class Leader:
    """For each attempt: `open`, `abort_reason` while it runs, `gather`, `close`."""

    def __init__(self, paths: RunPaths, nnodes: int, listing: ControlListing, roll: Roll | None = None) -> None:
        self._paths = paths
        self._nnodes = nnodes
        self._listing = listing
        self._roll = roll
        self._board = Board(leader=os.urandom(6).hex(), number=0)
        self._serial = _latest_board(listing.names(now=True))[0]
        self._is_posted = True
        self._reports: dict[int, NodeReport] = {}
        self._files_read: set[str] = set()

    def open(self) -> None:
        self._reports, self._files_read = {}, set()
        self._announce(Board(leader=self._board.leader, number=self._board.number + 1, port=self._board.port))

    def abort_reason(self) -> AbortReason | None:
        """Once a report is not clean, or a node is gone, every node is told to end its part."""
        if self._nnodes > 1 and _alarm_name(self._board.attempt) in self._listing.names():
            self._take_reports()
        self._notice_losses()
        self._post()
        return self._board.abort

    def gather(self, own: NodeReport, patience: float) -> list[NodeReport]:
        """All reports by node, but for those of nodes that stay silent. After a failure they get little time."""
        self._take(own)
        deadline = time.monotonic() + patience
        look_at_leases = time.monotonic() + LEASE_GRACE_S
        while len(self._reports) < self._nnodes and time.monotonic() < deadline:
            time.sleep(quick_poll_s(1))
            is_hopeless = False
            if time.monotonic() > look_at_leases:
                is_hopeless = not self._could_still_report()
                look_at_leases = time.monotonic() + LEASE_LOOK_S
            self._take_reports()
            self._notice_losses()
            self._post()
            if self._board.abort:
                deadline = min(deadline, time.monotonic() + REPORT_WAIT_S)
            if is_hopeless:
                break
        return [self._reports[node] for node in sorted(self._reports)]

    def close(self, verdict: Verdict) -> None:
        self._announce(self._board.model_copy(update={"verdict": verdict, "port": verdict.port}))
        with contextlib.suppress(OSError, StorageError):  # The others then give up by themselves.
            retrying(self._write_board, "tell the other nodes")
        with contextlib.suppress(OSError):
            for path in _reports_folder(self._paths).glob("*"):
                path.unlink()

    def _could_still_report(self) -> bool:
        missing = sorted(set(range(self._nnodes)) - self._reports.keys() - self._gone())
        if not missing:
            return False
        leases = [node_lease(self._paths.control, node) for node in missing]
        # Watching takes a while, and one node is enough to show that old files mislead.
        return any(lease.holder(watch=False) for lease in leases) or leases[0].holder() is not None

    def _gone(self) -> set[int]:
        return self._roll.gone() if self._roll else set()

    def _notice_losses(self) -> None:
        if not self._board.abort and self._gone() - self._reports.keys():
            self._take_reports()
            if not self._board.abort and self._gone() - self._reports.keys():
                self._announce(self._board.model_copy(update={"abort": AbortReason.CRASH}))

    def _take_reports(self) -> None:
        folder = _reports_folder(self._paths)
        with contextlib.suppress(OSError):
            for name in set(os.listdir(folder)) - self._files_read:
                posted = None if name.startswith(".") else PostedReport.peek(folder / name)
                if posted:
                    self._files_read.add(name)
                if posted and posted.attempt == self._board.attempt:
                    self._take(posted.report)

    def _take(self, report: NodeReport) -> None:
        self._reports[report.node] = report
        if not report.clean and not self._board.abort:
            reason = AbortReason.HANG if report.silence else AbortReason.CRASH
            self._announce(self._board.model_copy(update={"abort": reason}))

    def _announce(self, board: Board) -> None:
        self._board = board
        self._serial += 1
        self._is_posted = self._nnodes == 1
        self._post()

    def _post(self) -> None:
        """If that fails, the next look at the board tries again."""
        with contextlib.suppress(OSError):
            self._write_board()

    def _write_board(self) -> None:
        if self._is_posted:
            return
        name = f"board-{self._serial}-{self._board.leader}.json"
        _reports_folder(self._paths).mkdir(exist_ok=True)
        write_json(self._paths.control / name, self._board.to_json(), Board.FORMAT, durable=False)
        self._is_posted = True
        for other in self._listing.names(now=True) - {name, _alarm_name(self._board.attempt)}:
            if BOARD_NAME.fullmatch(other) or other.startswith(ALARM):
                (self._paths.control / other).unlink(missing_ok=True)


class Follower:
    """For each attempt: `abort_reason` while it runs, `join` once it has ranks, `await_verdict`, and `open`."""

    def __init__(
        self,
        paths: RunPaths,
        nnodes: int,
        listing: ControlListing,
        expects_leader: bool = False,
        roll: Roll | None = None,
    ) -> None:
        """`expects_leader` says that the nodes are known to share this folder."""
        self._paths = paths
        self._nnodes = nnodes
        self._listing = listing
        self._expects_leader = expects_leader
        self._roll = roll
        self._attempt: AttemptId | None = None
        self._has_joined = False
        self._verdict: Verdict | None = None
        self._board_name = ""
        self._board: Board | None = None
        # The board may still show the end of an earlier attempt, which is none of this node's business.
        board = self._read_board(now=True)
        self._past_attempt = board.attempt if board and (board.abort or board.verdict) else None

    def open(self) -> None:
        self._past_attempt = self._attempt or self._past_attempt
        self._attempt = None
        self._has_joined = False
        self._verdict = None

    def join(self) -> AttemptId | None:
        """Until now the board may have been a dead leader's. But a leader announces an attempt before it has ranks."""
        self.abort_reason(now=True)
        self._has_joined = self._attempt is not None
        return self._attempt

    def is_under_way(self, attempt: AttemptId | None) -> bool:
        """Whether the board shows that attempt, and nothing of its end."""
        return attempt is not None and not self.abort_reason(now=True) and self._attempt == attempt

    def abort_reason(self, now: bool = False) -> AbortReason | None:
        """Goes by the board of a few seconds ago, unless `now`."""
        board = self._read_board(now)
        if not board or board.attempt == self._past_attempt:
            return AbortReason.CRASH if self._leader_is_gone() else None
        if self._attempt and self._attempt != board.attempt and (self._has_joined or self._attempt[0] == board.leader):
            # The leader, or one in its place, has gone on to another attempt. So this one was to be restarted.
            is_over = board.verdict is not None and board.verdict.status is not None
            self._verdict = board.verdict if is_over else Verdict(status=None, port=board.port)
            return AbortReason.CRASH
        self._attempt = board.attempt
        self._verdict = board.verdict
        if not board.abort and (board.verdict or self._leader_is_gone()):
            return AbortReason.CRASH
        return board.abort

    def await_verdict(
        self, report: NodeReport, patience: float, awaits_new_leader: Callable[[], bool] | None = None
    ) -> Verdict | None:
        """Posts `report`. None if no leader shows up: it is dead, or the nodes do not share this folder.

        `awaits_new_leader` is for a scheduler that replaces node 0. It says whether that is still worth waiting for.
        """
        began, posted_for = time.monotonic(), None
        look_at_lease = began + max(LEASE_GRACE_S, 10 * quick_poll_s(self._nnodes))
        self._has_joined = self._attempt is not None
        while True:
            self.abort_reason(now=True)
            if self._verdict or self._leader_is_gone():
                return self._verdict
            is_dead = False
            if self._attempt is None:
                # A clean part needs no verdict from a leader that it has never seen.
                allowed = 0.0 if report.clean else VERDICT_WAIT_S if self._expects_leader else REPORT_WAIT_S
                is_dead = awaits_new_leader is not None and not awaits_new_leader()
            else:
                allowed = patience if report.clean else VERDICT_WAIT_S
                if posted_for != self._attempt and self._post(PostedReport(attempt=self._attempt, report=report)):
                    posted_for = self._attempt
                if time.monotonic() > look_at_lease:
                    look_at_lease = time.monotonic() + max(LEASE_LOOK_S, 10 * quick_poll_s(self._nnodes))
                    is_dead = not node_lease(self._paths.control, 0).holder()
            may_come = self._attempt and awaits_new_leader and awaits_new_leader()
            if (is_dead or time.monotonic() - began >= allowed) and not may_come:
                self.abort_reason(now=True)  # Its last act may have been the verdict.
                return self._verdict
            time.sleep(quick_poll_s(self._nnodes) if time.monotonic() - began < VERDICT_WAIT_S else CALM_POLL_S)

    def _leader_is_gone(self) -> bool:
        return self._roll is not None and 0 in self._roll.gone()

    def _read_board(self, now: bool) -> Board | None:
        _, name = _latest_board(self._listing.names(now))
        if name and name != self._board_name and (board := Board.peek(self._paths.control / name)):
            self._board_name, self._board = name, board
        return self._board

    def _post(self, posted: PostedReport) -> bool:
        name = f"{posted.report.node}-{os.urandom(4).hex()}.json"
        if not posted.post(_reports_folder(self._paths) / name):
            return False
        if not (posted.report.clean or (self._board and self._board.abort)):
            try:
                (self._paths.control / _alarm_name(posted.attempt)).touch()
            except OSError:
                return False
        return True
