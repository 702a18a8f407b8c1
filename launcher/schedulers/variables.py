"""Which of the submitter's variables reach a job."""

import fnmatch
from collections.abc import Iterable, Mapping

from launcher.config.launching import SchedulerSettings
from launcher.config.secrets import SECRET_NAME
from launcher.config.settings import Settings

ALWAYS_FORWARDED = ("NCCL_*", "TORCH_NCCL_*", "GLOO_*")
# What describes the job that we may be running in, and must not reach a new one.
PARENT_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "FMLAUNCH_", "TORCHELASTIC_", "SGE_HGR_")
PARENT_NAMES = {
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "MASTER_ADDR",
    "MASTER_PORT",
    "WORLD_SIZE",
    "RANK",
    "LOCAL_RANK",
    "PE_HOSTFILE",
}
KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "FMLAUNCH_STORAGE_PATIENCE"}
LONGEST_VALUE = 9000  # Grid Engine cuts each NAME=VALUE at 10,000 characters.


def without_parent_job(environ: Mapping[str, str]) -> dict[str, str]:
    inherited = {name for name in environ if name.startswith(PARENT_PREFIXES) or name in PARENT_NAMES} - KEPT
    if "SLURM_JOB_ID" in environ or "PBS_JOBID" in environ:
        inherited.add("OMP_NUM_THREADS")
    return {name: value for name, value in environ.items() if name not in inherited}


def with_trackers(settings: Settings) -> SchedulerSettings:
    """Forwarding the trackers' variables too. Only for a way to the nodes that shows their keys to nobody."""
    patterns = [f"{tracker.upper()}_*" for tracker in settings.tracking.trackers]
    return settings.scheduler.model_copy(update={"forward_env": (*settings.scheduler.forward_env, *patterns)})


def named_by_user(settings: SchedulerSettings, names: Iterable[str]) -> list[str]:
    """Those that `forward_env` matches."""
    return _matching(" ".join(settings.forward_env).replace(",", " ").split(), names)


def forwarded(settings: SchedulerSettings, names: Iterable[str]) -> list[str]:
    """Those that reach the nodes even where the others do not."""
    names = list(names)
    return sorted({*_matching(ALWAYS_FORWARDED, names), *named_by_user(settings, names)})


def _matching(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def for_qsub(settings: SchedulerSettings, environ: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """What `qsub -V` is to see, and warnings about the rest."""
    variables = {
        name: value for name, value in without_parent_job(environ).items() if not name.startswith("BASH_FUNC_")
    }
    secrets = sorted(set(filter(SECRET_NAME.search, variables)) - set(named_by_user(settings, variables)))
    broken = sorted(
        name
        for name, value in variables.items()
        if ("\n" in value or len(value) > LONGEST_VALUE) and name not in secrets
    )
    warnings = []
    if secrets:
        warnings.append(
            f"The job does not get {', '.join(secrets)}, since qstat would show that to other users. "
            "Set it from a file in --setup, or pass it all the same with --forward_env NAME."
        )
    if broken:
        warnings.append(
            f"The job does not get {', '.join(broken)}, since qsub cuts long values and line breaks. Use --setup."
        )
    return {name: value for name, value in variables.items() if name not in {*secrets, *broken}}, warnings
