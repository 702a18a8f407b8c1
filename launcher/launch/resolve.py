"""From settings to the TrainJob: what the settings imply for each other, and the files that their names stand for."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from launcher.config.fields import SettingValue
from launcher.config.job import JobPaths, TrainJob
from launcher.config.locate import (
    BUNDLED,
    CONFIG_ENDINGS,
    DATASET,
    MODEL,
    config_name,
    configs_named,
    find_config,
    is_hub_name,
    missing_config,
)
from launcher.config.model import brings_own_config
from launcher.config.model_folder import ADAPTER_CONFIG_NAME, CONFIG_NAME, tokenizer_home
from launcher.config.settings import Layer, Settings
from launcher.errors import InputError, shorten
from launcher.launch.findings import Findings
from launcher.runs.paths import RunPaths

PATH_KEYS = (
    "tokenizer_path",
    "chat_template",
    "pretrained_model",
    "resume",
    "resume_ckpt",
    "data",
    "eval_data",
    "dataset_dir",
    "entry",
)
NOAM_WARMUP = 100
"""ModelScope's, whose users ask for this schedule."""


def with_implied_values(requested: Settings) -> Settings:
    """Adds what follows from the settings alone. Each rule reads only what was requested."""
    requested = _without_foreign_template(requested)
    # No shell expands `~` in a JSON file or after `=`.
    homes = {key: os.path.expanduser(requested.text(key)) for key in PATH_KEYS if requested.text(key).startswith("~")}
    entry_point = "bundled entry point" if requested.bundled else "another entry point"
    # What an earlier launch of the run derived may have been for another model.
    fresh = requested if requested.chosen("max_length") else requested.without("max_length")
    return (
        fresh.derive("~ expanded", **homes)
        .derive("pretrained_model", **_from_pretrained_model(requested))
        .derive(entry_point, **_entry_point_defaults(requested))
    )


def _without_foreign_template(requested: Settings) -> Settings:
    """A config that also serves another trainer may hold that one's word for a template, such as `chatml`."""
    name = requested.text("chat_template")
    names_a_file = os.path.exists(name) or re.fullmatch(r"[^{}]*(/[^{}]*|\.jinja|\.json)", name)
    if not name or names_a_file or requested.layer("chat_template") >= Layer.FLAGS:
        return requested
    warning = f"chat_template {shorten(name)} is ignored: it takes a Jinja file, or a tokenizer's folder or hub name."
    return replace(requested.without("chat_template"), warnings=(*requested.warnings, warning))


def _from_pretrained_model(requested: Settings) -> dict[str, SettingValue]:
    """A Hugging Face model brings its config and tokenizer, unless the same or a higher layer names others."""
    pretrained = os.path.expanduser(requested.text("pretrained_model"))
    if not brings_own_config(pretrained):
        return {}
    brought = {"model_config": pretrained, "tokenizer_path": tokenizer_home(pretrained)}
    return {key: value for key, value in brought.items() if requested.layer(key) < requested.layer("pretrained_model")}


def _entry_point_defaults(requested: Settings) -> dict[str, SettingValue]:
    defaults: dict[str, SettingValue] = {}
    if requested.bundled:
        if not requested.entry.pass_settings:
            raise InputError("pass_settings False needs another script.", "Name it with --entry.")
        defaults |= {"stop_when_end": True, "use_checkpoint": "auto", "compile": "auto", "replicas": "auto"}
        if requested.chosen("inspect_iters") and requested["inspect_iters"].value:
            defaults["print_inspect"] = True
        if requested["lr_scheduler"].value == "noam":
            defaults["warmup_iters"] = NOAM_WARMUP
    else:
        if requested["lr"].value == "auto":
            raise InputError("lr auto needs the bundled entry point.", "Run `fmlaunch lr`, and pass its number.")
        if requested["use_checkpoint"].value in ("auto", "selective") and requested.entry.pass_settings:
            problem = f"use_checkpoint {requested.text('use_checkpoint')} needs the bundled entry point."
            raise InputError(problem, "Another takes 0 or 1.")
        defaults["max_restarts"] = 0  # It may not resume by itself.
        if requested.entry.pass_settings:
            defaults["offload"] = True  # As the wrapper always had it.
    return {key: value for key, value in defaults.items() if not requested.chosen(key)}


def resolve_job(settings: Settings, paths: RunPaths, frozen_configs: Mapping[str, str], findings: Findings) -> TrainJob:
    """`frozen_configs` has, by setting, the copies that were made when the job was submitted."""
    model_config = frozen_configs.get("model_config") or _model_config(settings, findings)
    dataset_config = frozen_configs.get("dataset_config") or _dataset_config(settings, findings)
    files = {
        "model_config": model_config,
        "dataset_config": os.path.join(os.getcwd(), dataset_config),
        "resume_ckpt": _resume_path(settings.text("resume_ckpt"), paths),
    }
    job_paths = JobPaths(
        save=paths.save_arg,
        save_model=f"./not_exist/{paths.run_id}/",
        log_dir=paths.log_arg,
        tensorboard=paths.tensorboard_arg,
        cache_dir=os.path.expanduser(settings.entry.cache_dir) or os.path.join(paths.work_dir, "cache"),
    )
    return TrainJob.from_values(settings.values | files, job_paths)


def _model_config(settings: Settings, findings: Findings) -> str:
    name, train_config = settings.text("model_config"), settings.names.config
    if not name:
        # A train config that is given as a path may have its model config beside it, as in an FM9G folder.
        name = config_name(train_config)
        beside = configs_named(Path(os.path.expanduser(train_config)).parent.parent / MODEL, name)
        if "/" in train_config and beside:
            return str(beside[0])
    elif settings.bundled and not find_config(MODEL, name):
        is_on_hub = is_hub_name(name) and ("/" in name or name == settings.text("pretrained_model"))
        folder = os.path.expanduser(name)
        if is_on_hub or any(os.path.lexists(Path(folder, file)) for file in (CONFIG_NAME, ADAPTER_CONFIG_NAME)):
            return folder
    return _config_path(MODEL, name, settings.bundled, findings, needed=settings.entry.pass_settings)


def _dataset_config(settings: Settings, findings: Findings) -> str:
    needed = settings.entry.pass_settings and not settings.text("data")
    return _config_path(DATASET, settings.text("dataset_config"), settings.bundled, findings, needed)


def _config_path(folder: str, name: str, bundled_entry: bool, findings: Findings, needed: bool) -> str:
    path = find_config(folder, name)
    # Another entry point gets the wrapper's path: our bundled configs are not the ones that its users mean.
    if path and (bundled_entry or path.parent != BUNDLED / folder):
        return str(path)
    wrappers_path = f"{folder}/{name}" if name.endswith(CONFIG_ENDINGS) else f"{folder}/{name}.json"
    if needed and bundled_entry:
        findings.block(missing_config(folder, name))
    elif needed:
        findings.warn(f"{wrappers_path} does not exist.")
    return wrappers_path


def _resume_path(name: str, paths: RunPaths) -> str:
    """As in the wrapper, a name is within the run's folder; but a path that exists only elsewhere is taken too."""
    in_run = os.path.join(paths.save_arg, name)
    is_elsewhere = not name.isdigit() and not os.path.exists(in_run) and os.path.exists(name)
    return name if not name or is_elsewhere else in_run
