"""Run IDs: making one, checking one, and finding the one that the user means."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from launcher.config.locate import config_name
from launcher.config.settings import TRAIN_SPECS, Settings
from launcher.errors import InputError, closest, shorten
from launcher.runs.paths import RunPaths, logs_root
from launcher.storage import digest

MAX_ID_BYTES = 160


def derive_run_id(settings: Settings, environ: Mapping[str, str], shared_job: str = "") -> Settings:
    """`shared_job` names a job whose nodes each run this, and must arrive at the same ID."""
    if not settings.train.model_unique:
        label = run_label(settings)
        if environ.get("JEEVES_JOB_ID"):
            settings = settings.derive("$JEEVES_JOB_ID", model_unique=environ["JEEVES_JOB_ID"])
        elif shared_job:
            experiment = [{key: settings[key].value for key in TRAIN_SPECS if settings.chosen(key)}]
            tag = digest([experiment, settings.launch.entry, settings.extra_args], 8)
            settings = settings.derive("job and settings", model_unique=f"{label}-{slug(shared_job)}-{tag}")
        else:
            fresh = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
            settings = settings.derive("config and time", model_unique=fresh)
    _check_names(settings)
    return settings


def run_label(settings: Settings) -> str:
    train = settings.train
    others = [] if settings.chosen("config") else [train.pretrained_model, train.model_config_]
    script = Path(settings.launch.entry).stem if others and not settings.launch.pass_settings else ""
    return slug(config_name(next(name for name in [*others, script, train.config, "run"] if name)))


def slug(text: str, limit: int = 60) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:limit].strip(".-") or "run"


def _check_names(settings: Settings) -> None:
    run_id, group = settings.train.model_unique, settings.train.exp_group

    def refuse(key: str, hint: str) -> InputError:
        given = settings[key]
        return InputError(f"{key} cannot be {shorten(given.value)} ({given.where or 'command line'}).", hint)

    if "/" in run_id or run_id in (".", "..", "logs") or not run_id.isprintable():
        hint = "A run ID names one folder: no /, no control characters, and not ., .. or logs."
        raise refuse("model_unique", hint + " To group runs, use --exp_group.")
    if len(os.fsencode(run_id)) > MAX_ID_BYTES:
        raise refuse("model_unique", f"Use at most {MAX_ID_BYTES} bytes.")
    parts = (group + run_id).split("/")
    if ".." in parts or not group.isprintable() or any(len(os.fsencode(part)) > 255 for part in parts):
        raise refuse("exp_group", "It names a folder under tensorboard/: no .., and no control characters.")


def list_runs(work_dir: str) -> list[str]:
    try:
        return [entry.name for entry in os.scandir(logs_root(work_dir)) if os.path.exists(f"{entry.path}/run.json")]
    except OSError:
        return []


def find_run(work_dir: str, name: str) -> RunPaths:
    """The run whose ID is `name` or starts with it; or, for `last`, the one launched last."""
    runs = list_runs(work_dir)
    if name == "last" and runs and name not in runs:
        name = max(runs, key=lambda run: RunPaths(work_dir, run).record.stat().st_mtime_ns)
    matches = [name] if name in runs else sorted(run for run in runs if run.startswith(name))
    if len(matches) > 1:
        raise InputError(f"{shorten(name)} matches {len(matches)} runs: {', '.join(matches[:8])}.", "Give more of it.")
    if not matches:
        near = closest(name, runs)
        raise InputError(
            f"No run {shorten(name)} in {work_dir}.",
            f"Did you mean {near}?" if near else "`fmlaunch status` lists the runs; --work_dir looks elsewhere.",
        )
    return RunPaths(work_dir, matches[0])
