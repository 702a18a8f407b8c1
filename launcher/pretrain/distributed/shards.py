"""A rank's own part of a tensor that may be spread over several."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher.config.parallel import ParallelDims


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def count_copies(parameter: Tensor, dims: ParallelDims) -> int:
    """How many ranks hold each of its numbers. A sum over all ranks counts each that often."""
    split_by_tp = False
    if isinstance(parameter, DTensor):
        placements = dict(zip(parameter.device_mesh.mesh_dim_names or (), parameter.placements, strict=True))
        split_by_tp = "tp" in placements and not placements["tp"].is_replicate()
    return dims.copies(split_by_tp)
