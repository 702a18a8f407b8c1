"""Having torch.distributed.checkpoint read any boxes of a checkpoint's tensors. It needs no other rank."""

import functools
from collections.abc import Iterator

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from launcher.errors import first_line
from launcher.pretrain.checkpoint.shard_index import Boxes, ShardIndex, as_torch_metadata
from launcher.pretrain.distributed.shards import Region
from launcher.retry import retrying
from launcher.runs.checkpoints import SHARD_INDEX_NAME, Checkpoint

BOXES_AT_ONCE = 20_000
"""Each takes about 1 kB while it is read. One process may read what thousands of ranks have saved."""
Parts = dict[str, tuple[Region, Tensor]]
"""By key: a box of that tensor, and the memory for it."""


class ShardReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path = checkpoint.path
        self._index: ShardIndex | dcp.Metadata
        if SHARD_INDEX_NAME in checkpoint.manifest.files:
            self._index = retrying(lambda: ShardIndex(self.path / SHARD_INDEX_NAME), f"read {self.path}")
        else:  # Before version 3.
            self._index = retrying(dcp.FileSystemReader(self.path).read_metadata, f"read {self.path}")

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Their shapes and types, on the meta device."""
        if isinstance(self._index, ShardIndex):
            return self._index.tensors
        return {
            key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for key, entry in self._index.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }

    def fill(self, parts: Parts) -> None:
        parts = {key: part for key, part in parts.items() if part[1].numel()}

        def once() -> None:
            try:
                for keys, metadata in self.metadata_for({key: region for key, (region, _) in parts.items()}):
                    self._read({key: parts[key] for key in keys}, metadata)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, AssertionError) as error:
                # That is how torch reports a read that failed. The files have just passed their checksums.
                raise OSError(first_line(error)) from None

        retrying(once, f"read {self.path}")

    def metadata_for(self, regions: dict[str, Region]) -> Iterator[tuple[list[str], dcp.Metadata]]:
        """Some keys at a time, each time with all that torch needs to find their regions."""
        if not isinstance(self._index, ShardIndex):
            yield list(regions), self._index
            return
        found: dict[str, Boxes] = {}
        count = 0
        for number, (key, boxes) in enumerate(self._index.boxes_within(regions), 1):
            found[key] = boxes
            count += len(boxes)
            if count >= BOXES_AT_ONCE or number == len(regions):
                yield list(found), as_torch_metadata(self.tensors, found)
                found, count = {}, 0

    @torch.no_grad()
    def _read(self, parts: Parts, metadata: dcp.Metadata) -> None:
        items = []
        for key, (region, memory) in parts.items():
            entry = metadata.state_dict_metadata[key]
            assert isinstance(entry, dcp.TensorStorageMetadata)
            box = ChunkStorageMetadata(torch.Size(one.start for one in region), memory.shape)
            items += create_read_items_for_chunk_list(key, entry, [box])
        storage = dcp.FileSystemReader(self.path)
        storage.set_up_storage_reader(metadata, is_coordinator=True)
        storage.read_data(dcp.LoadPlan(items), _PartsPlanner(parts)).wait()


class _PartsPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.parts = parts

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.parts[index.fqn][1]
