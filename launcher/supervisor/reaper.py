"""Runs torchrun, and ends all of its descendants when it exits or when the supervisor goes away.

torchrun puts each worker in a session of its own, so killing a process group misses them. This process
adopts every orphan below it, and learns of the supervisor's death, even by SIGKILL, from a closed pipe.

    python reaper.py PIPE_FD SCRATCH_DIR IGNORED_SIGNALS COMMAND...
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

from launcher.process import adopt_orphans, die_with_parent

# A process that is stuck in the kernel does not die, and must not hold up the job.
KILL_WAIT_S = 10
DISMISSED = b"."
"""Sent before the pipe is closed on purpose. The supervisor then still has logs to read."""


def kill_descendants(chosen: Callable[[psutil.Process], bool] = lambda _: True) -> None:
    """Kills and reaps them, again and again, since one may fork while the others die."""
    deadline = time.monotonic() + KILL_WAIT_S
    while time.monotonic() < deadline:
        victims = list(filter(chosen, psutil.Process().children(recursive=True)))
        if not victims:
            return
        for process in victims:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        for process in victims:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)


def main(pipe: int, scratch: str, ignored: list[str], command: list[str]) -> int:
    """Returns torchrun's exit status as a shell would: 128 + N for signal N."""
    adopt_orphans()
    # Slurm and LSF signal every process of a job. Unlike ignoring, a handler is not passed on to torchrun.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN if name in ignored else lambda *_: None)
    try:
        torchrun = subprocess.Popen(command, preexec_fn=die_with_parent)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while torchrun.poll() is None and not select.select([pipe], [], [], 0.05)[0]:
        pass
    status = torchrun.returncode
    kill_descendants()
    if status is None and os.read(pipe, 1) != DISMISSED:
        shutil.rmtree(scratch, ignore_errors=True)
    if status is None:
        return 1
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3].split(","), sys.argv[4:]))
