"""Sharing the tokenising among this machine's cores, and with any other machine that uses the cache.

A lease on each part spares double work. Nothing more rests on it: two writers make the same shard.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from launcher.data.sources.parts import FilePart
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import LaunchError
from launcher.hardware.host import usable_threads
from launcher.process import die_with_parent
from launcher.runs.lease import Lease

# Below this, starting processes takes longer than the work.
POOL_FROM_BYTES = 8 * 2**20
WAIT_S = 0.2
OnProgress = Callable[[float], None]
"""Gets the share of the work that is done. It is also called with the same share again, as a sign of life."""


class Task(Protocol):
    """Work on a part of a file, whose result is in the cache under names that begin with `prefix`."""

    @property
    def part(self) -> FilePart: ...

    @property
    def prefix(self) -> Path: ...

    def is_done(self) -> bool: ...

    def run(self, tokenizer: Tokenizer, on_batch: Callable[[], None]) -> None: ...


def exclusively(target: Path, work: Callable[[], None]) -> bool:
    """Do `work` unless another process is at it. Returns whether it ran."""
    lease = Lease(target.with_name(f".{target.name}.lock"))
    try:
        if not lease.acquire():
            return False
    except FileNotFoundError:  # Its holder has just finished, and removed the folder.
        return False
    except FileExistsError:  # The same, between mkdir's two looks at it; unless a file is in the way.
        if any(map(os.path.isfile, (lease.folder, *lease.folder.parents))):
            raise
        return False
    try:
        for leftover in target.parent.glob(f".{target.name}*.tmp"):
            leftover.unlink(missing_ok=True)
        work()
    finally:
        lease.release()
        with contextlib.suppress(OSError):
            lease.folder.rmdir()  # Not if the next holder is in it already.
    return True


@dataclass
class _Progress:
    on_progress: OnProgress
    total_bytes: int
    done_bytes: int

    def report(self) -> None:
        self.on_progress(self.done_bytes / self.total_bytes)

    def finished(self, task: Task) -> None:
        self.done_bytes += task.part.size
        self.report()


def run_tasks(tasks: Sequence[Task], tokenizer: Tokenizer, on_progress: OnProgress) -> None:
    """Return once every task is done, whether by this process, by its workers or on another node."""
    total_bytes = sum(task.part.size for task in tasks) or 1
    pending = [task for task in tasks if not task.is_done()]
    pending_bytes = sum(task.part.size for task in pending)
    progress = _Progress(on_progress, total_bytes, done_bytes=total_bytes - pending_bytes)

    processes = min(usable_threads(), len(pending))
    if processes > 1 and pending_bytes >= POOL_FROM_BYTES:
        pending = _run_in_pool(pending, tokenizer, processes, progress)
    # What is left is small, or in other hands. Should those die, their lease ends and it is done here.
    while pending:
        in_other_hands = []
        for task in pending:
            if _attempt(task, tokenizer, progress.report):
                progress.finished(task)
            else:
                in_other_hands.append(task)
        pending = in_other_hands
        if pending:
            progress.report()
            time.sleep(WAIT_S)


def _attempt(task: Task, tokenizer: Tokenizer, on_batch: Callable[[], None]) -> bool:
    return task.is_done() or exclusively(task.prefix, lambda: task.run(tokenizer, on_batch))


@dataclass(frozen=True)
class _WorkerState:
    tokenizer: Tokenizer
    threads: int
    # These two are in memory that the parent and all workers share.
    batches: ctypes.c_int64
    """Goes up while any worker gets on. Only its change matters, so it needs no lock."""
    cancelled: ctypes.c_bool


_worker: _WorkerState
"""Set in each worker as it starts, so that the tokenizer is sent once and not with every task."""


def _run_in_pool(tasks: list[Task], tokenizer: Tokenizer, processes: int, progress: _Progress) -> list[Task]:
    """Returns the tasks that were in other hands."""
    context = multiprocessing.get_context("spawn")  # The caller may have threads, or a CUDA context.
    state = _WorkerState(
        tokenizer,
        threads=usable_threads() // processes,
        batches=context.RawValue(ctypes.c_int64, 0),
        cancelled=context.RawValue(ctypes.c_bool, False),
    )
    in_other_hands = []
    batches_seen = 0
    running: dict[Future[bool], Task] = {}
    queue = sorted(tasks, key=lambda task: task.part.size)  # Taken from its end: the largest must not start last.
    with ProcessPoolExecutor(processes, context, initializer=_start_worker, initargs=(state,)) as pool:
        try:
            while queue or running:
                while queue and len(running) < 2 * processes:
                    task = queue.pop()
                    running[pool.submit(_work, task)] = task
                for future in wait(running, WAIT_S, FIRST_COMPLETED).done:
                    task = running.pop(future)
                    if future.result():
                        progress.finished(task)
                    else:
                        in_other_hands.append(task)
                if state.batches.value != batches_seen:
                    batches_seen = state.batches.value
                    progress.report()
        except BrokenProcessPool:
            hint = "The host may be out of memory. Run it again: it goes on where it stopped."
            raise LaunchError("A tokenising process was killed.", hint) from None
        finally:
            state.cancelled.value = True
    return in_other_hands


def _start_worker(state: _WorkerState) -> None:
    global _worker
    _worker = state
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which cancels in good order.
    os.environ["RAYON_NUM_THREADS"] = str(state.threads)
    os.environ["TOKENIZERS_PARALLELISM"] = "true" if state.threads > 1 else "false"


def _work(task: Task) -> bool:
    def on_batch() -> None:
        _worker.batches.value += 1
        if _worker.cancelled.value:
            raise InterruptedError

    try:
        return _attempt(task, _worker.tokenizer, on_batch)
    except InterruptedError:
        return False
