"""Trying a failed read or write again. A file that cannot be read just now is neither missing nor damaged."""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from launcher.errors import FailureKind, InputError, LaunchError

logger = logging.getLogger(__name__)

T = TypeVar("T")
PATIENCE_VARIABLE = "FMLAUNCH_STORAGE_PATIENCE"
COMMAND_PATIENCE_S, JOB_PATIENCE_S = 2.0, 60.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 10
WORTH_A_WARNING_S = 1
NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# These say something about the path. Any other error says something about the moment.
ANSWERS = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENOTEMPTY, errno.ENAMETOOLONG, errno.ELOOP}
FAULTS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN}
DENIALS = {errno.EACCES, errno.EPERM}

_default_patience = COMMAND_PATIENCE_S


class StorageError(LaunchError):
    """A read or a write kept failing."""

    default_kind = FailureKind.STORAGE


@contextlib.contextmanager
def patiently() -> Iterator[None]:
    """For all threads of a job's process. A job has more to lose than a person who waits for a command."""
    global _default_patience
    before, _default_patience = _default_patience, JOB_PATIENCE_S
    try:
        yield
    finally:
        _default_patience = before


def patience() -> float:
    """In seconds."""
    try:
        return float(os.environ.get(PATIENCE_VARIABLE) or _default_patience)
    except ValueError:
        raise LaunchError(f"${PATIENCE_VARIABLE} is not a number of seconds.", "Unset it, or write 60.") from None


def pauses(seconds: float) -> Iterator[float]:
    """Ever longer ones, that add up to `seconds`. No clock is read, so ranks that retry together give up together."""
    pause = FIRST_PAUSE_S
    while seconds > 0:
        yield min(pause, seconds)
        seconds -= pause
        pause = min(2 * pause, LONGEST_PAUSE_S)


def retrying(work: Callable[[], T], action: str) -> T:
    """`action` completes "Cannot ...". An OSError that is one of the ANSWERS is raised as it is, and at once."""
    remaining = pauses(patience())
    while True:
        try:
            return work()
        except (OSError, LaunchError) as raised:
            error = raised if isinstance(raised, OSError) else passing_cause(raised)
            if error is None or error.errno in ANSWERS:
                raise
            pause = None if error.errno in DENIALS else next(remaining, None)
            if pause is None:
                raise _given_up(action, error) from None
            if pause >= WORTH_A_WARNING_S:
                logger.warning(f"cannot {action} ({error.strerror or error}); trying again.")
        time.sleep(pause)


def passing_cause(error: LaunchError) -> OSError | None:
    """The fault of the file system, if that is why a reader has refused its file."""
    cause = error.__context__
    return cause if isinstance(error, InputError) and isinstance(cause, OSError) and cause.errno in FAULTS else None


def _given_up(action: str, error: OSError) -> StorageError:
    message = f"Cannot {action}: {error.strerror or error}."
    if error.errno in NO_ROOM:
        return StorageError(message, "Free some space, then try again.", FailureKind.DISK)
    if error.errno in DENIALS:
        return StorageError(message, "Check its owner and permissions.")
    return StorageError(message, "Try again once the file system works; nothing was removed.", retryable=True)
