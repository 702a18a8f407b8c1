"""The default of max_length, which depends on the model."""

from dataclasses import dataclass, field

from launcher.config.job import TrainJob
from launcher.config.model import load_model_spec
from launcher.config.positions import (
    DEFAULT_MAX_LENGTH,
    OPEN_DEFAULT_VARIABLE,
    default_max_length,
    has_position_table,
    positions_of,
)
from launcher.config.settings import Origin, Settings
from launcher.errors import InputError
from launcher.runs.paths import RunPaths
from launcher.runs.record import RunRecord
from launcher.runs.resume import Start


@dataclass(frozen=True)
class LoweredDefault:
    max_length: int
    reason: str = "the model's positions"
    env: dict[str, str] = field(default_factory=dict)
    """For the ranks."""


def lowered_default(
    requested: Settings, job: TrainJob, paths: RunPaths, start: Start | None, is_frozen: bool
) -> LoweredDefault | None:
    """None if max_length stays as it is. `is_frozen` says that the settings are those of a submitted job."""
    if requested.chosen("max_length"):
        return None
    if job.batch.max_length != DEFAULT_MAX_LENGTH:
        return None  # It is among the entry point's arguments.
    if _keeps_full_default(requested, paths, start, is_frozen):
        return None
    try:
        model = load_model_spec(job.model.config_path)
    except InputError:
        return None  # The checks report it.
    positions = positions_of(model)
    if not model.config or (not positions and has_position_table(model.config["model_type"])):
        return LoweredDefault(DEFAULT_MAX_LENGTH, "at most; the model may have fewer", {OPEN_DEFAULT_VARIABLE: "1"})
    max_length = default_max_length(positions)
    return LoweredDefault(max_length) if max_length != DEFAULT_MAX_LENGTH else None


def _keeps_full_default(requested: Settings, paths: RunPaths, start: Start | None, is_frozen: bool) -> bool:
    """Whether this launch goes on with something that began at 4096, as all did under version 0.1.0.

    A later launch that lowers the default says so among the settings that it records and freezes.
    """
    if start and start.stored:
        return start.stored.settings["max_length"] == DEFAULT_MAX_LENGTH
    if "max_length" in requested.derived:
        return False
    if is_frozen:
        return True
    record = RunRecord.read(paths.record)
    if not record or record.settings["max_length"].source is not Origin.DEFAULT:
        return False
    earlier = record.requested
    return all(earlier[key].value == requested[key].value for key in ("config", "model_config", "pretrained_model"))
