"""Expert parallelism: each rank computes with a share of a layer's experts, and the tokens travel to them and back."""

import functools

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import batched_mm_experts_forward, grouped_mm_experts_forward

from launcher.config.splitting import no_experts
from launcher.errors import InputError
from launcher.pretrain.distributed.collectives import all_rows, all_to_all, own_rows
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.shards import local_shard
from launcher.pretrain.model.structure import has_experts, is_stack_of_experts, suits_grouped_products


def check_expert_parallel(model: PreTrainedModel, ep_size: int) -> None:
    if ep_size == 1:
        return
    if not has_experts(model.config):
        raise no_experts(ep_size)
    counts = {len(next(module.parameters())) for module in model.modules() if is_stack_of_experts(module)}
    if not counts or any(count % ep_size for count in counts):
        problem = f"ep_size {ep_size}: the experts of {model.config.model_type} models cannot be split here."
        raise InputError(problem, "Pass --ep_size 1; they are then sharded.")


def apply_expert_parallel(experts: nn.Module, context: DistributedContext) -> None:
    assert context.expert_mesh
    for name, stack in list(experts.named_parameters()):
        spread = distribute_tensor(stack.detach(), context.expert_mesh["ep"], [Shard(0)], src_data_rank=None)
        setattr(experts, name, nn.Parameter(spread, stack.requires_grad))
    tp_group = context.tp_group if context.dims.tp > 1 else None
    experts.forward = functools.partial(_forward, experts, context.expert_mesh.get_group("ep"), tp_group)


def _forward(
    experts: nn.Module,
    group: ProcessGroup,
    tp_group: ProcessGroup | None,
    hidden_states: Tensor,  # (tokens, width)
    top_k_index: Tensor,  # (tokens, top_k)
    top_k_weights: Tensor,  # (tokens, top_k)
) -> Tensor:
    if not tp_group:
        return _routed(experts, group, hidden_states, top_k_index, top_k_weights)
    # Tensor-parallel ranks have the same tokens, so each sends a share. The padding has a weight of 0.
    tokens = len(hidden_states)
    padding = (0, 0, 0, -tokens % tp_group.size())
    shares = [
        own_rows(nn.functional.pad(one, padding), tp_group) for one in (hidden_states, top_k_index, top_k_weights)
    ]
    return all_rows(_routed(experts, group, *shares), tp_group)[:tokens].clone()  # FSDP warns of a view.


def _routed(experts: nn.Module, group: ProcessGroup, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    tokens, top_k = chosen.shape
    choices = chosen.flatten().long()
    order = choices.argsort(stable=True)  # By expert, and so by rank.
    counts = choices.new_zeros(len(next(experts.parameters()))).scatter_add_(0, choices, torch.ones_like(choices))
    arriving = all_to_all(counts, group).view(group.size(), -1)  # (ranks, own experts)
    sent, received = _rows_by_rank(counts.view_as(arriving), arriving)

    rows = all_to_all(hidden[order // top_k], group, sent, received)  # (arriving tokens, width)
    numbers = torch.arange(arriving.shape[1], device=hidden.device).repeat(group.size())
    rows = _through_own_experts(experts, rows, numbers.repeat_interleave(arriving.flatten(), output_size=len(rows)))
    rows = all_to_all(rows, group, received, sent)  # (tokens * top_k, width)

    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
    return (by_token * weights.unsqueeze(2)).sum(1).to(hidden.dtype)


def _rows_by_rank(leaving: Tensor, arriving: Tensor) -> list[list[int]]:
    """The one place where the host waits for the device: an all-to-all has to be told its sizes."""
    return torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()


def _through_own_experts(experts: nn.Module, rows: Tensor, numbers: Tensor) -> Tensor:
    """Each row through the expert of that number, by grouped products, and with each family's own gate and biases."""
    stacks = {name: local_shard(stack) for name, stack in experts.named_parameters()}
    count = len(next(iter(stacks.values())))
    own = object.__new__(type(experts))  # A shallow copy. FSDP's class would call the constructor for one.
    vars(own).update(vars(experts), _parameters=stacks, num_experts=count)
    # Each expert gets a row of zeros too. One with no token then has a gradient of zeros, whatever a kernel does with
    # an empty group, and every rank takes part in the same collectives.
    padded = nn.functional.pad(rows, (0, 0, 0, count))
    numbers = torch.cat([numbers, torch.arange(count, device=rows.device)]).unsqueeze(1)
    forward = grouped_mm_experts_forward if suits_grouped_products(experts) else batched_mm_experts_forward
    output: Tensor = forward(own, padded, numbers, torch.ones_like(numbers, dtype=rows.dtype))
    return output[: len(rows)]


def keep_idle_experts_in_step(modules: dict[str, nn.Module]) -> None:
    """Where each expert is a module, one that gets no token would get no gradient, and FSDP would leave it out of
    this rank's reduction alone. It gets zeros, as it does in a stack."""
    for name, module in modules.items():
        parent, _, last = name.rpartition(".")
        if last == "experts" and isinstance(module, nn.ModuleList | nn.ModuleDict):
            modules[parent].register_forward_pre_hook(functools.partial(_depending_on, module))


def _depending_on(experts: nn.Module, _parent: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    nothings = [local_shard(one).flatten()[:0] for one in experts.parameters() if one.requires_grad]
    if not (args and nothings and torch.is_grad_enabled()):
        return None
    return args[0] + torch.cat(nothings).sum(), *args[1:]
