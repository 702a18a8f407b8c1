"""Printing without ever waiting for the reader."""

import contextlib
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TextIO

MOST_CHARS = 2**24
# A pipe that is said to be writable takes 4,096 bytes at once, and a character has at most four.
CHUNK_CHARS = 1000
LOOK_S = 0.02
LAST_WAIT_S = 1


class Backlog:
    """Text that is printed as soon as its stream can take it, in order. If too much is waiting, more is dropped."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[str, bool]] = deque()
        self._chars = 0
        self._is_dropping = False
        self._lock = threading.RLock()

    def add(self, text: str, to_stdout: bool) -> None:
        with self._lock:
            if self._chars > MOST_CHARS:
                if self._is_dropping:
                    return
                text, to_stdout = "[Output is not being read, so some is left out; the run's logs have it.]\n", False
            self._is_dropping = self._chars > MOST_CHARS
            self._chars += len(text)
            self._chunks.extend((text[at : at + CHUNK_CHARS], to_stdout) for at in range(0, len(text), CHUNK_CHARS))
            self._print()

    @contextlib.contextmanager
    def being_printed(self) -> Iterator[None]:
        """Also while nothing is added."""
        done = threading.Event()

        def keep_printing() -> None:
            while not done.wait(LOOK_S if self._chunks else 10 * LOOK_S):
                self._print(wait=LOOK_S / 10)

        printer = threading.Thread(target=keep_printing, daemon=True)
        printer.start()
        try:
            yield
        finally:
            done.set()
            printer.join()

    def drain(self, gives_up: Callable[[], bool]) -> bool:
        """Returns whether all has been printed."""
        began = time.monotonic()
        while self._chunks and not (time.monotonic() - began > LAST_WAIT_S and gives_up()):
            self._print(wait=LOOK_S)
        return not self._chunks

    def _print(self, wait: float = 0) -> None:
        with self._lock:
            while self._chunks:
                text, to_stdout = self._chunks[0]
                stream = sys.stdout if to_stdout else sys.stderr
                if not _is_writable(stream, wait):
                    return
                self._chunks.popleft()
                self._chars -= len(text)
                # A closed terminal or pipe must not end a job that is trying to save.
                with contextlib.suppress(OSError):
                    stream.write(text)
                    stream.flush()


def _is_writable(stream: TextIO, wait: float) -> bool:
    try:
        return bool(select.select([], [stream], [], wait)[1])
    except (OSError, ValueError, TypeError):  # It has no descriptor, and so no reader to wait for.
        return True
