"""Collectives within a model, each with its backward pass. The compiler traces all of them."""

from typing import Any, cast

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed import ProcessGroup


def summed(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of every rank's `tensor`, with which all then do the same."""
    return cast(Tensor, _Sum.apply(tensor, group))  # type: ignore[no-untyped-call]


def with_summed_grad(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """`tensor` itself, which all ranks have, and of whose gradient each will find a part."""
    return cast(Tensor, _SumGrad.apply(tensor, group))  # type: ignore[no-untyped-call]


def own_rows(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """This rank's equal share of the first dimension of a `tensor` that all ranks have."""
    return cast(Tensor, _OwnRows.apply(tensor, group))  # type: ignore[no-untyped-call]


def all_rows(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The way back from `own_rows`."""
    return cast(Tensor, _AllRows.apply(tensor, group))  # type: ignore[no-untyped-call]


def all_to_all(
    tensor: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Rank i gets the i-th run of the first dimension. The runs' lengths are `sent` and `received`, or all equal."""
    return cast(Tensor, _AllToAll.apply(tensor, group, sent, received))  # type: ignore[no-untyped-call]


def _finished(result: Tensor) -> Tensor:
    return result.wait() if isinstance(result, functional.AsyncCollectiveTensor) else result


def _all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return _finished(functional.all_reduce(tensor.contiguous(), "sum", group))


def _all_gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    gathered = torch.ops._c10d_functional.all_gather_into_tensor(tensor.contiguous(), group.size(), group.group_name)
    return cast(Tensor, functional.wait_tensor(gathered))


def _own_share(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return tensor.chunk(group.size())[group.rank()].clone()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        return _all_reduce(tensor, group)

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _SumGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(grad, ctx.group), None


class _OwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _own_share(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_gather(grad, ctx.group), None


class _AllRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _all_gather(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _own_share(grad, ctx.group), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: ProcessGroup, sent: list[int] | None, received: list[int] | None
    ) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        return _finished(functional.all_to_all_single(tensor.contiguous(), received, sent, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        back = functional.all_to_all_single(grad.contiguous(), ctx.sent, ctx.received, ctx.group)
        return _finished(back), None, None, None
