"""A transformers model from its config, with no memory for its matrices yet."""

import os

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from launcher.config.model import CAUSAL_ONLY, ModelSpec
from launcher.errors import InputError, first_line
from launcher.pretrain.model.fm9g import Fm9gRecipe
from launcher.pretrain.model.recipe import ModelRecipe


def recipe_for(spec: ModelSpec) -> ModelRecipe:
    if spec.fm9g:
        return Fm9gRecipe(spec.fm9g)
    return ModelRecipe()


def load_config(spec: ModelSpec, max_length: int, trust_remote_code: bool) -> PreTrainedConfig:
    """Downloads it if need be. Raises InputError for a kind of model that cannot be trained."""
    try:
        if os.path.isfile(spec.name) and "auto_map" not in spec.config:
            values = recipe_for(spec).config_defaults(max_length) | spec.config
            config = AutoConfig.for_model(**values)
        else:
            config = AutoConfig.from_pretrained(spec.name, trust_remote_code=trust_remote_code)
    except Exception as error:  # From the hub, a validator, or the model's own code.
        raise _cannot_build(spec, error) from None
    if config.is_encoder_decoder:
        raise InputError(f"{spec.name} is an encoder-decoder model.", CAUSAL_ONLY)
    if getattr(config, "quantization_config", None):
        raise InputError(f"{spec.name} is quantised, so its weights cannot be trained.", "Use its unquantised version.")
    return config


def build_meta_model(spec: ModelSpec, config: PreTrainedConfig, seed: int, trust_remote_code: bool) -> PreTrainedModel:
    """Matrices are on the meta device. Vectors and buffers are real, since only a constructor knows their values."""
    torch.manual_seed(seed)
    try:
        with register_module_parameter_registration_hook(_matrix_to_meta):  # type: ignore[arg-type]
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    except (ValueError, ImportError, OSError) as error:
        raise _cannot_build(spec, error) from None
    recipe_for(spec).adapt(model)
    return model


def check_positions(model: PreTrainedModel, max_length: int) -> None:
    """Raises InputError if the model learns a table of positions, and a row would run past its end."""
    limit = getattr(model.config, "max_position_embeddings", None) or max_length
    tables = [name for name, module in model.named_modules() if isinstance(module, nn.Embedding)]
    if limit < max_length and any("pos" in name or name.endswith("wpe") for name in tables):
        raise InputError(
            f"max_length {max_length} is more than the model's {limit} positions.", f"Pass --max_length {limit}."
        )


def _matrix_to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if parameter.ndim < 2 or parameter.is_meta:
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def _cannot_build(spec: ModelSpec, error: Exception) -> InputError:
    # transformers raises a plain ValueError for this, so only its words tell.
    if "trust_remote_code" in str(error):
        return InputError(f"{spec.name} comes with code of its own.", "If you trust it, pass --trust_remote_code.")
    reason = " ".join(str(error).split())[:300] or first_line(error)
    return InputError(
        f"Cannot build a causal language model from {spec.name}: {reason}", "Check the name and the config."
    )
