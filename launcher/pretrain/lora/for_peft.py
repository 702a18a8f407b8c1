"""A trained adapter, as peft stores one."""

import os
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from launcher.config.lora import short_names
from launcher.config.model import brings_own_config, load_model_spec
from launcher.pretrain.lora.layers import matrix_names
from launcher.pretrain.lora.stored import PEFT_PREFIX
from launcher.pretrain.model.structure import has_experts
from launcher.pretrain.model.tensor_files import LazyWeights
from launcher.runs.manifest import MANIFEST_NAME, Adapter, CheckpointManifest
from launcher.storage import JsonObject

BASE_FOLDER = "base"


def opens_as_trained(manifest: CheckpointManifest) -> bool:
    """Whether the base's name gives transformers the model that the adapter was trained on."""
    assert manifest.base
    name = manifest.base.name
    if not brings_own_config(name) or os.path.exists(Path(name, MANIFEST_NAME)):
        return False
    return load_model_spec(name).config == manifest.model


def peft_config(manifest: CheckpointManifest, model: PreTrainedModel, base_name: str) -> JsonObject:
    """Only keys that every release of peft knows, and that serving engines read."""
    adapter = manifest.adapter
    assert adapter
    short = short_names(adapter.adapted)
    matched = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short}
    # peft takes such a name as up_proj for the stacked experts too, which once were layers of that name.
    stacks_match = has_experts(model.config) and any(".mlp." in name or "expert" in name for name in adapter.adapted)
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": adapter.r,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "lora_dropout": manifest.settings["lora_dropout"],
        "target_modules": short if matched == set(adapter.adapted) and not stacks_match else list(adapter.adapted),
        "modules_to_save": list(adapter.whole) or None,
        "fan_in_fan_out": isinstance(model.get_submodule(adapter.adapted[0]), Conv1D),
        "bias": "none",
        "inference_mode": True,
    }


def peft_tensors(own: LazyWeights, adapter: Adapter, model: PreTrainedModel, dtype: torch.dtype) -> dict[str, Tensor]:
    """`own` are a checkpoint's. peft unties what it saves whole, so each of a tied parameter's names gets a copy."""
    sources = {name.replace(".default.", "."): name for layer in adapter.adapted for name in matrix_names(layer)}
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    for module in adapter.whole:
        sources |= {name: first_names[one] for name, one in model.get_submodule(module).named_parameters(module)}
    return {PEFT_PREFIX + key: own[name].read().to(dtype) for key, name in sources.items()}
