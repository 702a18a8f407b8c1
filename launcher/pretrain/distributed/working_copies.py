"""Mixed precision on a lone rank. FSDP would cast and copy every weight twice a micro-batch, for nothing."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass
class _Copy:
    tensor: nn.Parameter
    master_version: int | None = None
    """torch counts the writes to a tensor. This is the master's count when the two last agreed."""


class WorkingCopies:
    """A 16-bit copy of each fp32 parameter, its master. The model holds the masters, except while it computes.

    A copy's gradient moves to its master. It stays in 16 bits, as it was computed, until another is added to it.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._copies: dict[Tensor, _Copy] = {}
        self._places = [
            (module, name, master)
            for module in model.modules()
            for name, master in module.named_parameters(recurse=False, remove_duplicate=False)
            if master.is_floating_point() and master.dtype != dtype  # LoRA's frozen weights need no copy.
        ]
        for master in dict.fromkeys(master for _, _, master in self._places):  # A tied one has several places.
            copy = nn.Parameter(torch.empty_like(master, dtype=dtype), master.requires_grad)
            self._copies[master] = _Copy(copy)
            if master.requires_grad:
                master.grad_dtype = None  # Any.
                copy.register_post_accumulate_grad_hook(functools.partial(_move_gradient, master))

    @torch.no_grad()
    def swap_in(self) -> None:
        """Until `swap_out`, which must wait for the backward pass: a block may compute again in it."""
        for master, copy in self._copies.items():
            if copy.master_version != master._version:
                copy.tensor.copy_(master)
                self.mark_fresh(master)
        for module, name, master in self._places:
            module._parameters[name] = self.of(master)

    def swap_out(self) -> None:
        for module, name, master in self._places:
            module._parameters[name] = master

    def of(self, master: Tensor) -> nn.Parameter:
        return self._copies[master].tensor

    def mark_fresh(self, master: Tensor) -> None:
        """For one who has just written both."""
        self._copies[master].master_version = master._version


def _move_gradient(master: Tensor, copy: Tensor) -> None:
    assert copy.grad is not None
    master.grad = copy.grad if master.grad is None else master.grad.float().add_(copy.grad)
    copy.grad = None
