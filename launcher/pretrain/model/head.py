"""Computing with the matrix of a model's head, wherever FSDP keeps it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, nn

T = TypeVar("T")


class Head(nn.Linear):
    """As an FSDP unit of its own, it has its matrix only within a call, which takes any function."""

    def forward(self, input: Tensor, compute: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        return compute(input, self.weight) if compute else self.logits(input)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden)


def is_plain_head(layer: nn.Module | None) -> bool:
    """Whether it only multiplies by its matrix."""
    return (type(layer) is nn.Linear or isinstance(layer, Head)) and layer.bias is None


def with_head_weight(layer: nn.Module, hidden: Tensor, compute: Callable[[Tensor, Tensor], T]) -> T:
    """`compute(hidden, weight)`, for a plain head."""
    if isinstance(layer, Head):
        return cast(T, layer(hidden, compute))
    return compute(hidden, cast(Tensor, layer.weight))
