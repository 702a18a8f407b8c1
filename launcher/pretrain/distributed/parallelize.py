"""Giving a skeleton its weights and spreading it over the ranks, one block at a time."""

import dataclasses
import fnmatch
import functools
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from launcher import progress
from launcher.config.fm9g.model import Fm9gConfig
from launcher.config.parallel import check_tensor_parallel
from launcher.data.sampling.shuffle import mix_numbers
from launcher.errors import InputError
from launcher.pretrain.distributed.context import World
from launcher.pretrain.model.build import Model, blocks_of, initialise
from launcher.pretrain.model.onednn import use_onednn
from launcher.pretrain.model.weights import Weights
from launcher.pretrain.network import Network

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
STYLES: dict[str, Any] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": functools.partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": functools.partial(RowwiseParallel, input_layouts=Replicate()),
}
SHARED_BY_HEADS = "replicated_with_grad_allreduce"


def seed_generators(device: torch.device, *numbers: int) -> None:
    seed = mix_numbers(*numbers) >> 1
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@torch.no_grad()
def materialise(
    network: Network, fm9g: Fm9gConfig | None, weights: Weights, seed: int, precision: str, offload: bool
) -> None:
    """A rank holds one whole block at most. Each is drawn whole from its own seed, so the layout has no say."""
    model, world = network.model, network.world
    blocks, plan = blocks_of(model), _tensor_parallel_plan(model, world.tp_size)
    shard = _sharder(world, precision, offload)
    in_blocks = {id(module) for block in blocks.values() for module in block.modules()}
    rest = {name: module for name, module in model.named_modules() if id(module) not in in_blocks}
    for prefix, block in [*blocks.items(), ("", None)]:
        modules = dict(block.named_modules(prefix=prefix)) if block is not None else rest
        tensors = _allocate(modules, world.device)
        if not all(name in weights for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)):
            seed_generators(world.device, seed, zlib.crc32(prefix.encode()))
            initialise(model, modules, fm9g)
        for name in tensors.keys() & weights.keys():
            tensors[name].copy_(weights[name]())
        if block is not None:
            _split(modules, plan, world)
        shard(network if block is None else block)
        progress.report(phase=progress.STARTING)


def _allocate(modules: dict[str, nn.Module], device: torch.device) -> dict[str, torch.Tensor]:
    replaced: dict[torch.Tensor, nn.Parameter] = {}  # A tied head is one parameter in two modules.
    tensors: dict[str, torch.Tensor] = {}
    for prefix, module in modules.items():
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in replaced:
                data = torch.empty(old.shape, dtype=old.dtype, device=device) if old.is_meta else old.to(device)
                tensors[f"{prefix}.{name}".lstrip(".")] = replaced[old] = nn.Parameter(data, old.requires_grad)
            setattr(module, name, replaced[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            tensors[f"{prefix}.{name}".lstrip(".")] = moved = buffer.to(device)
            setattr(module, name, moved)
    return tensors


def _sharder(world: World, precision: str, offload: bool) -> Any:
    if world.mesh is None or (world.size == 1 and precision == "fp32" and not offload):
        return lambda _: None
    return functools.partial(
        fully_shard,
        mesh=world.mesh["replicate", "shard"] if world.replicas > 1 else world.mesh["shard"],
        mp_policy=MixedPrecisionPolicy(DTYPES[precision], reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=CPUOffloadPolicy(pin_memory=world.on_gpu) if offload else OffloadPolicy(),
    )


def _tensor_parallel_plan(model: Model, tp_size: int) -> dict[str, str]:
    if tp_size == 1:
        return {}
    check_tensor_parallel(model.config.to_dict(), tp_size)
    plan = {key: style for key, style in (model.config.base_model_tp_plan or {}).items() if "*" in key}
    if not plan or not set(plan.values()) <= {*STYLES, SHARED_BY_HEADS}:
        raise InputError(
            f"tp_size {tp_size}: {model.config.model_type} models cannot be split here.", "Use --tp_size 1."
        )
    return {f"*{pattern}": style for pattern, style in plan.items()}


def _split(modules: dict[str, nn.Module], plan: dict[str, str], world: World) -> None:
    for name, module in modules.items():
        style = next((style for pattern, style in plan.items() if fnmatch.fnmatch(name, pattern)), None)
        if style and world.mesh:
            if style == SHARED_BY_HEADS:
                _sum_gradients_over(module, world.mesh.get_group("tp"))
            else:
                parallelize_module(module, world.mesh["tp"], STYLES[style](), src_data_rank=None)


def _sum_gradients_over(module: nn.Module, group: Any) -> None:
    """For a norm that each rank applies to its own heads. FSDP swaps its parameters, so they are hooked when used."""

    def summed(grad: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(grad := grad.clone(), group=group)
        return grad

    hooks: list[Any] = []

    def hook_parameters(*_: object) -> None:
        while hooks:
            hooks.pop().remove()
        hooks.extend(parameter.register_hook(summed) for parameter in module.parameters() if parameter.requires_grad)

    module.register_forward_pre_hook(hook_parameters)


def speed_up(network: Network, precision: str, recompute: bool, compile_rows: int | None) -> None:
    """Each block's `forward` is wrapped in place, so that parameters keep their names and FSDP stays outside."""
    network.fixed_rows = compile_rows
    if compile_rows and network.head and network.world.on_gpu:
        network.head = dataclasses.replace(network.head, compiled=True)
    for block in blocks_of(network.model).values():
        if precision == "fp32" and network.world.tp_size == 1:
            use_onednn(block)
        # The blocks share their code, so it is compiled once.
        forward = torch.compile(block.forward, dynamic=False) if compile_rows else block.forward
        block.forward = functools.partial(checkpoint, forward, use_reentrant=False) if recompute else forward
