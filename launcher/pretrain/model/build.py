"""A transformers model from its config, with no memory for its matrices yet."""

import copy
import json
import os
import tempfile
from pathlib import Path
from typing import cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from launcher.config.model import OTHER_MODELS, ModelSpec, load_model_spec
from launcher.config.model_folder import CONFIG_NAME
from launcher.errors import InputError, first_line
from launcher.pretrain.model.fm9g import Fm9gRecipe
from launcher.pretrain.model.recipe import ModelRecipe
from launcher.pretrain.model.structure import loop_over_odd_experts
from launcher.pretrain.model.tensor_files import download_adapter_config
from launcher.pretrain.model.tying import untie_head
from launcher.storage import JsonObject


def recipe_for(spec: ModelSpec) -> ModelRecipe:
    if spec.fm9g:
        return Fm9gRecipe(spec.fm9g)
    return ModelRecipe()


def load_config(spec: ModelSpec, max_length: int, trust_remote_code: bool) -> PreTrainedConfig:
    """Downloads it if need be. Raises InputError for a kind of model that cannot be trained."""
    try:
        if not spec.config and download_adapter_config(spec.name):
            spec = load_model_spec(spec.name)  # Now its base's.
        if os.path.isfile(spec.name) and "auto_map" not in spec.config:
            config = config_from(recipe_for(spec).config_defaults(max_length) | spec.config)
        else:
            config = AutoConfig.from_pretrained(spec.name, trust_remote_code=trust_remote_code)
    except InputError:
        raise
    except Exception as error:  # From the hub, a validator, or the model's own code.
        raise _cannot_build(spec, error) from None
    config.return_dict = True  # Our code reads outputs by name.
    opener = auto_class(config.is_encoder_decoder)
    if type(config) not in opener._model_mapping and opener.__name__ not in getattr(config, "auto_map", ()):
        raise InputError(f"{spec.name} is a {config.model_type}, which {opener.__name__} does not open.", OTHER_MODELS)
    return config


def auto_class(is_encoder_decoder: bool) -> type[AutoModelForCausalLM] | type[AutoModelForSeq2SeqLM]:
    return cast(type, AutoModelForSeq2SeqLM if is_encoder_decoder else AutoModelForCausalLM)


def config_from(values: JsonObject) -> PreTrainedConfig:
    """By way of a file, since AutoConfig.for_model skips some of the reading, such as how infinity is spelt."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_NAME).write_text(json.dumps(values))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def build_meta_model(spec: ModelSpec, config: PreTrainedConfig, seed: int, trust_remote_code: bool) -> PreTrainedModel:
    """Matrices are on the meta device. Vectors and buffers are real, since only a constructor knows their values."""
    torch.manual_seed(seed)
    try:
        with register_module_parameter_registration_hook(_matrix_to_meta):  # type: ignore[arg-type]
            model = auto_class(config.is_encoder_decoder).from_config(
                config, dtype=torch.float32, trust_remote_code=trust_remote_code
            )
    except Exception as error:  # A constructor checks its config by using it.
        raise _cannot_build(spec, error) from None
    if config.is_encoder_decoder and spec.config.get("tie_word_embeddings") is False:
        untie_head(model)
    recipe_for(spec).adapt(model)
    loop_over_odd_experts(model)
    return model


def empty_model(model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Wholly on the meta device. It shows which type transformers gives each tensor of a model in `dtype`."""
    with torch.device("meta"):
        return model_class._from_config(copy.deepcopy(config), dtype=dtype, attn_implementation="eager")


def cast_constants(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Gives the buffers that no file holds the types that they have in transformers. FSDP casts only parameters."""
    if dtype == torch.float32 or model.is_custom_code():
        return
    stored = model.state_dict()
    for name, theirs in empty_model(type(model), model.config, dtype).named_buffers():
        if name not in stored:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_buffer(name).to(theirs.dtype))


def _matrix_to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if parameter.ndim < 2 or parameter.is_meta:
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def _cannot_build(spec: ModelSpec, error: Exception) -> InputError:
    # transformers raises a plain ValueError for this, so only its words tell.
    if "trust_remote_code" in str(error):
        return InputError(f"{spec.name} comes with code of its own.", "If you trust it, pass --trust_remote_code.")
    reason = " ".join(str(error).split())[:300] or first_line(error)
    return InputError(f"Cannot build a language model from {spec.name}: {reason}", "Check the name and the config.")
