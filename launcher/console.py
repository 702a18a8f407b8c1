"""What people read: the handler that prints our log records, tables, and one progress bar.

Every module logs under `launcher`. Nothing is printed until a command attaches the console, so a program that
uses the API is not printed at.
"""

import contextlib
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from launcher.backlog import Backlog

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

logger = logging.getLogger(__name__)

ROUTINE = 15
"""The level of lines that a progress bar makes redundant, such as each tenth step's."""
PLAIN_INTERVAL_S = 10
LABELS = {logging.WARNING: "warning: ", logging.ERROR: "error: "}
STDOUT_LOGGER = "launcher.stdout"
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
LEVEL_TAG = re.compile(rb"\x01(\d+)\x01")

logging.addLevelName(ROUTINE, "ROUTINE")


class ConsoleHandler(logging.Handler):
    def __init__(self, tag_levels: bool) -> None:
        super().__init__()
        self.tag_levels = tag_levels
        self.backlog: Backlog | None = None
        """If there is one, no line waits for its reader."""

    def emit(self, record: logging.LogRecord) -> None:
        text = LABELS.get(record.levelno, "") + record.getMessage()
        if record.name not in (STDOUT_LOGGER, __name__):  # What is relayed may have another program's colours.
            text = printable(text)
        if self.tag_levels:
            text = "\n".join(f"\x01{record.levelno}\x01{line}" for line in text.split("\n"))
        if self.backlog:
            self.backlog.add(text + "\n", to_stdout=record.name == STDOUT_LOGGER)
            return
        stream = sys.stdout if record.name == STDOUT_LOGGER else sys.stderr
        # A closed terminal or pipe must not end a job that is trying to save.
        with contextlib.suppress(OSError):
            stream.write(text + "\n")
            stream.flush()


def is_attached() -> bool:
    return any(isinstance(handler, ConsoleHandler) for handler in logging.getLogger("launcher").handlers)


def attach(tag_levels: bool = False) -> ConsoleHandler:
    """Print our log records from now on. A supervised worker tags each line with its level, for `split_level`."""
    handler = ConsoleHandler(tag_levels)
    root = logging.getLogger("launcher")
    root.addHandler(handler)
    root.setLevel(ROUTINE)
    root.propagate = False  # A library may have given Python's root logger a handler of its own.
    return handler


@contextlib.contextmanager
def attached() -> Iterator[None]:
    """Print our log records for a while, and then leave logging as it was."""
    if is_attached():
        yield
        return
    root = logging.getLogger("launcher")
    level, propagate = root.level, root.propagate
    handler = attach()
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
        root.propagate = propagate


@contextlib.contextmanager
def never_waiting(gives_up: Callable[[], bool]) -> Iterator[None]:
    """Meanwhile a reader that has stopped, such as `less`, holds nothing up.

    At the end the rest is printed as it is read, unless `gives_up`: then it is dropped, as is all that follows it.
    """
    handlers = [handler for handler in logging.getLogger("launcher").handlers if isinstance(handler, ConsoleHandler)]
    backlog = Backlog()
    for handler in handlers:
        handler.backlog = backlog
    try:
        with backlog.being_printed():
            yield
    finally:
        if backlog.drain(gives_up):
            for handler in handlers:
                handler.backlog = None


def split_level(line: bytes) -> tuple[int, bytes]:
    """The level of a worker's line, and the line without its tag. A line that has none counts as INFO."""
    # A library may have left an unfinished line, such as a bar's, before the tag.
    tag = LEVEL_TAG.search(line)
    if not tag:
        return logging.INFO, line
    return int(tag[1]), line[: tag.start()] + line[tag.end() :]


def relay(line: str, from_stdout: bool) -> None:
    """Pass on a line of another process, on the stream that it wrote to."""
    logging.getLogger(STDOUT_LOGGER if from_stdout else __name__).info(line)


def printable(text: str) -> str:
    """With control characters spelled out, so that users' text cannot drive the terminal."""
    return CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def columns(rows: Sequence[tuple[str, ...]], indent: str = "") -> str:
    """A table whose columns are as wide as their widest cell."""
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join((indent + line).rstrip() for line in lines)


class ProgressBar:
    """A bar on a terminal. Elsewhere nothing, or with `plain` a line now and then."""

    def __init__(self, plain: bool = False) -> None:
        self.drawn = is_attached() and sys.stderr.isatty()
        self._plain = plain
        self._last_line = time.monotonic()
        self._bar: tuple[Progress, TaskID] | None = None
        self._total: float | None = None

    def show(self, label: str, done: float, total: float | None, detail: str = "") -> None:
        if self.drawn:
            with contextlib.suppress(OSError):
                self._draw(label, done, total, detail)
        elif self._plain and total and time.monotonic() - self._last_line > PLAIN_INTERVAL_S:
            self._last_line = time.monotonic()
            logger.log(ROUTINE, f"{label}: {done / total:.0%} {detail}".rstrip())

    def close(self) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar[0].stop()
            self._bar = None

    def _draw(self, label: str, done: float, total: float | None, detail: str) -> None:
        if total != self._total:
            self.close()
            self._total = total
        if self._bar is None:
            self._bar = self._open(done, total)
        bar, task = self._bar
        bar.update(task, description=label, completed=done, detail=detail)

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
