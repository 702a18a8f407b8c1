"""Finding the parts of any transformers model."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from launcher.config.training import Precision

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def count_parameters(module: nn.Module) -> int:
    """Of the whole module, however it is sharded. A tied head counts once."""
    return sum(parameter.numel() for parameter in module.parameters())


def trained_parameters(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


OTHER_TOWERS = re.compile(r"(^|\.)(vision|visual|image|audio)")
"""They may be larger than the part for text, which alone is run."""


def blocks_of(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The repeated layers, by name: the members of the list that holds the most parameters, in each stack."""
    if not model.config.is_encoder_decoder:
        return _blocks_within(model, "")
    names = {module: name for name, module in model.named_modules()}
    encoder, decoder = (_blocks_within(stack, names[stack]) for stack in (model.get_encoder(), model.get_decoder()))
    return encoder | decoder


def _blocks_within(stack: nn.Module, stack_name: str) -> dict[str, nn.Module]:
    modules = stack.named_modules(prefix=stack_name)
    lists = {name: module for name, module in modules if isinstance(module, nn.ModuleList)}
    if not lists:
        return {}
    prefix = max(lists, key=lambda name: (not OTHER_TOWERS.search(name), count_parameters(lists[name])))
    return {f"{prefix}.{name}": block for name, block in lists[prefix].named_children()}


def layer_values(config: PreTrainedConfig, key: str) -> list[Any]:
    """A setting of the text model, for each layer: Gemma 4's layers differ. None where the config has no such key."""
    text_config = config.get_text_config()
    if getattr(text_config, "is_heterogeneous", False):
        return [getattr(layer, key, None) for layer in text_config.per_layer_config]
    return [getattr(text_config, key, None)] * (getattr(text_config, "num_hidden_layers", None) or 1)


def has_experts(config: PreTrainedConfig) -> bool:
    """Every config also names an implementation of experts, so only a number counts."""
    values = [value for key, value in vars(config.get_text_config()).items() if "expert" in key]
    return any(value and isinstance(value, int | list) for value in values)


def stored_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Parameters and persistent buffers, with a tied head only once. A layer with an adapter keeps its own names."""
    untied = dict(model.named_parameters()).keys() | dict(model.named_buffers()).keys()
    return {name.replace(".base_layer.", "."): one for name, one in model.state_dict().items() if name in untied}


def first_and_count(names: Collection[str]) -> str:
    """Some tensors, as a message names them."""
    return f"{min(names)} and {len(names) - 1} more" if len(names) > 1 else min(names)


def is_stack_of_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, and all its tensors are stacked by expert."""
    if not hasattr(module, "has_gate"):
        return False
    return all(
        "." not in name and one.ndim > 1 and len(one) == module.num_experts for name, one in module.named_parameters()
    )


def suits_grouped_products(experts: nn.Module) -> bool:
    """torch's need each row of a matrix to start at a multiple of 16 bytes, also in 16 bits."""
    return not any(size % 8 for stack in experts.parameters() if stack.ndim == 3 for size in stack.shape[1:])


def loop_over_odd_experts(model: PreTrainedModel) -> None:
    if not all(suits_grouped_products(module) for module in model.modules() if is_stack_of_experts(module)):
        model.set_experts_implementation("eager")
