import contextlib
import os
import subprocess
import time

import psutil

from launcher.launch.command import own_program
from launcher.runs.lease import node_lease
from launcher.runs.paths import RunPaths

FMLAUNCH = own_program("fmlaunch", "launcher")


def fmlaunch(*args, status=0, **options):
    """The installed command, in a process of its own."""
    done = subprocess.run([*FMLAUNCH, *map(str, args)], capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def started(*args, prefix=(), log="fmlaunch.log"):
    with open(log, "ab") as output:
        process = subprocess.Popen([*prefix, *FMLAUNCH, *map(str, args)], stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(condition, seconds=90, gap=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(gap)
    return result


def processes_of(run_id, rank=None):
    """What a run of this test's folder has started and still runs: torchrun, ranks and their children."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            env = process.environ()
            is_ours = env.get("FMLAUNCH_RUN_ID") == run_id and env["FMLAUNCH_LOG_DIR"].startswith(os.getcwd())
            if is_ours and (rank is None or env.get("RANK") == str(rank)):
                found.append(process)
    return found


def supervisor_of(run_id, node_rank=0):
    """The fmlaunch that holds a node of a run of this test's folder."""
    return psutil.Process(node_lease(RunPaths("data", run_id).control, node_rank).holder().pid)
