"""What every batch scheduler can do, and how its commands are run."""

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher.errors import InputError, LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.storage import Json

TIMEOUT_S = 120
# What describes the job that we may be running in, and must not reach a new one.
PARENT_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "FMLAUNCH_", "TORCHELASTIC_")
PARENT_NAMES = {
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "MASTER_ADDR",
    "MASTER_PORT",
    "WORLD_SIZE",
    "RANK",
    "LOCAL_RANK",
}
KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}


@dataclass(frozen=True)
class JobState:
    state: str
    """queued, running, stopped, failed or finished."""
    detail: str = ""


class Queue(ABC):
    template: str

    def variables(self, plan: LaunchPlan, shared: Json) -> Json:
        """What its template needs besides the shared variables."""
        return {}

    def check(self, plan: LaunchPlan, script: str) -> None:  # noqa: B027
        """Ask the scheduler whether it could ever run this."""

    @abstractmethod
    def submit(self, plan: LaunchPlan, script: str) -> str:
        """Returns the job's id."""

    @abstractmethod
    def states(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        """In one query. A job that the scheduler no longer knows is left out."""

    @abstractmethod
    def cancel(self, job_id: str) -> None: ...


def without_parent_job(environ: Mapping[str, str]) -> dict[str, str]:
    inherited = {name for name in environ if name.startswith(PARENT_PREFIXES) or name in PARENT_NAMES} - KEPT
    if "SLURM_JOB_ID" in environ:
        inherited.add("OMP_NUM_THREADS")
    return {name: value for name, value in environ.items() if name not in inherited}


def call(
    command: list[str], script: str = "", harmless: str | None = None, env: Mapping[str, str] | None = None
) -> str:
    """Its stdout. A failure whose message holds `harmless` counts as an answer."""
    try:
        done = subprocess.run(
            command,
            input=script,
            capture_output=True,
            errors="surrogateescape",
            timeout=TIMEOUT_S,
            env=without_parent_job(os.environ) if env is None else env,
        )
    except OSError as error:
        hint = "Run this on the cluster's head node; --dry-run prints the script anywhere."
        raise LaunchError(f"Cannot run {command[0]}: {error.strerror}.", hint) from None
    except subprocess.TimeoutExpired:
        raise LaunchError(
            f"{command[0]} did not answer in {TIMEOUT_S} s.", "Look at the queue before you try again."
        ) from None
    said = " ".join((done.stderr or done.stdout).split())
    if done.returncode and not (harmless and harmless in said):
        raise LaunchError(
            f"{command[0]} refused: {said[:600]}",
            "Check the scheduler's settings; --dry-run shows the script.",
        )
    return done.stdout


def job_id_in(found: str | None, program: str, answer: str) -> str:
    if not found:
        raise InputError(
            f"{program} gave no job id: {answer.strip()[:200]!r}", "Look at the queue before you try again."
        )
    return found
