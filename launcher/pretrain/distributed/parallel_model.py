"""A model as the trainer holds it: under one root module, which FSDP may have sharded."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.shards import local_shard
from launcher.pretrain.distributed.tensor_parallel import partial_parameters, reduce_replicated_gradients
from launcher.pretrain.distributed.working_copies import WorkingCopies
from launcher.pretrain.lora.layers import Lora
from launcher.pretrain.model.structure import is_stack_of_experts, stored_tensors, trained_parameters
from launcher.sizing.policy import defers_reduction

T = TypeVar("T")


class RootModule(nn.Module):
    """FSDP's root. It owns the last norm, and the embedding and the head unless they are units of their own.

    FSDP gathers those only for a call of the root. The chunked loss uses the head's matrix without calling the
    model, so the root cannot be the model itself: it runs any function of the model.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


@dataclass(frozen=True)
class ParallelModel:
    """Hides whether FSDP is in use. It is not for one rank in fp32 or with working copies, nor in the tools."""

    root: RootModule
    context: DistributedContext
    keeps_weights: bool = False
    """Whether the weights that it computes with stay in memory all through a step."""
    working_copies: WorkingCopies | None = None
    lora: Lora | None = None

    @property
    def hf_model(self) -> PreTrainedModel:
        """The transformers model. Call it, or compute with its parameters, only within `run`."""
        return self.root.model

    def saved_weights(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds: all, or with LoRA all that its base cannot supply."""
        supplied = self.lora.in_base - trained_parameters(self.hf_model).keys() if self.lora else frozenset()
        return {name: tensor for name, tensor in stored_tensors(self.hf_model).items() if name not in supplied}

    def run(self, compute: Callable[[], T]) -> T:
        """A forward pass. The tensors that `compute` returns can be differentiated."""
        if self.working_copies:
            self.working_copies.swap_in()
        return cast(T, self.root(compute))

    def reshard(self) -> None:
        """After the last pass, forward or backward: gives the model back the parameters that are stored and trained."""
        if self.working_copies:
            self.working_copies.swap_out()
        for unit in self._fsdp_units:
            unit.reshard()

    @torch.no_grad()
    def finish_gradients(self) -> None:
        """After a step's last backward pass and `reshard`: what FSDP's own reduction has left to do."""
        dims = self.context.dims
        if dims.tp > 1:
            reduce_replicated_gradients(self.hf_model, self._partial_parameters, self.context)
        if dims.ep > 1 and dims.ep != dims.tp:
            # The experts have seen the tokens of all ranks too, but FSDP has divided their sum by other ranks.
            for experts in self._stacks_of_experts:
                for grad in (stack.grad for stack in experts.parameters() if stack.grad is not None):
                    local_shard(grad).mul_(dims.tp / dims.ep)

    @functools.cached_property
    def _fsdp_units(self) -> list[FSDPModule]:
        return [module for module in self.root.modules() if isinstance(module, FSDPModule)]

    @functools.cached_property
    def _partial_parameters(self) -> frozenset[str]:
        return partial_parameters(self.hf_model, self.context.dims.tp)

    @functools.cached_property
    def _stacks_of_experts(self) -> list[nn.Module]:
        return list(filter(is_stack_of_experts, self.root.modules()))

    def set_gradient_sync(self, is_last_micro_batch: bool) -> None:
        """Puts off, until a step's last micro-batch, whichever reduction and resharding memory allows."""
        if not isinstance(self.root, FSDPModule):
            return
        if self.keeps_weights:
            self.root.set_reshard_after_backward(is_last_micro_batch)
        if defers_reduction(self._trained_parameter_count, self.context.dims):
            self.root.set_requires_gradient_sync(is_last_micro_batch)
        elif self.context.dims.dp_replicate > 1:
            self.root.set_requires_all_reduce(is_last_micro_batch)

    @functools.cached_property
    def _trained_parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in trained_parameters(self.hf_model).values())

    @property
    def can_abandon_step(self) -> bool:
        """Whether training can go on after an exception in the middle of a step."""
        if self.context.world_size > 1:
            return False  # The others are already waiting in a collective that this rank will never reach.
        return not isinstance(self.root, FSDPModule) or hasattr(self.root, "reset_iter_state")

    def abandon_step(self) -> None:
        if isinstance(self.root, FSDPModule):
            self.root.reset_iter_state()
        self.reshard()
