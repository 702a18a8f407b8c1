"""The errors that are shown as a few lines, with no traceback, and the exit statuses."""

import difflib
from collections.abc import Iterable, Sequence

from launcher.strenum import StrEnum

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75
# Only pods end with these, to tell their Job what is to follow.
EXIT_NO_LEADER = 69
EXIT_TIME_LIMIT = 76


class FailureKind(StrEnum):
    """Why a run failed. The texts are stored in its events, and shown as a diagnosis's `kind`."""

    INPUT = "input"
    CHECK = "check"
    """A node failed the checks before a launch."""
    SCHEDULER = "scheduler"
    """The scheduler refused the job."""
    SCRIPT = "script"
    """The job's script ended before fmlaunch started."""
    GPU_MEMORY = "gpu_memory"
    HOST_MEMORY = "host_memory"
    GPU_FAULT = "gpu_fault"
    GPU_SETUP = "gpu_setup"
    """The driver, the limits or the interfaces of a node do not suit CUDA or NCCL."""
    DISK = "disk"
    SAVE = "save"
    STORAGE = "storage"
    """A read or a write kept failing, though there is room."""
    DAMAGE = "damage"
    """A stored file fails its checksum, or is gone."""
    TEMPORARY_FOLDER = "temporary_folder"
    DIVERGENCE = "divergence"
    UNHEALTHY = "unhealthy"
    """A node failed the check before an attempt."""
    PORT = "port"
    NETWORK = "network"
    NON_FINITE = "non_finite"
    EXCEPTION = "exception"
    EXIT = "exit"
    KILLED = "killed"
    HANG = "hang"
    NODE = "node"
    LOST = "lost"
    ERROR = "error"
    """fmlaunch raised an error of no other kind."""
    UNKNOWN = "unknown"


class LaunchError(Exception):
    """Something went wrong that the user can act on. `message` says what, and `hint` is the way out."""

    exit_status = EXIT_FAILED
    default_kind = FailureKind.ERROR

    def __init__(self, message: str, hint: str = "", kind: FailureKind | None = None, retryable: bool = False) -> None:
        """`retryable` is whether a restart could help."""
        # All of them, so that the error survives pickling on its way to another rank or process.
        super().__init__(message, hint, kind, retryable)
        self.message = message
        self.hint = hint
        self.kind = kind or self.default_kind
        self.retryable = retryable

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message


class InputError(LaunchError):
    """A flag, a config or a data file is wrong. Trying again cannot help."""

    exit_status = EXIT_BAD_INPUT
    default_kind = FailureKind.INPUT


def raise_all(problems: Sequence[LaunchError]) -> None:
    """Report every problem at once, so that one edit can mend them all."""
    if len(problems) == 1:
        raise problems[0]
    if problems:
        kind = InputError if any(isinstance(problem, InputError) for problem in problems) else LaunchError
        message = f"{len(problems)} problems\n" + "\n".join(f"- {problem}" for problem in problems)
        has_gpu_fault = any(problem.kind is FailureKind.GPU_FAULT for problem in problems)
        raise kind(message, kind=FailureKind.GPU_FAULT if has_gpu_fault else None)


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that `word` most likely misspells."""
    matches = difflib.get_close_matches(word[:100], list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def shorten(value: object, limit: int = 80) -> str:
    """A value as it appears in a message: quoted, on one line, and of bounded length."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
