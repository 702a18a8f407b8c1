"""Running a scheduler's own commands."""

import os
import re
import subprocess
from collections.abc import Mapping

from launcher.errors import InputError, LaunchError
from launcher.schedulers.variables import without_parent_job

TIMEOUT_S = 120
LOOK_FIRST = "Look at the queue before you try again."


def call(command: list[str], stdin: str = "", harmless: str | None = None, env: Mapping[str, str] | None = None) -> str:
    """Its stdout. Raises LaunchError if it fails, unless its message matches `harmless`.

    These programs have no exit status of their own for an unknown job, so only their words tell.
    """
    try:
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            errors="surrogateescape",
            timeout=TIMEOUT_S,
            env=without_parent_job(os.environ) if env is None else env,
        )
    except OSError as error:
        hint = "Run this on the cluster's head node; --dry-run prints the script anywhere."
        raise LaunchError(f"Cannot run {command[0]}: {error.strerror}.", hint) from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"{command[0]} did not answer in {TIMEOUT_S} s.", LOOK_FIRST) from None
    said = " ".join((done.stderr or done.stdout).split())
    if done.returncode and not (harmless and re.search(harmless, said)):
        hint = "Check the scheduler's settings; --dry-run shows the script."
        raise LaunchError(f"{command[0]} refused: {said[:600]}", hint)
    return done.stdout


def job_id_in(answer: str, pattern: str, program: str) -> str:
    """The first group of `pattern` in what `program` answered to a submission."""
    found = re.search(pattern, answer)
    if not found:
        raise InputError(f"{program} gave no job id: {answer.strip()[:200]!r}", LOOK_FIRST)
    return found[1]
