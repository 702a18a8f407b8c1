"""A tensor that is put together from others only where it is read.

transformers converts a checkpoint by stacking, joining, cutting and transposing its tensors. Given these in their
place, its rules yield results of which a rank can read its own shard, and so only that part of the files.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from launcher.pretrain.distributed.shards import Region
from launcher.pretrain.model.tensor_files import LazyTensor

aten = torch.ops.aten
Reader = Callable[[Region], Tensor]


class Deferred(Tensor):
    lazy: LazyTensor

    @staticmethod
    def __new__(cls, lazy: LazyTensor) -> "Deferred":
        deferred: Deferred = Tensor._make_wrapper_subclass(cls, lazy.meta.shape, dtype=lazy.meta.dtype)
        deferred.lazy = lazy
        return deferred

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def applied(fetch: Callable[[LazyTensor], Tensor]) -> Any:
            given, named = tree_map_only(Tensor, lambda one: fetch(lazy_of(one)), (args, kwargs))
            return operator(*given, **named)

        if operator not in READERS:
            return applied(LazyTensor.read)
        result = applied(lambda one: one.meta)
        return _deferred(result, READERS[operator](result, *args, **kwargs))


def lazy_of(tensor: Tensor) -> LazyTensor:
    return tensor.lazy if isinstance(tensor, Deferred) else LazyTensor.of(tensor)


def _deferred(meta: Tensor | Sequence[Tensor], read: Any) -> Any:
    if isinstance(meta, Tensor):
        return Deferred(LazyTensor(meta, read))
    return list(map(_deferred, meta, read))


def _with(region: Region, dim: int, *instead: slice) -> Region:
    return (*region[:dim], *instead, *region[dim + 1 :])


def _stack(result: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Reader:
    dim %= result.ndim
    return lambda region: torch.stack([lazy_of(part).read_part(_with(region, dim)) for part in parts[region[dim]]], dim)


def _cat(result: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Reader:
    dim %= result.ndim
    bounds = list(itertools.pairwise(itertools.accumulate((part.shape[dim] for part in parts), initial=0)))

    def read(region: Region) -> Tensor:
        pieces = []
        for part, (start, stop) in zip(parts, bounds, strict=True):
            within = slice(max(region[dim].start, start) - start, min(region[dim].stop, stop) - start)
            if within.start < within.stop:
                pieces.append(lazy_of(part).read_part(_with(region, dim, within)))
        return torch.cat(pieces, dim)

    return read


def _split(results: Sequence[Tensor], whole: Deferred, _sizes: object, dim: int = 0) -> list[Reader]:
    dim %= whole.ndim

    def read(start: int, region: Region) -> Tensor:
        return whole.lazy.read_part(_with(region, dim, slice(start + region[dim].start, start + region[dim].stop)))

    starts = itertools.accumulate((one.shape[dim] for one in results[:-1]), initial=0)
    return [functools.partial(read, start) for start in starts]


def _transpose(_result: Tensor, whole: Deferred, first: int, second: int) -> Reader:
    def read(region: Region) -> Tensor:
        swapped = list(region)
        swapped[first], swapped[second] = region[second], region[first]
        return whole.lazy.read_part(tuple(swapped)).transpose(first, second)

    return read


def _same(_result: Tensor, whole: Deferred, **_: object) -> Reader:
    return whole.lazy.read_part


READERS: dict[object, Callable[..., Any]] = {
    aten.stack.default: _stack,
    aten.cat.default: _cat,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.transpose.int: _transpose,
    aten.clone.default: _same,
    aten.detach.default: _same,
}
"""Any other operator is given whole tensors."""
