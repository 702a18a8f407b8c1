"""Finding a run, and the settings with which it would be launched again."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.config.layers import Flags, override, site_settings
from launcher.config.settings import Settings
from launcher.config.urls import refuse_url
from launcher.data.sources.token_names import megatron_tokens
from launcher.data.sources.walk import list_files
from launcher.errors import FailureKind, InputError
from launcher.launch.resolve import PATH_KEYS
from launcher.runs.chains import has_trained
from launcher.runs.ids import find_run
from launcher.runs.paths import RunPaths
from launcher.runs.record import is_altered, read_record
from launcher.runs.record_copies import how_to_restore
from launcher.runs.sweeps import read_sweep

# Where one launch ran, and what it was allowed to pass over, says nothing about the next.
OF_ONE_LAUNCH = ("node_rank", "master_addr", "skip_checks", "dependency", "restart_data")
MAY_NAME_FILES = (*PATH_KEYS, "model_config", "dataset_config", "hosts", "ssh_config", "template", "cache_dir")


@dataclass(frozen=True)
class RecordedLaunch:
    settings: Settings
    directory: str
    """Where their relative paths start, and so where they have to be planned."""


def work_folder(work_dir: str | os.PathLike[str] | None) -> str:
    """With none given, the site's default."""
    folder = os.path.expanduser(work_dir or site_settings().entry.work_dir)
    if not os.path.isdir(folder):  # Version 0.1.0 took a URL for a folder's name, and its runs are there.
        refuse_url("work_dir", folder, "command line" if work_dir else "the site's defaults")
    return folder


def find_named_run(work_dir: str | os.PathLike[str] | None, name: str) -> RunPaths:
    return find_run(work_folder(work_dir), name)


def find_named_runs(work_dir: str, names: Sequence[str]) -> list[RunPaths]:
    """Each once. A sweep stands for those of its runs that have been launched."""
    runs = []
    for name in names:
        sweep = read_sweep(work_dir, name)
        launched = (
            [RunPaths(work_dir, run) for run in sweep.runs if RunPaths(work_dir, run).record.exists()] if sweep else []
        )
        runs += launched or [find_run(work_dir, name)]
    return list(dict.fromkeys(runs))


def recorded_launch(paths: RunPaths, flags: Flags, extra_args: Sequence[str] | None = None) -> RecordedLaunch:
    """A run's settings, with `flags` on top. `extra_args`, unless None, replace the run's own."""
    for key in ("config", "model_unique"):
        if key in flags:
            hint = "Launch with --config and --model_unique instead."
            raise InputError(f"--{key} cannot change for a recorded run.", hint)
    if "work_dir" in flags:
        raise InputError("work_dir cannot change for a recorded run.", "Move the folder, and look for the run there.")
    paths = paths.absolute()
    record = read_record(paths)
    settings = record.requested.without(*OF_ONE_LAUNCH)
    if is_altered(paths):
        hint = f"{how_to_restore(paths)} If you have edited it on purpose, empty {paths.launches}."
        raise InputError(f"{paths.record} differs from every launch's own record.", hint, FailureKind.DAMAGE)
    if has_trained(paths):
        settings = settings.without("after")
    settings = settings.without(*(key for key in ("nnodes", "n_gpus") if not settings.chosen(key)))

    def is_found_from(directory: str) -> bool:
        work_dir = os.path.join(directory, os.path.expanduser(settings.entry.work_dir))
        return os.path.realpath(work_dir) == os.path.realpath(paths.work_dir)

    # If the folder was moved or copied, its relative paths now start here.
    directory = os.getcwd()
    if is_found_from(record.directory) and os.path.isdir(record.directory):
        directory = record.directory
    if not is_found_from(directory):
        settings = settings.derive("where the run was found", work_dir=paths.work_dir)
    if not os.path.samefile(directory, os.curdir):
        flags = {key: _absolute_if_here(value) if key in MAY_NAME_FILES else value for key, value in flags.items()}
    settings = override(settings.derive("the run", model_unique=paths.run_id), flags)
    if extra_args is not None:
        settings = replace(settings, extra_args=tuple(extra_args))
    return RecordedLaunch(settings, directory)


def _absolute_if_here(value: object) -> object:
    """A path that the user has just given starts where they are, and not where the run was launched."""
    if not isinstance(value, str):
        return value
    names = [value] if os.path.exists(value) else [name.strip() for name in value.split(",")]
    here = [name for name in names if os.path.exists(name) or list_files(name) or megatron_tokens(name)]
    return ",".join(os.path.abspath(name) if name in here else name for name in names) if here else value
