"""This node's torchrun, under the reaper that ends whatever it leaves behind; and the workers below it."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from launcher import progress
from launcher.launch.plan import LaunchPlan
from launcher.process import adopt_orphans
from launcher.supervisor import reaper

# A little more than the reaper takes at most to end its descendants.
REAPER_WAIT_S = reaper.KILL_WAIT_S + 2


class Torchrun:
    def __init__(self, plan: LaunchPlan, scratch: Path, log: Path, variables: Mapping[str, str]) -> None:
        """Starts it. `scratch` is where its ranks report, and also marks its processes as ours."""
        adopt_orphans()
        self._scratch = scratch
        env = {**os.environ, **plan.env, **variables, progress.CONTROL_VARIABLE: str(scratch)}
        # Slurm sends TERM to torchrun too, which would kill the ranks 30 s into their save.
        env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(round(plan.recovery.save_timeout)))
        ignored_signals = "SIGUSR2"
        if plan.entry_point.is_bundled:
            # Its ranks learn of a stop from us, so torchrun has no reason to act on these.
            env["PET_SIGNALS_TO_HANDLE"] = "SIGQUIT"
            ignored_signals = "SIGUSR1,SIGUSR2,SIGINT,SIGTERM"
        elif plan.capabilities.queues:
            # LSF cancels a job with INT to every process, which would end a rank before it has saved.
            env["PET_SIGNALS_TO_HANDLE"] = "SIGTERM,SIGHUP,SIGQUIT"
            ignored_signals = "SIGUSR2,SIGINT"
        # -c, so that neither this package's folder nor the working directory shadows a module.
        code = f"import runpy, sys; sys.path.pop(0); runpy.run_path({reaper.__file__!r}, run_name='__main__')"
        read_end, self._lifeline = os.pipe()
        with log.open("ab") as output:
            self._reaper = subprocess.Popen(
                [sys.executable, "-c", code, str(read_end), str(scratch), ignored_signals, *plan.command],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[read_end],
                start_new_session=True,
            )
        os.close(read_end)

    def wait(self, seconds: float) -> int | None:
        """Its exit status, with 128 + N for signal N; None if it still runs after `seconds`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(seconds)
        return self._reaper.returncode

    def end(self) -> None:
        """Kills it, if it still runs, and all of its descendants."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, reaper.DISMISSED)
        os.close(self._lifeline)
        self.wait(REAPER_WAIT_S)
        reaper.kill_descendants(self._is_ours)  # In case it was the reaper that died.

    def signal_workers(self, number: int) -> bool:
        """Directly: torchrun would die of USR1, and follows any other signal with a kill. False if none run."""
        sent = False
        for process in filter(self._is_ours, psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                if _is_worker(process):
                    process.send_signal(number)
                    sent = True
        return sent

    def _is_ours(self, process: psutil.Process) -> bool:
        return _variable(process, progress.CONTROL_VARIABLE) == str(self._scratch)


def _is_worker(process: psutil.Process) -> bool:
    """torchrun gives each worker an error file of its own, which that worker's children merely inherit."""
    error_file = _variable(process, "TORCHELASTIC_ERROR_FILE")
    return error_file is not None and error_file != _variable(process.parent(), "TORCHELASTIC_ERROR_FILE")


def _variable(process: psutil.Process | None, name: str) -> str | None:
    try:
        return process.environ().get(name) if process else None
    except psutil.Error:
        return None
