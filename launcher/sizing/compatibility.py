"""Settings that do not go with a device, a model or each other. The launcher and the trainer both ask."""

import importlib.util

from launcher.config.job import TrainJob
from launcher.config.model import ModelSpec
from launcher.config.positions import positions_of
from launcher.config.splitting import check_split, no_experts
from launcher.config.training import ParallelSettings, Precision
from launcher.errors import InputError
from launcher.sizing.shape import shape_of
from launcher.storage import JsonObject

OLDEST_FLOAT8_GPU = (8, 9)
"""Ada's compute capability."""
FLOAT8_TILE = 16
"""A GPU multiplies in float8 only where both sizes of the weight are multiples of this."""
CONV1D_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt")
"""Their blocks have no nn.Linear, which is all that torchao converts."""


def check_speed_settings(
    parallel: ParallelSettings, precision: Precision, on_gpu: bool, capability: tuple[int, int] | None
) -> None:
    """`capability` is the oldest GPU's compute capability, where that is known."""
    if parallel.matmul_library not in ("auto", "torch") and (on_gpu or precision != "fp32"):
        raise InputError(f"matmul_library {parallel.matmul_library} is for fp32 on a CPU.", "Leave it at auto.")
    if not parallel.float8:
        return
    if capability and capability < OLDEST_FLOAT8_GPU:
        problem = f"A GPU of compute capability {capability[0]}.{capability[1]} has no float8 arithmetic."
        raise InputError(problem, "It takes 8.9 or more, as in an L40S or an H100. Leave float8 off.")
    if precision == "fp16":
        raise InputError("float8 does not go with fp16.", "Pass --precision bf16.")
    if parallel.tp_size > 1:
        raise InputError("float8 does not go with tp_size above 1.", "Shard the model instead, or leave float8 off.")


def check_float8_layers(parallel: ParallelSettings, config: JsonObject) -> None:
    """Any other family whose shape is not known is left to the trainer."""
    if not parallel.float8:
        return
    if config.get("model_type") in CONV1D_FAMILIES and "auto_map" not in config:
        raise no_float8_layers()
    shape = shape_of(config)
    if not shape:
        return
    others = shape.query_width, shape.kv_width, shape.ffn  # Each layer has the width on its other side.
    if shape.width % FLOAT8_TILE or all(size % FLOAT8_TILE for size in others if size):
        raise no_float8_layers()


def no_float8_layers() -> InputError:
    problem = (
        f"float8 needs linear layers whose sizes are multiples of {FLOAT8_TILE}, and this model's blocks have none."
    )
    return InputError(problem, "Leave it off. Layers of another class, such as GPT-2's Conv1D, do not count.")


def check_float8_is_installed(parallel: ParallelSettings) -> None:
    if parallel.float8 and not importlib.util.find_spec("torchao"):
        raise InputError("float8 needs torchao.", "Install the float8 extra: pip install torchao")


def check_can_split(job: TrainJob, model: ModelSpec, world_size: int) -> None:
    """What the config tells. Of a family that is not known here, a look at the model itself tells the rest."""
    shape = shape_of(model.config)
    if shape and not shape.experts and job.parallel.ep_size > 1:
        raise no_experts(job.parallel.ep_size)
    # A config may leave these to its family's defaults.
    known = {"num_key_value_heads": shape.kv_heads, "num_local_experts": shape.experts} if shape else {}
    check_split(model.text_config | known, job.parallel, world_size, job.batch.max_length)


def check_kind_of_model(job: TrainJob, config: JsonObject, is_encoder_decoder: bool, world_size: int) -> None:
    """What only an encoder-decoder can do, and what it cannot."""
    target_length = job.batch.max_target_length
    if config and not is_encoder_decoder and target_length:
        raise InputError("max_target_length is for encoder-decoders.", "Here max_length holds prompt and answer.")
    if not is_encoder_decoder:
        return
    for key in ("tp_size", "cp_size", "ep_size"):
        if getattr(job.parallel, key) > 1:
            raise InputError(f"{key} above 1 cannot split an encoder-decoder.", f"Pass --{key} 1; it is then sharded.")
    if job.parallel.compile is True or job.parallel.float8:
        key = "float8" if job.parallel.float8 else "compile"
        raise InputError(f"{key} needs batches of one shape, and an encoder-decoder's vary.", "Leave it off.")
    if job.data.stage == "pt":
        raise InputError("stage pt puts loss on the source, which an encoder only reads.", "Pass --stage sft.")
    dropping = [key for key in ("encoder_layerdrop", "decoder_layerdrop") if config.get(key)]
    if dropping and world_size > 1:
        problem = f"With {dropping[0]}, each rank would skip other blocks, and wait for the others' weights for ever."
        raise InputError(problem, "Set it to 0 in the model's config, or train on one rank.")
    positions = positions_of(ModelSpec("", config))
    if target_length and positions and positions.is_table and target_length > positions.count:
        problem = f"max_target_length {target_length} is more than the model's {positions.count} positions."
        raise InputError(problem, f"Pass --max_target_length {positions.count}.")
