"""A rank's own part of a tensor that may be spread over several."""

import math

from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher.config.parallel import ParallelDims

Region = tuple[slice, ...]
"""A box within a tensor: for each dimension, a start and a stop that are within it."""


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole_region(tensor: Tensor) -> Region:
    return tuple(slice(0, size) for size in tensor.shape)


def own_region(tensor: Tensor) -> Region:
    """Where `local_shard` lies in the whole."""
    if not isinstance(tensor, DTensor):
        return whole_region(tensor)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def count_copies(tensor: Tensor, dims: ParallelDims) -> int:
    """How many ranks hold each of its numbers. A sum over all ranks counts each that often."""
    if not isinstance(tensor, DTensor):
        return dims.world_size
    by_dimension = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return dims.world_size // math.prod(size for size, placement in by_dimension if not placement.is_replicate())
