"""A checkpoint's index: which rank's file holds which box of each tensor, and where.

torch's own metadata has Python objects for each box. For an 8B model on 2,048 ranks, it takes minutes to plan and 1.6
GiB to read. Here a tensor's boxes are one array, which is read alone, and of which a rank keeps only those it needs.

The file is numpy's .npz. Its entry TENSORS is JSON, with each key's shape and type. Each key's own entry has a row for
each box: the rank, the offset and the length in that rank's file, the box's starts, and its sizes.
"""

import contextlib
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from launcher.errors import LaunchError
from launcher.pretrain.distributed.shards import Region

TENSORS = "tensors"
PLACE_COLUMNS = 3
Boxes = NDArray[np.int64]


def shard_file_name(rank: int) -> str:
    """As torch names it."""
    return f"__{rank}_0.distcp"


def rank_boxes(tensors: Mapping[str, Tensor], written: Mapping[str, tuple[int, int, int, Region]]) -> Boxes:
    """A row for each of `tensors`, padded to one width. `written` has the rank, offset, length and box; else zeros."""
    boxes = np.zeros((len(tensors), PLACE_COLUMNS + 2 * max(one.ndim for one in tensors.values())), np.int64)
    for row, key in zip(boxes, tensors, strict=True):
        if key in written:
            *place, region = written[key]
            numbers = [*place, *(one.start for one in region), *(one.stop - one.start for one in region)]
            row[: len(numbers)] = numbers
    return boxes


def boxes_by_key(tensors: Mapping[str, Tensor], by_rank: Sequence[Boxes]) -> dict[str, Boxes]:
    """From each rank's `rank_boxes`. Raises LaunchError unless they make up every tensor."""
    found = {}
    for (key, tensor), rows in zip(tensors.items(), np.stack(by_rank, 1), strict=True):
        boxes = rows[rows[:, PLACE_COLUMNS - 1] > 0, : PLACE_COLUMNS + 2 * tensor.ndim]
        numbers = int(boxes[:, PLACE_COLUMNS + tensor.ndim :].prod(1).sum())
        if numbers != math.prod(tensor.shape):
            problem = f"The ranks have saved {numbers:,} of the {math.prod(tensor.shape):,} numbers of {key}."
            raise LaunchError(problem, "Earlier checkpoints are unharmed. Resume with another layout of the ranks.")
        found[key] = boxes
    return found


def index_bytes(tensors: Mapping[str, Tensor], boxes: Mapping[str, Boxes]) -> bytes:
    described = {key: [list(one.shape), str(one.dtype).removeprefix("torch.")] for key, one in tensors.items()}
    content = io.BytesIO()
    np.savez(content, **{TENSORS: np.frombuffer(json.dumps(described).encode(), np.uint8), **boxes})  # type: ignore[arg-type]
    return content.getvalue()


class ShardIndex:
    def __init__(self, path: Path) -> None:
        self.path = path
        with np.load(path) as entries:
            described = json.loads(entries[TENSORS].tobytes())
        self.tensors = {
            key: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for key, (shape, dtype) in described.items()
        }

    def boxes_within(self, regions: Mapping[str, Region]) -> Iterator[tuple[str, Boxes]]:
        """For each key, those that overlap its region."""
        with contextlib.closing(np.load(self.path)) as entries:
            for key, region in regions.items():
                boxes = entries[key]
                starts, sizes = np.hsplit(boxes[:, PLACE_COLUMNS:], 2)
                overlaps = (starts < [one.stop for one in region]) & (starts + sizes > [one.start for one in region])
                yield key, boxes[overlaps.all(1)]


def as_torch_metadata(tensors: Mapping[str, Tensor], boxes: Mapping[str, Boxes]) -> Metadata:
    """For the keys of `boxes`."""
    entries, places = {}, {}
    for key, rows in boxes.items():
        tensor, chunks = tensors[key], []
        for rank, offset, length, *box in rows.tolist():
            chunks.append(ChunkStorageMetadata(torch.Size(box[: tensor.ndim]), torch.Size(box[tensor.ndim :])))
            places[MetadataIndex(key, chunks[-1].offsets)] = _StorageInfo(shard_file_name(rank), offset, length)
        entries[key] = TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, chunks)
    planner_data = {key: (key,) for key in boxes}
    return Metadata(dict(entries), planner_data, places, version=CURRENT_DCP_VERSION)
