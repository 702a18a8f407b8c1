"""Which model a name on the command line means: a run's, a folder's, or one on the hub."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.api.records import work_folder
from launcher.config.locate import is_hub_name
from launcher.config.model import brings_own_config
from launcher.config.urls import refuse_url
from launcher.errors import InputError, shorten
from launcher.runs.ids import find_run, list_runs
from launcher.runs.paths import RunPaths

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NamedModel:
    name: str
    """A run's whole ID, or what was typed."""
    run: RunPaths | None = None
    source: str = ""
    """If it is no run: a folder's real path, or a hub name."""


def find_named_model(work_dir: str | None, name: str) -> NamedModel:
    """Whatever would find a run for any other command finds that run."""
    model = _find(work_folder(work_dir), name)
    if model.run and _is_model_folder(name):
        _warn_of_folder(name, model)
    return model


def find_named_models(work_dir: str | None, names: Sequence[str]) -> list[NamedModel]:
    """Here the mere start of an ID does not win over a folder: a run's ID starts with the name of its base."""
    models: list[NamedModel] = []
    for name in names:
        model = _find(work_folder(work_dir), name)
        if model.run and _is_model_folder(name):
            if name not in (model.name, "last"):
                problem = f"{shorten(name)} is both a model's folder and the start of the run {model.name}."
                raise InputError(problem, f"Write ./{name}, or more of the ID.")
            _warn_of_folder(name, model)
        for earlier_name, earlier in zip(names, models, strict=False):
            if (earlier.run, earlier.source) == (model.run, model.source):
                hint = "Name each model once. For two steps of a run, name their checkpoints' folders."
                raise InputError(f"{shorten(earlier_name)} and {shorten(name)} are both {earlier.name}.", hint)
        models.append(model)
    return models


def _find(work_dir: str, name: str) -> NamedModel:
    path = os.path.expanduser(name)
    if "/" not in path:  # No ID has one.
        try:
            run = find_run(work_dir, name)
        except InputError as error:
            starts_an_id = any(run_id.startswith(name) for run_id in list_runs(work_dir))
            if not os.path.exists(path):
                other = "" if starts_an_id else " It is no folder either; a model on the hub is written OWNER/NAME."
                raise InputError(error.message, error.hint + other) from None
            if starts_an_id:
                raise InputError(error.message, f"{error.hint} For the folder, write ./{name}.") from None
        else:
            return NamedModel(run.run_id, run)
    if os.path.isdir(path):
        return NamedModel(name, source=os.path.realpath(path))
    if os.path.exists(path):
        raise InputError(f"{name} is a file.", "Name a model's folder, such as save_pretrained and `export` write.")
    if is_hub_name(name):
        return NamedModel(name, source=name)
    refuse_url("MODEL", name, "command line")
    hint = "Name a run, a model's folder, or a model on the hub as OWNER/NAME."
    raise InputError(f"There is no folder {shorten(name)}.", hint)


def _is_model_folder(name: str) -> bool:
    return os.path.isdir(name) and brings_own_config(name)


def _warn_of_folder(name: str, model: NamedModel) -> None:
    logger.warning(f"{name} is taken for the run {model.name}. For the folder, write ./{name}.")
