"""The files that a launch needs, found and spelled as the entry point will get them."""

import os
from collections.abc import Mapping
from pathlib import Path

from launcher.config.job import JobPaths, TrainJob
from launcher.config.locate import (
    BUNDLED,
    DATASET,
    MODEL,
    config_name,
    find_config,
    is_hub_name,
    missing_config,
)
from launcher.config.model import brings_own_config
from launcher.config.settings import Settings
from launcher.launch.topology import Findings
from launcher.runs.paths import RunPaths

PATH_KEYS = (
    "tokenizer_path",
    "pretrained_model",
    "resume",
    "resume_ckpt",
    "data",
    "eval_data",
    "dataset_dir",
    "entry",
)


def expand_home(settings: Settings) -> Settings:
    """No shell expands `~` in a JSON file or after `=`."""
    homes = {key: os.path.expanduser(settings.text(key)) for key in PATH_KEYS if settings.text(key).startswith("~")}
    return settings.derive("~ expanded", **homes)


def adopt_pretrained(settings: Settings) -> Settings:
    """A Hugging Face model brings its config and tokenizer, unless the same or a higher layer names others."""
    pretrained = settings.text("pretrained_model")
    if not brings_own_config(pretrained):
        return settings
    keys = [
        key for key in ("model_config", "tokenizer_path") if settings.layer(key) < settings.layer("pretrained_model")
    ]
    return settings.derive("pretrained_model", **dict.fromkeys(keys, pretrained))


def locate_files(settings: Settings, paths: RunPaths, frozen: Mapping[str, str], findings: Findings) -> TrainJob:
    """`frozen` has the copies of the configs that were made when the job was submitted."""
    train = settings.train
    needed = settings.launch.pass_settings
    dataset = frozen.get("dataset_config") or _config(
        DATASET, train.dataset_config, settings.bundled, findings if needed and not train.data else Findings()
    )
    files = dict(  # noqa: C408
        model_config=frozen.get("model_config") or _model_config(settings, findings if needed else Findings()),
        dataset_config=os.path.join(os.getcwd(), dataset),
        resume_ckpt=_resume_path(train.resume_ckpt, paths),
    )
    job_paths = JobPaths(
        save=paths.save_arg,
        save_model=f"./not_exist/{paths.run_id}/",
        log_dir=paths.log_arg,
        tensorboard=paths.tensorboard_arg,
        cache_dir=os.path.expanduser(settings.launch.cache_dir) or os.path.join(paths.work_dir, "cache"),
    )
    return TrainJob.from_values(settings.values | files, job_paths)


def _model_config(settings: Settings, findings: Findings) -> str:
    name = settings.train.model_config_
    if name and settings.bundled and not find_config(MODEL, name):
        from_hub = is_hub_name(name) and ("/" in name or name == settings.train.pretrained_model)
        if from_hub or os.path.isfile(os.path.join(name, "config.json")):
            return name
    if not name:
        # A train config that is given as a path may have its model config beside it, as in an FM9G folder.
        name = config_name(settings.train.config)
        beside = Path(settings.train.config).parent.parent / MODEL / f"{name}.json"
        if "/" in settings.train.config and os.path.isfile(beside):
            return str(beside)
    return _config(MODEL, name, settings.bundled, findings)


def _config(folder: str, name: str, bundled_entry: bool, findings: Findings) -> str:
    path, own = find_config(folder, name), f"{folder}/{name.removesuffix('.json')}.json"
    # Another entry point gets the wrapper's path: our bundled configs are not the ones that its users mean.
    if path and (bundled_entry or not path.is_absolute() or path.parent != BUNDLED / folder):
        return str(path)

    if bundled_entry:
        findings.problems.append(missing_config(folder, name))
    else:
        findings.warnings.append(f"{own} does not exist.")
    return own


def _resume_path(name: str, paths: RunPaths) -> str:
    in_run = os.path.join(paths.save_arg, name)
    is_elsewhere = not name.isdigit() and not os.path.exists(in_run) and os.path.exists(name)
    return name if not name or is_elsewhere else in_run
