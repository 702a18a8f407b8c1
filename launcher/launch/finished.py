"""A launch of a run that may have finished: whether it would train, and what it asks for in vain."""

from dataclasses import replace
from pathlib import Path

from launcher.config.dataset import DataSource, training_sources
from launcher.config.job import TrainJob
from launcher.config.model import readable_model_config
from launcher.config.training import BatchSettings, DataSettings
from launcher.errors import InputError
from launcher.runs.manifest import CheckpointManifest
from launcher.runs.resume import Start, changed_settings, changes_since, has_final_model
from launcher.sizing.same_shape import changed_shape

ROW_KEYS = frozenset(
    {"seed", "tokenizer_path", "chat_template", "max_length", "max_target_length", "eval_data", "eval_share"}
    | {"restart_data", *DataSettings.model_fields}
)
"""These may change how many rows an epoch has, which only the trainer can tell."""


def is_finished(job: TrainJob, start: Start) -> bool:
    """Whether a launch would have nothing left to train."""
    if not (start.checkpoint and has_final_model(start)) or job.data.only_run_dataloader:
        return False
    stored = start.checkpoint.manifest
    if job.checkpoint.on_divergence == "rollback" and stored.state.open_spike:
        return False
    if job.model.strict_state_dict and changed_shape(stored.model, readable_model_config(job.model.config_path)):
        return False  # It asks for another model than that in final/, which the checks refuse.
    if job.batch.epochs:
        has_grown = job.batch.epochs > (BatchSettings.from_values(stored.settings).epochs or 0)
        return not (has_grown or ROW_KEYS & changed_settings(stored, job).keys() or _new_sources(job, stored))
    return job.batch.stop_when_end and start.checkpoint.step >= job.batch.train_iters


def unused_changes_warnings(job: TrainJob, start: Start | None) -> list[str]:
    """A finished run's model might be taken for the result of the new settings. Its data is not read."""
    if not (start and start.stored and is_finished(job, start)):
        return []
    changes = "; ".join([*changes_since(start.stored, job), *_changed_files(job, start.stored)])
    text = f"a finished run is not trained again, so these changes do not apply to it: {changes}."
    return [f"{text} To train with them, use another --model_unique."] if changes else []


def _changed_files(job: TrainJob, stored: CheckpointManifest) -> list[str]:
    """Another path alone is no change: a queued job reads its own copies, and a folder may have moved."""
    changes = []
    model_config = job.model.config_path
    is_another = Path(str(stored.settings["model_config"])).stem != Path(model_config).stem
    if is_another and not readable_model_config(model_config):
        changes.append(f"model_config {model_config}, which cannot be read")
    if job.data.data:
        return changes
    before = _sources(job.data.model_copy(update={"dataset_config": stored.settings["dataset_config"]}))
    if (before and before != _sources(job.data)) or _new_sources(job, stored):
        changes.append(f"the sources in {job.data.dataset_config}")
    return changes


def _sources(data: DataSettings) -> list[DataSource]:
    try:
        return [replace(source, where="") for source in training_sources(data)[0]]
    except InputError:  # A finished run does not need its data.
        return []


def _new_sources(job: TrainJob, stored: CheckpointManifest) -> set[str]:
    if not stored.data_history:
        return set()
    known = {source.name for source in stored.data_history.sources if not source.is_dropped}
    return {source.name for source in _sources(job.data)} - known
