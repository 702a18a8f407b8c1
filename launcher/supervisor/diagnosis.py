"""From what the ranks left behind to a few plain lines: who failed first, why, and what to try."""

import re
import signal
from collections import Counter
from dataclasses import dataclass

from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis
from launcher.supervisor.known_causes import KNOWN_CAUSES, LOST_CONTACT

# Errors that a restart would only meet again.
RECURRING = r"(?m)(ModuleNotFound|Import|Syntax|Indentation)Error|^usage: |can't open file|^Cannot run "
# The files in which a rank stands while it waits for another.
WAITING = r"torch/distributed/|torch/autograd/|torch/cuda/|launcher/progress\.py|pretrain/distributed/context\.py"
TRACEBACK = "Traceback (most recent call last)"
# What a destructor raises as Python exits. It comes last, but has ended nothing.
IGNORED_ERROR = rf"(?m)^Exception ignored (in|while).*\n{re.escape(TRACEBACK)}:\n( .*\n)*.*\n?"
NCCL_LOG = r"NCCL (WARN|INFO)|ProcessGroupNCCL\.cpp:\d+\]"
NCCL_LAST_ERROR = "Last error:"
QUOTED_CHARS = 300


@dataclass(frozen=True)
class RankStack:
    """Where a rank stood when the job hung."""

    rank: int
    host: str
    log: str
    frames: list[str]
    """Of its main thread, the innermost first. Empty if it could not answer."""


def read_failure(tail: str, status: int | None, trained: bool) -> Diagnosis:
    """Why a process ended.

    `tail` is the end of its stderr. `status` is negative for a signal, and None if it is not known. `trained` is
    whether it made a step in this attempt.
    """
    tail = re.sub(IGNORED_ERROR, "", re.sub(r"(?m)^\[rank\d+\]: ?", "", tail))
    if TRACEBACK in tail:
        return _read_traceback(_lines_of(tail[tail.rindex(TRACEBACK) :]), trained)
    lines = _lines_of(tail)
    # Only the end counts: an old warning is not why the process ended. An abort's message is a long one.
    if status != -signal.SIGKILL:
        known = _known_cause(lines[-40:] if status == -signal.SIGABRT else lines[-3:], trained)
        if known:
            return known
    if status is None or status < 0:
        return _killed(status)
    return Diagnosis(
        FailureKind.EXIT,
        f"it exited with status {status}.",
        "Read its log.",
        frames=[line[:200] for line in lines[-3:]],
        retry=not re.search(RECURRING, "\n".join(lines)),
    )


def _lines_of(text: str) -> list[str]:
    """Without empty ones, those with which Python underlines code, and the frames of a C++ stack."""
    return [line for line in text.splitlines() if line.strip(" ^~") and not line.startswith("frame #")]


def _read_traceback(lines: list[str], trained: bool) -> Diagnosis:
    # The frames are indented, and the error is the first line after them that is not.
    error = next((at for at in range(1, len(lines)) if not lines[at].startswith(" ")), 0)
    if not _known_cause(lines[error : error + 1], trained):
        # What NCCL logs after an error of the script's own is about the clean-up.
        lines = lines[: error + 1] + [line for line in lines[error + 1 :] if not re.search(NCCL_LOG, line)]
    return _known_cause(lines[error:], trained) or Diagnosis(
        FailureKind.EXCEPTION,
        lines[error][:400],
        "Mend the error, then resume.",
        frames=[line.strip()[:200] for line in lines[max(1, error - 4) : error]],
        retry=not re.search(RECURRING, "\n".join(lines[error:])),
    )


def _known_cause(lines: list[str], trained: bool) -> Diagnosis | None:
    for known in KNOWN_CAUSES:
        match = next((match for line in lines if (match := re.search(known.pattern, line))), None)
        if not match:
            continue
        quoted = [_around(match)]
        if known is LOST_CONTACT and NCCL_LAST_ERROR in lines[:-1]:  # The match is then only torch's wrapping.
            quoted = [lines[lines.index(NCCL_LAST_ERROR) + 1].strip()[:QUOTED_CHARS]]
        return Diagnosis(
            known.kind, known.cause, known.hint, frames=quoted, retry=_restart_could_help(known.kind, trained)
        )
    return None


def _around(match: re.Match[str]) -> str:
    """Its line. Of a long one, the part with the match."""
    start = max(0, match.end() - QUOTED_CHARS + 60) if match.end() > QUOTED_CHARS else 0
    return match.string[start : start + QUOTED_CHARS].strip()


def _restart_could_help(kind: FailureKind, trained: bool) -> bool:
    if kind in (FailureKind.GPU_MEMORY, FailureKind.HOST_MEMORY):
        return trained  # What does not fit for the first step never will.
    return kind not in (FailureKind.DISK, FailureKind.NON_FINITE, FailureKind.GPU_SETUP)


def _killed(status: int | None) -> Diagnosis:
    how = "without a word"
    if status is not None and -status in signal.valid_signals():
        how = f"by {signal.Signals(-status).name}"
    hint = "Read its log."
    if status in (None, -signal.SIGKILL):
        hint = "If nobody killed it, the host may be out of memory: see dmesg, or ask for more with --mem."
    return Diagnosis(FailureKind.KILLED, f"it was killed {how}.", hint)


def blame(diagnoses: list[Diagnosis]) -> Diagnosis:
    """One rank's death makes its peers fail too, with errors about the network; those come last.

    Among equals the first is taken. Their times are from different clocks, and say nothing.
    """

    def victims_last(one: Diagnosis) -> tuple[bool, ...]:
        return one.kind is FailureKind.NETWORK, one.rank is None, one.cause == LOST_CONTACT.cause, one.retry

    return min(diagnoses, key=victims_last)


def blame_hang(stacks: list[RankStack], silence: float) -> Diagnosis:
    """The rank that the others wait for: one that is frozen, or not in a collective, or where few others are."""
    company = Counter(tuple(stack.frames[:3]) for stack in stacks)

    def suspects_first(stack: RankStack) -> tuple[bool, bool, int]:
        is_waiting = bool(re.search(WAITING, "\n".join(stack.frames[:2])))
        return bool(stack.frames), is_waiting, company[tuple(stack.frames[:3])]

    suspect = min(stacks, key=suspects_first)
    cause, hint = f"no progress for {silence:.0f} s", "If the run is only slow, raise --hang_timeout."
    if len(stacks) > 1:
        if len(set(map(suspects_first, stacks))) == 1:
            cause += "; no rank stands out, so suspect the network."
            return Diagnosis(FailureKind.HANG, cause, hint, log=suspect.log, frames=suspect.frames[:3])
        cause += "; the others wait for this rank"
    cause += "." if suspect.frames else ". It is frozen, and did not answer for its stack."
    return Diagnosis(
        FailureKind.HANG, cause, hint, rank=suspect.rank, host=suspect.host, log=suspect.log, frames=suspect.frames[:3]
    )


def lost_node(host: str = "", out_of_memory: bool = False) -> Diagnosis:
    if out_of_memory:
        cause = "the scheduler ended it for using more memory than the job has."
        return Diagnosis(FailureKind.HOST_MEMORY, cause, "Ask for more with --mem.", host=host)
    cause = "the node, or its supervisor, vanished." if host else "a node, or its supervisor, vanished."
    return Diagnosis(FailureKind.NODE, cause, "If it recurs on one host, leave that host out.", host=host)


def main_thread_frames(dump: str) -> list[str]:
    """faulthandler lists the main thread last."""
    return [line.strip() for line in dump.strip().split("\n\n")[-1].splitlines() if line.startswith("  File")]
