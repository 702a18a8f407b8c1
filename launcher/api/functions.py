"""The API's functions. Each takes settings as keyword arguments, on top of the working directory's configs."""

import os

from launcher.api import launching, planning, sweeps
from launcher.api.handles import Run, Sweep
from launcher.api.keywords import Words, as_count, as_flags, as_number, as_words
from launcher.api.records import work_folder
from launcher.config.layers import resolve
from launcher.runs.ids import launch_time, list_runs
from launcher.runs.paths import RunPaths
from launcher.runs.record import DryRun
from launcher.sizing.forecast import Assumptions, Forecast


def dry_run(*, extra_args: Words | None = None, **settings: object) -> DryRun:
    """What `launch` would do. It writes nothing, and submits nothing.

    `extra_args` are for the entry point, as what follows `--` on the command line.
    """
    return planning.dry_run_report(planning.plan_launch(resolve(as_flags(settings), as_words(extra_args))))


def plan(
    *,
    gpu: str | float | None = None,
    mfu: float = Assumptions.mfu,
    node_mtbf_days: float = Assumptions.node_mtbf_days,
    extra_args: Words | None = None,
    **settings: object,
) -> Forecast:
    """Whether a job will fit, and what it will cost. `gpu` is a name or a size in GiB; by default this machine's.

    Raises LaunchError for a model whose shape it does not know.
    """
    flags, words = as_flags(settings), as_words(extra_args)
    assumed = Assumptions(as_number("mfu", mfu), as_number("node_mtbf_days", node_mtbf_days))
    return planning.forecast_job(flags, words, None if gpu is None else str(gpu), assumed)


def launch(*, extra_args: Words | None = None, **settings: object) -> Run:
    """Starts a run or submits it, and returns once it is started or queued. It outlives this program.

    A finished run of the bundled entry point is returned as it is; another script is run again. Raises InputError for
    bad settings or a run that is still active, and LaunchError if a check or the scheduler refuses it.
    """
    return Run.at(launching.launch_in_background(resolve(as_flags(settings), as_words(extra_args))))


def runs(work_dir: str | os.PathLike[str] | None = None) -> list[Run]:
    """All runs of a work folder, the one launched last at the end."""
    folder = work_folder(work_dir)
    return [Run.at(paths) for paths in sorted((RunPaths(folder, name) for name in list_runs(folder)), key=launch_time)]


def sweep(
    *, parallel: int | None = None, max_runs: int = sweeps.MAX_RUNS, extra_args: Words | None = None, **settings: object
) -> Sweep:
    """Starts a run for every combination of the settings that are lists, such as `lr=[1e-5, 3e-5]`.

    It returns once all are started or queued, and they outlive this program. `model_unique` names the sweep. The same
    call again starts only the runs that are neither finished nor active.
    """
    at_a_time = None if parallel is None else as_count("parallel", parallel)
    flags = as_flags(settings, lists_are_swept=True)
    planned = sweeps.plan_sweep(flags, as_words(extra_args), as_count("max_runs", max_runs))
    for member in planned.to_start:
        member.insist_on_after()
    sweeps.start_sweep(planned, at_a_time)
    return Sweep(planned.record, planned.work_dir)
