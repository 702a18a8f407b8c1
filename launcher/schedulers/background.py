"""Starting fmlaunch again in a process that outlives this one."""

import os
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.launch.command import own_program
from launcher.launch.frozen_job import FrozenJob
from launcher.launch.plan import LaunchPlan
from launcher.runs.record import make_folders


def spawn(
    args: Sequence[str], log: Path, env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """Runs a hidden command in a session of its own, so that neither a hang-up nor Ctrl-C reaches it."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            [*own_program("fmlaunch", "launcher"), *args],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **(env or {})},
            pass_fds=pass_fds,
            start_new_session=True,
        )
    # A program that lives on, such as a notebook, would otherwise collect zombies.
    threading.Thread(target=process.wait, daemon=True).start()
    return process


def spawn_run(plan: LaunchPlan, env: Mapping[str, str] | None = None) -> "subprocess.Popen[bytes]":
    """Its output goes to the run's job.log."""
    make_folders(plan.paths)
    return spawn(["detached", str(FrozenJob.of(plan).save())], plan.paths.job_log, env)
