"""From what the ranks left behind to a few plain lines: who failed first, why, and what to try."""

import re
import signal
from collections import Counter

from launcher.runs.events import Diagnosis
from launcher.storage import Json

# In order: the first that matches a rank's last error names the cause.
KNOWN_CAUSES = [
    (
        "gpu_memory",
        r"CUDA out of memory|torch\.OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED|CUDA error: out of memory",
        "the GPU ran out of memory",
        "`fmlaunch plan` with the same settings shows what would fit.",
    ),
    (
        "host_memory",
        r"\bMemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc",
        "the host ran out of memory",
        "Ask for more with --mem, or lower batch_size.",
    ),
    (
        "disk",
        r"No space left on device|Disk quota exceeded|File too large",
        "the disk is full",
        "Free some space, or set --save_total_limit; then resume.",
    ),
    (
        "port",
        r"EADDRINUSE|[Aa]ddress already in use",
        "the rendezvous port is in use",
        "Choose another --master_port, or leave it out.",
    ),
    (
        "gpu_fault",
        r"uncorrectable ECC|CUDA error: (unspecified launch failure|unknown error)|fallen off the bus",
        "the GPU reported a hardware fault",
        "If it recurs on this host, leave it out with --exclude.",
    ),
    (
        "network",
        r"NCCL (error|WARN|communicator)|nccl\w+Error|Watchdog caught|Dist(Network|Store|Backend)Error|/gloo/"
        r"|Gloo connect|Rendezvous\w+Error|Connection (reset|closed) by (remote )?peer|gaierror",
        "it lost contact with other ranks (NCCL or the network)",
        "`fmlaunch doctor` with the same settings tests the links; NCCL_DEBUG=INFO says more.",
    ),
    (
        "non_finite",
        r"(?i:\b(nan|non-finite) loss|loss (is|became) (nan|inf))",
        "the loss is not finite",
        "Lower --lr.",
    ),
]
RECURRING = r"(ModuleNotFound|Import|Syntax|Indentation)Error|^usage: |can't open file|^Cannot run "
WAITING = r"torch/distributed/|torch/autograd/|torch/cuda/|launcher/progress\.py|pretrain/distributed/context\.py"


def read_failure(tail: str, status: int | None, trained: bool) -> Diagnosis:
    """`tail` is the end of a process's stderr; `trained` is whether it made an update in this attempt."""
    tail = re.sub(r"(?m)^\[rank\d+\]: ?", "", tail)
    start = tail.rfind("Traceback (most recent call last)")
    lines = [line for line in tail[max(start, 0) :].splitlines() if line.strip(" ^~")]
    error = next((at for at, line in enumerate(lines) if at and not line.startswith(" ")), 0) if start >= 0 else 0
    killed = status is None or status < 0
    # Only the last words count: an old warning in the log is not why the process ended.
    words = "\n".join(lines[error:] if start >= 0 else lines[-40:] if status == -signal.SIGABRT else lines[-3:])
    if start >= 0 or status != -signal.SIGKILL:
        for kind, pattern, cause, hint in KNOWN_CAUSES:
            if found := re.search(f"(?m)^.*(?:{pattern}).*$", words):
                retry = kind not in ("disk", "non_finite") and (trained or not kind.endswith("_memory"))
                return Diagnosis(kind, cause + ".", hint, frames=[found[0].strip()[:300]], retry=retry)
    recurs = bool(re.search(RECURRING, "\n".join(lines[error:] if start >= 0 else lines), re.MULTILINE))
    if start >= 0:
        frames = [line.strip()[:200] for line in lines[max(1, error - 4) : error]]
        return Diagnosis(
            "exception", lines[error][:400], "Mend the error, then resume.", frames=frames, retry=not recurs
        )
    if killed:
        name = (
            f"by {signal.Signals(-status).name}" if status and -status in signal.valid_signals() else "without a word"
        )
        hint = "If nobody killed it, the host may be out of memory: see dmesg, or ask for more with --mem."
        return Diagnosis("killed", f"it was killed {name}.", hint if status in (None, -9) else "Read its log.")
    last = [line[:200] for line in lines[-3:]]
    return Diagnosis("exit", f"it exited with status {status}.", "Read its log.", frames=last, retry=not recurs)


def blame(diagnoses: list[Diagnosis]) -> Diagnosis:
    """One rank's death makes its peers fail too, with errors about the network; those come last."""
    return min(diagnoses, key=lambda one: (one.kind == "network", one.rank is None, one.retry, one.time))


def blame_hang(stacks: list[Json], silence: float) -> Diagnosis:
    """`stacks` has each rank's `rank`, `host`, `log` and `frames` of its main thread, innermost first."""
    counts = Counter(tuple(one["frames"][:3]) for one in stacks)

    def innocence(one: Json) -> tuple[bool, bool, int]:
        waiting = bool(re.search(WAITING, "\n".join(one["frames"][:2])))
        return bool(one["frames"]), waiting, counts[tuple(one["frames"][:3])]

    suspect = min(stacks, key=innocence)
    cause, hint = f"no progress for {silence:.0f} s", "If the run is only slow, raise --hang_timeout."
    if len(stacks) > 1 and len({innocence(one) for one in stacks}) == 1:
        cause += "; no rank stands out, so suspect the network."
        return Diagnosis("hang", cause, hint, log=suspect["log"], frames=suspect["frames"][:3])
    cause += "; the others wait for this rank" * (len(stacks) > 1)
    cause += "." if suspect["frames"] else ". It is frozen, and did not answer for its stack."
    return Diagnosis("hang", cause, hint, suspect["rank"], suspect["host"], suspect["log"], suspect["frames"][:3])


def main_thread_frames(dump: str) -> list[str]:
    """faulthandler lists the main thread last."""
    return [line.strip() for line in dump.strip().split("\n\n")[-1].splitlines() if line.startswith("  File")]
