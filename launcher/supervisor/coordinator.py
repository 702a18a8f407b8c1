"""How the supervisors of a job's nodes end an attempt together, through the run folder.

Node 0 leads. It announces each attempt, gathers a report from every node, and gives one verdict, so that
all nodes restart, stop or fail alike. torchrun cannot do this when the node with its store dies.
"""

import contextlib
import os
import time
from dataclasses import asdict, dataclass, field

from launcher.runs.lease import node_lease
from launcher.runs.paths import RunPaths
from launcher.storage import Json, read_json, write_json

POLL_S = 0.1
REPORT_WAIT_S = 15
# NFS may show a new file a minute late.
VERDICT_WAIT_S = 90
HANG, CRASH = "hang", "crash"


@dataclass
class Report:
    """How one node's part of an attempt ended."""

    node: int
    host: str
    clean: bool = False
    stopped: bool = False
    step: int = 0
    failures: list[Json] = field(default_factory=list)
    silence: float | None = None
    stacks: list[Json] = field(default_factory=list)


@dataclass
class Verdict:
    status: int | None
    """The exit status; None to start again."""
    port: int | None = None


class Leader:
    def __init__(self, paths: RunPaths, nnodes: int) -> None:
        self.board, self.folder, self.nnodes = (
            paths.control / "attempt.json",
            paths.control / "reports",
            nnodes,
        )
        self.state: Json = {"leader": os.urandom(6).hex(), "number": 0}
        self.reports: dict[str, Report] = {}

    def open(self) -> None:
        self.reports = {}
        self.folder.mkdir(exist_ok=True)
        for path in self.folder.iterdir():
            path.unlink(missing_ok=True)
        self._announce(number=self.state["number"] + 1, abort=None, verdict=None)

    def abort_reason(self) -> str | None:
        if self.nnodes > 1:
            for name in set(os.listdir(self.folder)) - self.reports.keys():
                content = None if name.startswith(".") else read_json(self.folder / name)
                if content and content["attempt"] == [self.state["leader"], self.state["number"]]:
                    self._take(name, Report(**content["report"]))
        return self.state["abort"]  # type: ignore[no-any-return]

    def gather(self, own: Report, patience: float) -> list[Report]:
        """All reports, but for those of nodes that stay silent. After a failure they get little time."""
        self._take("own", own)
        began = time.monotonic()
        deadline = began + patience
        while len(self.reports) < self.nnodes and time.monotonic() < deadline:
            time.sleep(POLL_S)
            if self.abort_reason():
                deadline = min(deadline, time.monotonic() + REPORT_WAIT_S)
            missing = set(range(self.nnodes)) - {report.node for report in self.reports.values()}
            if time.monotonic() - began > 1 and not any(node_lease(self.board.parent, n).holder() for n in missing):
                break
        return sorted(self.reports.values(), key=lambda report: report.node)

    def close(self, verdict: Verdict) -> None:
        self._announce(verdict=asdict(verdict), port=verdict.port)

    def _take(self, name: str, report: Report) -> None:
        self.reports[name] = report
        if not report.clean and not self.state["abort"]:
            self._announce(abort=HANG if report.silence else CRASH)

    def _announce(self, **changes: object) -> None:
        self.state.update(changes)
        if self.nnodes > 1:
            with contextlib.suppress(OSError):  # On a full disk the others give up by themselves.
                write_json(self.board, self.state, durable=False)


class Follower:
    def __init__(self, paths: RunPaths) -> None:
        self.board, self.folder = paths.control / "attempt.json", paths.control / "reports"
        self.leader_lease = node_lease(paths.control, 0)
        self.attempt: list[object] | None = None
        self.verdict: Verdict | None = None
        state = read_json(self.board)
        self._over = self._identity(state) if state and (state["abort"] or state["verdict"]) else None

    def open(self) -> None:
        self._over = self.attempt or self._over
        self.attempt = self.verdict = None

    def abort_reason(self) -> str | None:
        state = read_json(self.board)
        if not state or self._identity(state) == self._over:
            return None
        if self.attempt and self.attempt[0] == state["leader"] and self.attempt != self._identity(state):
            self.verdict = Verdict(None, state.get("port"))  # The leader has gone on to the next attempt.
            return CRASH
        self.attempt = self._identity(state)
        self.verdict = Verdict(**state["verdict"]) if state["verdict"] else None
        return state["abort"] or (CRASH if self.verdict else None)

    def await_verdict(self, report: Report, patience: float) -> Verdict | None:
        """None if no leader shows up: it is dead, or the nodes do not share this folder."""
        began, posted = time.monotonic(), None
        while self.abort_reason() is None or not self.verdict:
            if self.attempt != posted:
                posted = self.attempt
                with contextlib.suppress(OSError):
                    content = {"attempt": posted, "report": asdict(report)}
                    write_json(self.folder / f"{report.node}.json", content, durable=False)
            allowed = REPORT_WAIT_S if not posted else patience if report.clean else VERDICT_WAIT_S
            if time.monotonic() - began > allowed or (report.clean and not posted):
                return None
            if posted and not self.leader_lease.holder():
                self.abort_reason()  # Its last act may have been the verdict.
                break
            time.sleep(POLL_S)
        return self.verdict

    @staticmethod
    def _identity(state: Json) -> list[object]:
        return [state["leader"], state["number"]]
