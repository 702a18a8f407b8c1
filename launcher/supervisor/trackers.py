"""The processes that send a run's metrics to its trackers, for as long as node 0 supervises it."""

import contextlib
import logging
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

from launcher.launch.command import command_for
from launcher.launch.plan import LaunchPlan
from launcher.process import die_with_parent
from launcher.runs.paths import RunPaths
from launcher.tracking.state import read_state

logger = logging.getLogger(__name__)

# Without the first entry of the path, which is the working directory, where W&B keeps a folder of its own name.
SENDER_CODE = "import sys; del sys.path[0]; from launcher.tracking.sender import main; main()"
LAST_WAIT_S, LAST_WAIT_IF_FAILING_S = 15, 3


@contextlib.contextmanager
def reporting(plan: LaunchPlan) -> Iterator[None]:
    """At its end, once the run's state is recorded, it waits briefly for the last lines to be sent."""
    paths, senders = plan.paths.absolute(), {}
    for tracker in plan.settings.tracking.trackers if plan.topology.node_rank == 0 else ():
        try:
            senders[tracker] = _start(paths, tracker)
        except OSError as error:
            logger.warning(f"nothing is sent to {tracker}: {error.strerror}.")
    try:
        yield
    finally:
        began = time.monotonic()
        for sender in senders.values():
            assert sender.stdin
            sender.stdin.close()
        for tracker, sender in senders.items():
            limit = LAST_WAIT_IF_FAILING_S if read_state(paths, tracker).error else LAST_WAIT_S
            has_all = _await(sender, began + limit)
            state = read_state(paths, tracker)
            if has_all:
                logger.info(f"{tracker}: {state.place}")
                continue
            state = state.model_copy(update={"error": state.error or "It has not taken the rest in time."})
            state.post(paths.tracker_state(tracker))
            logger.warning(f"{state.describe()}\n  To send the rest: {command_for('sync', plan.paths)}")


def _start(paths: RunPaths, tracker: str) -> "subprocess.Popen[bytes]":
    """Its output is dropped: a client may print the address that it was given, with a password in it."""
    return subprocess.Popen(
        [sys.executable, "-c", SENDER_CODE, paths.work_dir, paths.run_id, tracker],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )


def _await(sender: "subprocess.Popen[bytes]", deadline: float) -> bool:
    """Whether it has sent all. It is ended if need be, with W&B's own service."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return sender.wait(max(0, deadline - time.monotonic())) == 0
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(sender.pid).children(recursive=True):
            child.kill()
    sender.kill()
    sender.wait()
    return False
