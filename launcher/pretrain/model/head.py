"""Computing with the matrix of a model's head, wherever FSDP keeps it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, nn

T = TypeVar("T")


class SeparateHead(nn.Linear):
    """A head that is an FSDP unit of its own. Its matrix is whole only within a call, which takes any function."""

    def forward(self, input: Tensor, compute: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        return compute(input, self.weight) if compute else super().forward(input)


def is_plain_head(layer: nn.Module | None) -> bool:
    """Whether it only multiplies by its matrix."""
    return (type(layer) is nn.Linear or isinstance(layer, SeparateHead)) and layer.bias is None


def with_head_weight(layer: nn.Module, hidden: Tensor, compute: Callable[[Tensor, Tensor], T]) -> T:
    """`compute(hidden, weight)`, for a plain head."""
    if isinstance(layer, SeparateHead):
        return cast(T, layer(hidden, compute))
    return compute(hidden, cast(Tensor, layer.weight))
