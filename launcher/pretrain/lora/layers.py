"""Putting adapters on a model's layers, and merging them into the weights again."""

import functools
import math
import re
import warnings
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from launcher.config.lora import ModelLayers, short_names
from launcher.pretrain.distributed.shards import Region
from launcher.pretrain.model.structure import blocks_of
from launcher.pretrain.model.tensor_files import LazyTensor, LazyWeights
from launcher.pretrain.model.tying import tied_names
from launcher.pretrain.seeding import seed_generators
from launcher.runs.manifest import Adapter, BaseWeights

ADAPTER_MATRIX = re.compile(r"\.lora_[AB]\.default\.weight$")


@dataclass(frozen=True)
class Lora:
    """How a run trains its adapter."""

    adapter: Adapter
    dropout: float
    base: BaseWeights
    in_base: frozenset[str]
    """The tensors that the base has, and a checkpoint can do without unless they are trained."""


def matrix_names(layer: str) -> tuple[str, str]:
    """Of A, (r, in), and B, (out, r), as the adapted model and its checkpoints have them."""
    return f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"


def layers_of(model: PreTrainedModel) -> ModelLayers:
    """Of a model that has no adapters yet. A weight that two layers share could not take the changes of both."""
    tied = {name for names in tied_names(model) for name in names}
    linear = [
        name
        for prefix, block in blocks_of(model).items()
        for name, module in block.named_modules(prefix=prefix)
        if _is_one_product(module) and f"{name}.weight" not in tied
    ]
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    modules = dict(model.named_modules(remove_duplicate=False))
    embeddings = [
        name
        for name, module in modules.items()
        if module is not head and module._parameters.get("weight") is embedding.weight
    ]
    heads = [name for name, module in modules.items() if module is head]
    return ModelLayers(linear, embeddings, heads, is_tied=getattr(head, "weight", None) is embedding.weight)


def _is_one_product(module: nn.Module) -> bool:
    """A subclass of Linear may use its matrix otherwise, as in groups. Its shapes tell."""
    if type(module) is nn.Linear or not isinstance(module, nn.Linear):
        return isinstance(module, nn.Linear | Conv1D)
    tensors = {name: tensor.to("meta") for name, tensor in module.state_dict().items()}
    try:
        output = torch.func.functional_call(module, tensors, torch.empty(1, 1, module.in_features, device="meta"))
    except Exception:  # The model's own code.
        return False
    return isinstance(output, Tensor) and output.shape == (1, 1, module.out_features)


def matrix_shapes(model: PreTrainedModel, adapter: Adapter) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name in adapter.adapted:
        layer = model.get_submodule(name)
        width_out, width_in = _as_out_by_in(layer, layer.get_parameter("weight")).shape
        down, up = matrix_names(name)
        shapes |= {down: (adapter.r, width_in), up: (width_out, adapter.r)}
    return shapes


def count_trained(model: PreTrainedModel, adapter: Adapter) -> int:
    """Of a model that has no adapters yet."""
    whole = {parameter for name in adapter.whole for parameter in model.get_submodule(name).parameters()}
    return sum(map(math.prod, matrix_shapes(model, adapter).values())) + sum(one.numel() for one in whole)


def describe_lora(model: PreTrainedModel, adapter: Adapter) -> str:
    whole = f", and all of {', '.join(short_names(adapter.whole))}" if adapter.whole else ""
    return (
        f"LoRA: rank {adapter.r}, alpha {adapter.alpha:g}, on {', '.join(short_names(adapter.adapted))}{whole}; "
        f"{count_trained(model, adapter):,} parameters are trained"
    )


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's layers hold their matrices the other way round."""
    return isinstance(getattr(layer, "base_layer", layer), Conv1D)


def _as_out_by_in(layer: nn.Module, matrix: Tensor) -> Tensor:
    return matrix.T if _is_transposed(layer) else matrix


@torch.no_grad()
def apply_lora(
    model: PreTrainedModel, modules: dict[str, nn.Module], lora: Lora, seed: int, dtype: torch.dtype
) -> None:
    """Adapts and freezes `modules`, one part of `model` that has its memory. What is frozen stays only in `dtype`.

    An adapter is drawn on the CPU from its layer's name, so that it is the same on any layout.
    """
    trained = {parameter for name in lora.adapter.whole if name in modules for parameter in modules[name].parameters()}
    frozen = {one for module in modules.values() for one in module.parameters(recurse=False)} - trained
    for name in filter(modules.__contains__, lora.adapter.adapted):
        seed_generators(torch.device("cpu"), seed, zlib.crc32(name.encode()))
        model.set_submodule(name, _with_adapter(modules[name], lora))
    for parameter in frozen:
        parameter.requires_grad_(False)
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def _with_adapter(layer: nn.Module, lora: Lora) -> nn.Module:
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=lora.adapter.r,
        lora_alpha=lora.adapter.alpha,
        lora_dropout=lora.dropout,
        target_modules=["layer"],
        fan_in_fan_out=isinstance(layer, Conv1D),
    )
    # A layer at a time, since no rank ever holds the whole model.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted: nn.Module = inject_adapter_in_model(config, nn.ModuleDict({"layer": layer}))["layer"]
    # What changes a layer's input, as FM9G's dropout does, is to change its adapter's too.
    adapted._forward_pre_hooks, layer._forward_pre_hooks = layer._forward_pre_hooks, adapted._forward_pre_hooks
    return adapted


def without_matrices(weights: LazyWeights) -> LazyWeights:
    return {name: tensor for name, tensor in weights.items() if not ADAPTER_MATRIX.search(name)}


def merged(
    weights: LazyWeights, adapter: Adapter, model: PreTrainedModel, held_in: torch.dtype = torch.float32
) -> LazyWeights:
    """The weights of a plain model that computes what these do with their adapter.

    A frozen matrix is rounded to `held_in` first, and the sum is made in fp32.
    """

    def read(layer: str, region: Region) -> Tensor:
        weight = weights[f"{layer}.weight"].read_part(region).to(held_in).float()
        down, up = (weights[name].read().float() for name in matrix_names(layer))
        module = model.get_submodule(layer)
        outputs, inputs = region[::-1] if _is_transposed(module) else region
        return weight + _as_out_by_in(module, adapter.scale * up[outputs] @ down[:, inputs])

    sums = {
        f"{layer}.weight": LazyTensor(weights[f"{layer}.weight"].meta.float(), functools.partial(read, layer))
        for layer in adapter.adapted
    }
    return without_matrices(weights) | sums
