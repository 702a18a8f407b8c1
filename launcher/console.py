"""What people read on stderr: messages, and one progress bar."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

PLAIN_INTERVAL_S = 10


def say(text: str, to_stdout: bool = False) -> None:
    # A closed terminal or pipe must not end a job that is trying to save.
    with contextlib.suppress(OSError):
        stream = sys.stdout if to_stdout else sys.stderr
        stream.write(text + "\n")
        stream.flush()


def warn(text: str) -> None:
    say(f"warning: {text}")


def columns(rows: Sequence[tuple[str, ...]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join((indent + line).rstrip() for line in lines)


class ProgressBar:
    """A bar on a terminal. Elsewhere nothing, or with `plain` a line now and then."""

    def __init__(self, plain: bool = False) -> None:
        self.drawn = sys.stderr.isatty()
        self._plain, self._last_line = plain, time.monotonic()
        self._bar: tuple[Progress, TaskID] | None = None
        self._total: float | None = None

    def show(self, label: str, done: float, total: float | None, detail: str = "") -> None:
        if self.drawn:
            with contextlib.suppress(OSError):
                if total != self._total:
                    self.close()
                self._total, self._bar = total, self._bar or self._open(done, total)
                self._bar[0].update(self._bar[1], description=label, completed=done, detail=detail)
        elif self._plain and total and time.monotonic() - self._last_line > PLAIN_INTERVAL_S:
            self._last_line = time.monotonic()
            say(f"{label}: {done / total:.0%} {detail}".rstrip())

    def close(self) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar[0].stop()
            self._bar = None

    @staticmethod
    def _open(done: float, total: float | None) -> "tuple[Progress, TaskID]":
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
        )
        bar.start()
        return bar, bar.add_task("", total=total, completed=int(done), detail="")
