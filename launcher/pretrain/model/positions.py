"""Making max_length and the model's positions agree."""

import copy
import logging
import os

import torch
from transformers import PreTrainedConfig

from launcher import progress
from launcher.config.job import TrainJob
from launcher.config.model import ModelSpec
from launcher.config.positions import (
    DEFAULT_MAX_LENGTH,
    OPEN_DEFAULT_VARIABLE,
    Positions,
    default_max_length,
    positions_of,
    with_max_length,
)
from launcher.pretrain.model.build import auto_class
from launcher.storage import JsonObject

logger = logging.getLogger(__name__)


def with_fitting_default(job: TrainJob, config: PreTrainedConfig) -> TrainJob:
    """Lowers the default of max_length to the model's positions, where the launcher could not know them."""
    if OPEN_DEFAULT_VARIABLE not in os.environ or job.batch.max_length != DEFAULT_MAX_LENGTH:
        return job
    max_length = default_max_length(_positions(config))
    if max_length != DEFAULT_MAX_LENGTH:
        logger.info(f"max_length is {max_length}, the model's positions.")
    return with_max_length(job, max_length)


def extend_positions(spec: ModelSpec, config: PreTrainedConfig, max_length: int, trust_remote_code: bool) -> None:
    """Raises the limit in `config` to max_length, with no change to the maths: engines refuse to run past it.

    Raises InputError if the weights hold a table of positions, and a row would run past its end.
    """
    positions = _positions(config)
    if not positions or max_length <= positions.count:
        return
    has_own_code = trust_remote_code and hasattr(config, "auto_map")
    if positions.is_table or (has_own_code and _weights_depend_on(positions.key, config)):
        raise positions.refusal(max_length)
    launcher_has_warned = progress.CONTROL_VARIABLE in os.environ and os.path.exists(spec.name)
    if positions_of(spec) and not launcher_has_warned:
        logger.warning(positions.warning(max_length))

    text_config = config.get_text_config()
    ropes = _rope_parameters(text_config)
    if any(rope.get("rope_type") == "dynamic" for rope in ropes):
        return  # There the number is no limit: it is where the scaling sets in.
    for rope in ropes:
        if rope.get("rope_type") in ("yarn", "longrope") and rope.get("factor") is None:
            # It would otherwise follow from the new limit.
            rope["factor"] = positions.count / rope["original_max_position_embeddings"]
    setattr(text_config, positions.key, max_length)


def _positions(config: PreTrainedConfig) -> Positions | None:
    """With transformers' defaults for what the file leaves out."""
    return positions_of(ModelSpec(config.name_or_path, config.get_text_config().to_dict()))


def _rope_parameters(config: PreTrainedConfig) -> list[JsonObject]:
    """A config has one set of them, or one for each kind of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in (parameters, *parameters.values()) if isinstance(rope, dict)]


def _weights_depend_on(key: str, config: PreTrainedConfig) -> bool:
    longer = copy.deepcopy(config)
    setattr(longer.get_text_config(), key, 2 * getattr(config.get_text_config(), key))
    with torch.device("meta"):
        opener = auto_class(config.is_encoder_decoder)
        models = [opener.from_config(one, trust_remote_code=True) for one in (config, longer)]
    usual, extended = ([tensor.shape for tensor in model.state_dict().values()] for model in models)
    return usual != extended
