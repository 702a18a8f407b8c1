"""The check of a few seconds that each node makes of itself before each attempt."""

import os
import shlex
import shutil
import subprocess
import tempfile

from launcher.errors import FailureKind, LaunchError
from launcher.hardware.gpus import memory_fault
from launcher.launch.plan import LaunchPlan
from launcher.units import size

LEAST_TEMPORARY_BYTES = 2**20
NODE_CHECK_TIMEOUT_S = 120


def check_health(plan: LaunchPlan) -> None:
    """Raises LaunchError if this node is unfit."""
    check_temporary_folder()
    if plan.topology.devices.kind != "cpu" and not plan.skips_checks:
        for gpu in plan.topology.used_gpus:
            if fault := memory_fault(gpu.index):
                hint = "Have it reset, or leave this host out; --skip_checks runs on it anyway."
                raise LaunchError(f"GPU {gpu.index} {fault}.", hint, FailureKind.GPU_FAULT)
    if plan.recovery.node_check:
        _run_node_check(plan.recovery.node_check)


def check_temporary_folder() -> None:
    """Ranks report and write their output there, so a job fails without a word if it is full."""
    hint = "Free some space there, or point TMPDIR elsewhere."
    try:
        folder = tempfile.gettempdir()
        free = shutil.disk_usage(folder).free
    except OSError:
        folder, free = os.environ.get("TMPDIR", "/tmp"), 0
    if free < LEAST_TEMPORARY_BYTES:
        message = f"the node's temporary folder {folder} is full ({size(free)} free)."
        raise LaunchError(message, hint, FailureKind.TEMPORARY_FOLDER)


def _run_node_check(command: str) -> None:
    try:
        # A file, since a pipe would stay open for as long as any child of the command lives.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            status = subprocess.call(
                shlex.split(command),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=NODE_CHECK_TIMEOUT_S,
            )
            output.seek(max(0, output.tell() - 1000))
            last_line = output.read().strip().rpartition("\n")[2][:200]
    except subprocess.TimeoutExpired:
        problem = f"node_check gave no answer in {NODE_CHECK_TIMEOUT_S} s."
    except (OSError, ValueError) as error:  # It would fail on every host, so it says nothing of this one.
        raise LaunchError(f"node_check cannot be run: {error}.", "Mend the command.", FailureKind.CHECK) from None
    else:
        if not status:
            return
        problem = f"node_check exited with status {status}: {last_line!r}"
    raise LaunchError(problem, "Have the host checked, or leave it out.", FailureKind.UNHEALTHY)
