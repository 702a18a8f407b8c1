"""Run IDs: making one, checking one, and finding the one that the user means."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from launcher.config.locate import config_name
from launcher.config.settings import TRAIN_SPECS, Settings
from launcher.errors import InputError, closest, shorten
from launcher.retry import FAULTS, retrying
from launcher.runs.paths import RunPaths, logs_root
from launcher.runs.sweeps import is_waiting
from launcher.shared_fs import list_fresh
from launcher.storage import digest

MAX_ID_BYTES = 160
MAX_FILE_NAME_BYTES = 255


def new_run_id(settings: Settings, environ: Mapping[str, str], shared_job: str) -> tuple[str, str]:
    """An ID for a run that has none, and what it was made from.

    `shared_job` names a job whose nodes each run this, and must arrive at the same ID.
    """
    if environ.get("JEEVES_JOB_ID"):
        return environ["JEEVES_JOB_ID"], "$JEEVES_JOB_ID"
    if shared_job:
        return _id_within_job(settings, shared_job), "job and settings"
    return f"{run_label(settings)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}", "config and time"


def _id_within_job(settings: Settings, job: str) -> str:
    def id_from(keys: list[str]) -> str:
        experiment = [{key: settings[key].value for key in keys}]
        return (
            f"{run_label(settings)}-{slug(job)}-{digest([experiment, settings.entry.target, settings.extra_args], 8)}"
        )

    chosen = [key for key in TRAIN_SPECS if settings.chosen(key)]
    # Version 0.1.0 left out the values that it had rewritten, such as a path with a ~. A job that began under it
    # and is requeued must find its run again.
    earlier = id_from([key for key in chosen if key not in settings.derived])
    return earlier if os.path.exists(RunPaths(RunPaths.of(settings).work_dir, earlier).record) else id_from(chosen)


def run_label(settings: Settings) -> str:
    """The word that a new ID begins with: the config's name, or failing that the model's or the script's."""
    names = []
    if not settings.chosen("config"):
        names += [settings.text("pretrained_model"), settings.text("model_config")]
        if not settings.entry.pass_settings:
            names.append(settings.entry.module or Path(settings.entry.script).stem)
    names += [settings.names.config, "run"]
    return slug(config_name(next(name for name in names if name)))


def slug(text: str, limit: int = 60) -> str:
    """`text`, in characters that are safe in a file's name and in a scheduler's directive."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:limit].strip(".-") or "run"


def check_run_names(settings: Settings) -> None:
    """Raises InputError unless the ID and the group name folders within the work folder."""
    run_id, group = settings.names.model_unique, settings.names.exp_group

    def refusal(key: str, hint: str) -> InputError:
        given = settings[key]
        return InputError(f"{key} cannot be {shorten(given.value)} ({given.where or 'command line'}).", hint)

    for key, name in (("model_unique", run_id), ("exp_group", group)):
        try:
            os.fsencode(name)
        except UnicodeEncodeError:
            raise refusal(key, "This locale has no such file names. Set LC_ALL=C.UTF-8, or use ASCII.") from None
    if "/" in run_id or run_id in (".", "..", "logs") or not run_id.isprintable():
        hint = "A run ID names one folder: no /, no control characters, and not ., .. or logs."
        raise refusal("model_unique", f"{hint} To group runs, use --exp_group.")
    if len(os.fsencode(run_id)) > MAX_ID_BYTES:
        raise refusal("model_unique", f"Use at most {MAX_ID_BYTES} bytes.")
    parts = (group + run_id).split("/")
    if ".." in parts or not group.isprintable() or any(len(os.fsencode(one)) > MAX_FILE_NAME_BYTES for one in parts):
        raise refusal("exp_group", "It names a folder under tensorboard/: no .., and no control characters.")


def list_runs(work_dir: str) -> list[str]:
    """The IDs of the runs that have a record, in no order."""
    root = Path(logs_root(work_dir))
    try:
        names = retrying(lambda: list_fresh(root), f"list {root}")
    except OSError:
        return []
    return [name for name in names if _has_record(root / name)]


def _has_record(logs: Path) -> bool:
    """A folder that cannot be read counts, so that it is shown as unreadable."""
    try:
        return os.path.exists(logs / "run.json") or "run.json" in list_fresh(logs)
    except OSError as error:
        return error.errno in FAULTS


def launch_time(paths: RunPaths) -> int:
    """For putting runs in the order of their latest launch."""
    return paths.record.stat().st_mtime_ns


def find_run(work_dir: str, name: str) -> RunPaths:
    """The run whose ID is `name` or starts with it; or, for `last`, the one launched last."""
    runs = list_runs(work_dir)
    if name in runs or ("/" not in name and is_waiting(RunPaths(work_dir, name))):
        return RunPaths(work_dir, name)
    if name == "last" and runs:
        return max((RunPaths(work_dir, run) for run in runs), key=launch_time)
    matches = sorted(run for run in runs if run.startswith(name))
    if len(matches) > 1:
        raise InputError(f"{shorten(name)} matches {len(matches)} runs: {', '.join(matches[:8])}.", "Give more of it.")
    if not matches:
        near = closest(name, runs)
        raise InputError(
            f"No run {shorten(name)} in {work_dir}.",
            f"Did you mean {near}?" if near else "`fmlaunch status` lists the runs; --work_dir looks elsewhere.",
        )
    return RunPaths(work_dir, matches[0])
