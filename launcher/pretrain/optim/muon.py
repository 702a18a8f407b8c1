"""Muon for the matrices of the blocks, with the update of torch.optim.Muon under `match_rms_adamw`.

That scaling gives an update the size of AdamW's, so one rate and one weight decay serve both. torch's class would
orthogonalise a sharded matrix by many collectives, and round otherwise on each layout. Here one rank does it whole.
"""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from launcher.errors import FailureKind, LaunchError
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.shards import local_shard
from launcher.pretrain.model.structure import blocks_of
from launcher.pretrain.optim.adamw import AdamW

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
UPDATE_DTYPE = torch.bfloat16
"""As in torch's. Its rounding magnifies that of the gradients, so layouts agree less closely than with AdamW."""
SMALLEST_NORM = 1e-7
ADAMW_RMS = 0.2
"""The usual size of an element of AdamW's update, before the rate."""


def muon_matrices(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """The trained weights of the blocks' linear layers, and their experts' stacks of matrices, by name."""
    found = set()
    for block in blocks_of(model).values():
        for name, module in block.named_modules():
            ndim = 2 if isinstance(module, nn.Linear | Conv1D) else 3 if name.endswith("experts") else None
            found |= {one for one in module.parameters(recurse=False) if one.ndim == ndim and one.requires_grad}
    return {name: parameter for name, parameter in model.named_parameters() if parameter in found}


def orthogonalised(update: Tensor) -> Tensor:
    """(..., rows, columns) in bf16, with each matrix's singular values brought near 1."""
    if update.ndim > 2:
        return torch.stack([orthogonalised(matrix) for matrix in update])
    is_tall = update.shape[0] > update.shape[1]
    wide = update.T if is_tall else update
    wide = wide / wide.norm().clamp(min=SMALLEST_NORM)
    first, third, fifth = NEWTON_SCHULZ_COEFFICIENTS  # Of an odd polynomial in the singular values.
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.T  # (rows, rows)
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), wide, beta=first)
    return (wide.T if is_tall else wide).contiguous()


def _has_whole_matrices(stack: Tensor) -> bool:
    """Whether it is a stack that is cut only by expert, and evenly. Each rank then needs only its own."""
    if not isinstance(stack, DTensor) or stack.ndim < 3:
        return False
    cuts = [
        (one, size)
        for one, size in zip(stack.placements, stack.device_mesh.shape, strict=True)
        if not one.is_replicate()
    ]
    return (
        all(getattr(one, "dim", None) == 0 for one, _ in cuts) and len(stack) % math.prod(size for _, size in cuts) == 0
    )


class Muon:
    def __init__(
        self,
        matrices: dict[str, nn.Parameter],
        others: AdamW,
        lr_multiplier: Callable[[str, Tensor], float],
        context: DistributedContext,
    ) -> None:
        """`others` trains the embeddings, the head, norms and biases."""
        self.matrices = matrices
        self.others = others
        self.context = context
        self.parameters = others.parameters | matrices
        self.momentum = {name: torch.zeros_like(matrix) for name, matrix in matrices.items()}
        self._lr_multipliers = {name: lr_multiplier(name, matrix) for name, matrix in matrices.items()}
        self._grad_scale = torch.ones(())

    def state_dict(self) -> dict[str, Tensor]:
        return self.others.state_dict() | {f"momentum.{name}": tensor for name, tensor in self.momentum.items()}

    def set_steps_taken(self, steps: int) -> None:
        self.others.set_steps_taken(steps)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, lr: float, grad_scale: Tensor, found_inf: Tensor) -> None:
        self.others.step(lr, grad_scale, found_inf)
        device = local_shard(next(iter(self.matrices.values()))).device  # With offload, the CPU.
        self._grad_scale = grad_scale.to(device, torch.float32)
        skips = found_inf.to(device, torch.bool)
        names = [name for name, matrix in self.matrices.items() if matrix.grad is not None]
        ranks = self.context.world_size
        try:
            for name in [name for name in names if _has_whole_matrices(self.matrices[name])]:
                names.remove(name)
                update = orthogonalised(self._advance_momentum(name, skips))
                self._apply(name, update, lr * self._lr_multipliers[name], skips)
            for start in range(0, len(names), ranks):
                self._step_in_parallel(names[start : start + ranks], lr, skips)
        except torch.OutOfMemoryError:
            problem = "The GPU ran out of memory in the midst of Muon's update."
            raise LaunchError(problem, "Use more GPUs, or --offload.", FailureKind.GPU_MEMORY, retryable=True) from None

    @torch.no_grad()
    def applied_gradient(self, name: str) -> Tensor | None:
        if name not in self.matrices:
            return self.others.applied_gradient(name)
        grad = self.matrices[name].grad
        return None if grad is None else local_shard(grad).float() / self._grad_scale

    def _step_in_parallel(self, names: list[str], lr: float, skips: Tensor) -> None:
        """Rank i orthogonalises the i-th of these matrices."""
        own = None
        for owner, name in enumerate(names):
            whole = self._gathered(name, self._advance_momentum(name, skips))
            own = whole if owner == self.context.rank else own
        own = None if own is None else orthogonalised(own)
        for owner, name in enumerate(names):
            matrix = self.matrices[name]
            if own is not None and owner == self.context.rank:
                whole = own
            else:
                whole = torch.empty(matrix.shape, dtype=UPDATE_DTYPE, device=self.context.device)
            if self.context.world_size > 1:
                dist.broadcast(whole, owner)
            if isinstance(matrix, DTensor):
                whole = distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None)
            self._apply(name, local_shard(whole), lr * self._lr_multipliers[name], skips)

    def _advance_momentum(self, name: str, skips: Tensor) -> Tensor:
        """Returns this rank's part of Nesterov's update, in bf16 on the device that computes."""
        grad, momentum = self.applied_gradient(name), local_shard(self.momentum[name])
        assert grad is not None
        torch.where(skips, momentum, momentum.lerp(grad, 1 - MOMENTUM), out=momentum)
        return grad.lerp_(momentum, MOMENTUM).to(self.context.device, UPDATE_DTYPE)

    def _gathered(self, name: str, part: Tensor) -> Tensor:
        matrix = self.matrices[name]
        if not isinstance(matrix, DTensor):
            return part
        spread = DTensor.from_local(
            part, matrix.device_mesh, matrix.placements, shape=matrix.shape, stride=matrix.stride()
        )
        return spread.full_tensor()

    def _apply(self, name: str, update: Tensor, lr: float, skips: Tensor) -> None:
        matrix = self.matrices[name]
        weight = local_shard(matrix)
        step_size = lr * ADAMW_RMS * math.sqrt(max(matrix.shape[-2:]))
        stepped = (weight * (1 - lr * self.others.settings.weight_decay)).add_(
            update.to(weight.device), alpha=-step_size
        )
        torch.where(skips, weight, stepped, out=weight)
