"""The errors that are shown as a few lines, with no traceback, and the exit statuses."""

import difflib
from collections.abc import Iterable, Sequence

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75


class LaunchError(Exception):
    """Something went wrong that the user can act on; `hint` is the way out."""

    exit_status = EXIT_FAILED

    def __init__(self, message: str, hint: str = "", kind: str = "error", may_pass: bool = False) -> None:
        """`kind` names the cause in a diagnosis; `may_pass` is whether a restart could help."""
        super().__init__(message, hint, kind, may_pass)
        self.message, self.hint, self.kind, self.may_pass = message, hint, kind, may_pass

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message


class InputError(LaunchError):
    """A flag, a config or a data file is wrong. Trying again cannot help."""

    exit_status = EXIT_BAD_INPUT


def raise_all(problems: Sequence[LaunchError]) -> None:
    """Report every problem at once, so that one edit can mend them all."""
    if len(problems) == 1:
        raise problems[0]
    if problems:
        kind = InputError if any(isinstance(problem, InputError) for problem in problems) else LaunchError
        raise kind(f"{len(problems)} problems\n" + "\n".join(f"- {problem}" for problem in problems))


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word[:100], list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def shorten(value: object, limit: int = 80) -> str:
    """A value as it appears in a message: quoted, on one line, and of bounded length."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
