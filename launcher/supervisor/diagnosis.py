"""From what the ranks left behind to a few plain lines: who failed first, why, and what to try."""

import re
import signal
from collections import Counter
from dataclasses import dataclass

from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis


@dataclass(frozen=True)
class KnownCause:
    kind: FailureKind
    pattern: str
    """What torch, CUDA, NCCL or the system then write."""
    cause: str
    hint: str


# In order: the first that matches a rank's last error names the cause.
KNOWN_CAUSES = [
    KnownCause(
        FailureKind.GPU_MEMORY,
        r"CUDA out of memory|torch\.OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED|CUDA error: out of memory",
        "the GPU ran out of memory.",
        "`fmlaunch plan` with the same settings shows what would fit.",
    ),
    KnownCause(
        FailureKind.HOST_MEMORY,
        r"\bMemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc",
        "the host ran out of memory.",
        "Ask for more with --mem, or lower batch_size.",
    ),
    KnownCause(
        FailureKind.DISK,
        r"No space left on device|Disk quota exceeded|File too large",
        "the disk is full.",
        "Free some space, or set --save_total_limit; then resume.",
    ),
    KnownCause(
        FailureKind.STORAGE,
        r"Input/output error|Stale file handle|Transport endpoint is not connected: '",
        "a read or a write failed.",
        "Resume once the file system works.",
    ),
    KnownCause(
        FailureKind.PORT,
        r"EADDRINUSE|[Aa]ddress already in use",
        "the rendezvous port is in use.",
        "Choose another --master_port, or leave it out.",
    ),
    KnownCause(
        FailureKind.GPU_FAULT,
        r"uncorrectable ECC|CUDA error: (unspecified launch failure|unknown error)|fallen off the bus"
        r"|uncorrectable NVLink error|\bXid\b",
        "the GPU reported a hardware fault.",
        "If it recurs on this host, leave it out with --exclude.",
    ),
    KnownCause(
        FailureKind.NETWORK,
        r"NCCL (error|WARN|communicator)|nccl\w+Error|Watchdog caught|Dist(Network|Store|Backend)Error|/gloo/"
        r"|Gloo connect|Rendezvous\w+Error|Connection (reset|closed) by (remote )?peer|gaierror",
        "it lost contact with other ranks (NCCL or the network).",
        "`fmlaunch doctor` with the same settings tests the links; NCCL_DEBUG=INFO says more.",
    ),
    KnownCause(
        FailureKind.NON_FINITE,
        r"(?i:\b(nan|non-finite) loss|loss (is|became) (nan|inf))",
        "the loss is not finite.",
        "Lower --lr.",
    ),
]
# Errors that a restart would only meet again.
RECURRING = r"(?m)(ModuleNotFound|Import|Syntax|Indentation)Error|^usage: |can't open file|^Cannot run "
# The files in which a rank stands while it waits for another.
WAITING = r"torch/distributed/|torch/autograd/|torch/cuda/|launcher/progress\.py|pretrain/distributed/context\.py"
TRACEBACK = "Traceback (most recent call last)"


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
    tail = re.sub(r"(?m)^\[rank\d+\]: ?", "", tail)
    if TRACEBACK in tail:
        return _read_traceback(_lines_of(tail[tail.rindex(TRACEBACK) :]), trained)
    lines = _lines_of(tail)
    # Only the end counts: an old warning is not why the process ended. An abort prints a long C++ stack last.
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
    """Without empty ones, and those with which Python underlines code."""
    return [line for line in text.splitlines() if line.strip(" ^~")]


def _read_traceback(lines: list[str], trained: bool) -> Diagnosis:
    # The frames are indented, and the error is the first line after them that is not.
    error = next((at for at in range(1, len(lines)) if not lines[at].startswith(" ")), 0)
    return _known_cause(lines[error:], trained) or Diagnosis(
        FailureKind.EXCEPTION,
        lines[error][:400],
        "Mend the error, then resume.",
        frames=[line.strip()[:200] for line in lines[max(1, error - 4) : error]],
        retry=not re.search(RECURRING, "\n".join(lines[error:])),
    )


def _known_cause(lines: list[str], trained: bool) -> Diagnosis | None:
    for known in KNOWN_CAUSES:
        line = next((line for line in lines if re.search(known.pattern, line)), None)
        if line:
            retry = _restart_could_help(known.kind, trained)
            return Diagnosis(known.kind, known.cause, known.hint, frames=[line.strip()[:300]], retry=retry)
    return None


def _restart_could_help(kind: FailureKind, trained: bool) -> bool:
    if kind in (FailureKind.GPU_MEMORY, FailureKind.HOST_MEMORY):
        return trained  # What does not fit for the first step never will.
    return kind not in (FailureKind.DISK, FailureKind.NON_FINITE)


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
    return min(diagnoses, key=lambda one: (one.kind is FailureKind.NETWORK, one.rank is None, one.retry))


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


def lost_node(host: str = "") -> Diagnosis:
    cause = "the node, or its supervisor, vanished." if host else "a node, or its supervisor, vanished."
    return Diagnosis(FailureKind.NODE, cause, "If it recurs on one host, leave that host out.", host=host)


def main_thread_frames(dump: str) -> list[str]:
    """faulthandler lists the main thread last."""
    return [line.strip() for line in dump.strip().split("\n\n")[-1].splitlines() if line.startswith("  File")]
