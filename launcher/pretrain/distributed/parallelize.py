"""Giving a model its weights and spreading it over the ranks, one block at a time."""

import functools
import zlib
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from transformers import PreTrainedModel

from launcher import progress
from launcher.config.training import Precision
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.expert_parallel import (
    apply_expert_parallel,
    keep_idle_experts_in_step,
)
from launcher.pretrain.distributed.parallel_model import ParallelModel, RootModule
from launcher.pretrain.distributed.shards import local_shard, own_region
from launcher.pretrain.distributed.tensor_parallel import apply_tensor_parallel, tensor_parallel_plan
from launcher.pretrain.distributed.vocabulary_parallel import split_vocabulary
from launcher.pretrain.distributed.working_copies import WorkingCopies
from launcher.pretrain.lora.layers import Lora, apply_lora
from launcher.pretrain.model.build import cast_constants
from launcher.pretrain.model.head import Head, is_plain_head
from launcher.pretrain.model.recipe import ModelRecipe
from launcher.pretrain.model.structure import DTYPES, blocks_of, is_stack_of_experts, stored_tensors
from launcher.pretrain.model.tensor_files import LazyWeights
from launcher.pretrain.model.tying import tied_names
from launcher.pretrain.seeding import seed_generators
from launcher.sizing.shape import FAMILIES


@torch.no_grad()
def parallelize(
    model: PreTrainedModel,
    context: DistributedContext,
    *,
    recipe: ModelRecipe,
    pretrained: LazyWeights,
    seed: int,
    precision: Precision,
    offload: bool,
    keeps_weights: bool = False,
    lora: Lora | None = None,
) -> ParallelModel:
    """Takes a model whose matrices are on the meta device. What `pretrained` lacks is initialised by `recipe`.

    A rank holds one whole block at most. Each is drawn whole, from a seed of its own, so the weights do not depend
    on the number of ranks. Of `pretrained`, a rank reads only its own shards.
    """
    dims = context.dims
    tp_plan = tensor_parallel_plan(model.config, dims.tp)
    uses_fsdp = context.world_size > 1 or offload or (precision != "fp32" and not keeps_weights and not lora)
    apply_fsdp = functools.partial(_apply_fsdp, context=context, precision=precision, offload=offload)

    def materialize(prefix: str, modules: dict[str, nn.Module]) -> None:
        tensors = _allocate(modules, context.device)
        parameter_names = {name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        if not parameter_names <= pretrained.keys():
            seed_generators(context.device, seed, zlib.crc32(prefix.encode()))
            recipe.init_weights(model, modules)
        if lora:
            apply_lora(model, modules, lora, seed, DTYPES[precision])

    cast_constants(model, DTYPES[precision])
    blocks = _separable_blocks(model)
    in_blocks = {module for block in blocks.values() for module in block.modules()}
    outside_blocks = {name: module for name, module in model.named_modules() if module not in in_blocks}
    for prefix, block in blocks.items():
        materialize(prefix, dict(block.named_modules(prefix=prefix)))
        modules = dict(block.named_modules(prefix=prefix))  # Now with its adapters.
        apply_tensor_parallel(modules, tp_plan, context)
        keep_idle_experts_in_step(modules)
        stacks = list(filter(is_stack_of_experts, modules.values())) if dims.ep > 1 else []
        for experts in stacks:
            apply_expert_parallel(experts, context)
            apply_fsdp(experts, stays_gathered=keeps_weights, of_experts=True)
        if uses_fsdp:
            apply_fsdp(block, stays_gathered=keeps_weights)
        if stacks:  # They are gathered while attention works.
            cast(FSDPModule, block).set_modules_to_forward_prefetch(cast(list[FSDPModule], stacks))
        progress.report(phase=progress.STARTING)

    root = RootModule(model)
    materialize("", outside_blocks)
    if dims.tp > 1:
        split_vocabulary(model, context)
    if _has_separable_ends(model) and dims.dp_shard > 1:
        # The head's gradient is then reduced while the blocks work, and neither matrix is whole meanwhile.
        head = model.get_output_embeddings()
        if not isinstance(head, Head):
            head.__class__ = Head
        apply_fsdp(model.get_input_embeddings(), stays_gathered=keeps_weights)
        apply_fsdp(head, stays_gathered=True)
    if uses_fsdp:
        apply_fsdp(root, stays_gathered=True)
    _read_own_shards(model, pretrained)
    progress.report(phase=progress.STARTING)
    working_copies = WorkingCopies(model, DTYPES[precision]) if precision != "fp32" and not uses_fsdp else None
    return ParallelModel(root, context, keeps_weights, working_copies, lora)


def _read_own_shards(model: PreTrainedModel, pretrained: LazyWeights) -> None:
    tensors = stored_tensors(model)
    for name in filter(pretrained.__contains__, tensors):
        shard = local_shard(tensors[name])
        if shard.numel():
            shard.copy_(pretrained[name].read_part(own_region(tensors[name])))
        progress.report(phase=progress.STARTING)


def _separable_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Those that share a parameter with another part, as Zamba's do, stay with the root: FSDP would split the tie."""
    tied = [name for names in tied_names(model) for name in names]
    return {
        prefix: block
        for prefix, block in blocks_of(model).items()
        if not any(name.startswith(f"{prefix}.") for name in tied)
    }


def _has_separable_ends(model: PreTrainedModel) -> bool:
    """Whether embedding and head can be FSDP units. A model of an unknown family may read their matrices elsewhere."""
    if model.config.model_type not in FAMILIES or model.is_custom_code():
        return False
    return not tied_names(model) and is_plain_head(model.get_output_embeddings())


def _allocate(modules: dict[str, nn.Module], device: torch.device) -> dict[str, Tensor]:
    """Gives the modules' own parameters and buffers memory on `device`, and returns them by name."""
    replacements: dict[Tensor, nn.Parameter] = {}  # A tied head is one parameter in two modules.
    tensors: dict[str, Tensor] = {}
    for module_name, module in modules.items():
        prefix = f"{module_name}." if module_name else ""
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in replacements:
                data = torch.empty(old.shape, dtype=old.dtype, device=device) if old.is_meta else old.to(device)
                replacements[old] = nn.Parameter(data, old.requires_grad)
                tensors[prefix + name] = replacements[old]
            setattr(module, name, replacements[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            tensors[prefix + name] = buffer.to(device)
            setattr(module, name, tensors[prefix + name])
    return tensors


def _apply_fsdp(
    module: nn.Module,
    *,
    context: DistributedContext,
    precision: Precision,
    offload: bool,
    stays_gathered: bool,
    of_experts: bool = False,
) -> None:
    """`stays_gathered` is from its forward pass to its backward pass."""
    mesh = context.fsdp_mesh(of_experts)
    fully_shard(
        module,
        mesh=mesh,
        shard_placement_fn=functools.partial(_unpadded_placement, shards=mesh.shape[-1]),
        reshard_after_forward=not stays_gathered,
        mp_policy=MixedPrecisionPolicy(DTYPES[precision], reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(pin_memory=context.on_gpu) if offload else OffloadPolicy(),
    )


def _unpadded_placement(parameter: nn.Parameter, shards: int) -> Shard | None:
    """A layer's experts are one tensor, (experts, out, in). Cut by expert, 8 of them would be padded to 64 on 64 ranks.

    None is FSDP's own choice: the first dimension, which alone it can pad.
    """
    if parameter.ndim != 3:
        return None
    return next((Shard(dim) for dim, size in enumerate(local_shard(parameter).shape) if size % shards == 0), None)
