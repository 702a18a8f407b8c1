"""Sharing the tokenising among this machine's cores, and with any other machine that uses the cache.

A lease on each part spares double work. Nothing more rests on it: two writers make the same shard.
"""

import contextlib
import multiprocessing
import os
import shutil
import signal
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from launcher.data.cache.build import Task, tokenise
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import LaunchError
from launcher.hardware.host import usable_threads
from launcher.process import die_with_parent
from launcher.runs.lease import Lease

# Below this, starting processes takes longer than the work.
POOL_FROM_BYTES = 8 * 2**20
WAIT_S = 0.2
OnProgress = Callable[[float], None]

_worker: dict[str, Any] = {}


def exclusively(target: Path, work: Callable[[], None]) -> bool:
    """Do `work` unless another process is at it. Returns whether it ran."""
    lease = Lease(target.with_name(f".{target.name}.lock"))
    try:
        if not lease.acquire():
            return False
    except FileNotFoundError:  # Its holder has just finished, and removed the folder.
        return False
    try:
        for leftover in target.parent.glob(f".{target.name}*.tmp"):
            leftover.unlink(missing_ok=True)
        work()
    finally:
        lease.release()
        shutil.rmtree(lease.folder, ignore_errors=True)
    return True


def run_tasks(tasks: list[Task], tokenizer: Tokenizer, on_progress: OnProgress) -> None:
    total = sum(task.part.size for task in tasks) or 1
    pending = [task for task in tasks if not task.is_done()]
    done = total - sum(task.part.size for task in pending)

    def advance(size: int = 0) -> None:
        nonlocal done
        done += size
        on_progress(done / total)

    processes = min(usable_threads(), len(pending))
    if processes > 1 and total - done >= POOL_FROM_BYTES:
        pending = _run_in_pool(pending, tokenizer, processes, advance)
    # What is left is small, or in other hands. Should those die, their lease ends and it is done here.
    while pending:
        busy = []
        for task in pending:
            if _attempt(task, tokenizer, advance):
                advance(task.part.size)
            else:
                busy.append(task)
        if pending := busy:
            advance()
            time.sleep(WAIT_S)


def _attempt(task: Task, tokenizer: Tokenizer, alive: Callable[[], None]) -> bool:
    return task.is_done() or exclusively(task.prefix, lambda: tokenise(task, tokenizer, alive))


def _run_in_pool(tasks: list[Task], tokenizer: Tokenizer, processes: int, advance: Callable[[int], None]) -> list[Task]:
    context = multiprocessing.get_context("spawn")  # The caller may have threads, or a CUDA context.
    batches, cancelled = context.RawValue("q", 0), context.RawValue("b", 0)
    arguments = (tokenizer, usable_threads() // processes, batches, cancelled)
    busy, seen = [], 0
    running: dict[Future[bool], Task] = {}
    queue = sorted(tasks, key=lambda task: task.part.size)
    with ProcessPoolExecutor(processes, context, _start_worker, arguments) as pool:
        try:
            while queue or running:
                while queue and len(running) < 2 * processes:
                    running[pool.submit(_work, queue[-1])] = queue[-1]
                    queue.pop()
                for future in wait(running, WAIT_S, FIRST_COMPLETED).done:
                    task = running.pop(future)
                    if future.result():
                        advance(task.part.size)
                    else:
                        busy.append(task)
                if batches.value != seen:
                    seen = batches.value
                    advance(0)
        except BrokenProcessPool:
            hint = "The host may be out of memory. Run it again: it goes on where it stopped."
            raise LaunchError("A tokenising process was killed.", hint) from None
        finally:
            cancelled.value = 1
    return busy


def _start_worker(tokenizer: Tokenizer, threads: int, batches: Any, cancelled: Any) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(RAYON_NUM_THREADS=str(threads), TOKENIZERS_PARALLELISM=str(threads > 1).lower())
    _worker.update(tokenizer=tokenizer, batches=batches, cancelled=cancelled)


def _work(task: Task) -> bool:
    def alive() -> None:
        _worker["batches"].value += 1
        if _worker["cancelled"].value:
            raise InterruptedError

    with contextlib.suppress(InterruptedError):
        return _attempt(task, _worker["tokenizer"], alive)
    return False
