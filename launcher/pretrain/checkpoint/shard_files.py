"""Having torch.distributed.checkpoint write a rank's shards, with checksums of what was handed to the disk."""

import contextlib
import io
import os
import pickle
import re
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from typing_extensions import Buffer

from launcher.errors import FailureKind, LaunchError, first_line
from launcher.pretrain.checkpoint.shard_index import (
    Boxes,
    as_torch_metadata,
    boxes_by_key,
    index_bytes,
    rank_boxes,
    shard_file_name,
)
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.shards import count_copies, local_shard, own_region
from launcher.retry import StorageError
from launcher.runs.checkpoints import SHARD_INDEX_NAME
from launcher.runs.manifest import FileChecksums
from launcher.units import size

# torch may pass a failed write on without its errno.
DISK_FULL = re.compile("No space left|quota exceeded|File too large")
MOST_RANKS_FOR_TORCH_METADATA = 64
"""Up to here a checkpoint has torch's own index too, with which torch's tools can open it."""


@dataclass(frozen=True)
class WrittenShards:
    """By one rank."""

    files: FileChecksums
    boxes: Boxes


def write_shards(tensors: dict[str, Tensor], folder: Path, context: DistributedContext) -> WrittenShards:
    """It needs no other rank. Those that hold the same shard of a tensor take turns, tensor by tensor."""
    own = {}
    for number, (key, tensor) in enumerate(tensors.items()):
        copies = count_copies(tensor, context.dims)
        if number % copies == context.dims.copy_index(context.rank, copies) and local_shard(tensor).numel():
            own[key] = local_shard(tensor).detach()
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(own)
    storage = dcp.FileSystemWriter(folder)
    if all(shard.is_cpu for shard in own.values()):
        storage.per_thread_copy_ahead = 0  # Or a save in the background would wait for the GPU's stream.
    files = storage.fs = _ChecksummingFiles()
    storage.set_up_storage_writer(False, rank=context.rank, use_collectives=False)
    results = storage.write_data(storage.prepare_local_plan(planner.create_local_plan()), planner).wait()
    written = {}
    for result in results:
        key, place = result.index.fqn, result.storage_data
        assert place.relative_path == shard_file_name(context.rank)
        written[key] = context.rank, place.offset, place.length, own_region(tensors[key])
    return WrittenShards(files.written, rank_boxes(tensors, written))


def index_files(tensors: dict[str, Tensor], by_rank: list[WrittenShards]) -> dict[str, bytes]:
    """Their content, by name."""
    boxes = boxes_by_key(tensors, [one.boxes for one in by_rank])
    files = {SHARD_INDEX_NAME: index_bytes(tensors, boxes)}
    if len(by_rank) <= MOST_RANKS_FOR_TORCH_METADATA:
        files[".metadata"] = pickle.dumps(as_torch_metadata(tensors, boxes))
    return files


class _ChecksummingFile(io.BufferedWriter):
    checksum = length = 0
    error: OSError | None = None

    def write(self, data: Buffer, /) -> int:
        try:
            count = super().write(data)
        except OSError as error:
            self.error = self.error or error
            raise
        self.checksum = zlib.crc32(data, self.checksum)
        self.length += count
        return count


class _ChecksummingFiles(FileSystem):
    def __init__(self) -> None:
        self.written: FileChecksums = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        with _ChecksummingFile(io.FileIO(path, mode)) as file:
            try:
                yield file
            except RuntimeError as error:  # torch.save reports any failed write as "unexpected pos".
                raise file.error or error from None
        self.written[Path(path).name] = file.length, file.checksum


@contextlib.contextmanager
def explaining_write_errors(target: Path) -> Iterator[None]:
    """Turns a failed write into a LaunchError with a plain message."""
    try:
        yield
    except (OSError, StorageError) as error:
        raise _write_error(target, error) from None


def _write_error(target: Path, cause: BaseException) -> LaunchError:
    if DISK_FULL.search(f"{cause} {cause.__context__}"):
        nearest_folder = next(folder for folder in target.absolute().parents if os.path.exists(folder))
        free = shutil.disk_usage(nearest_folder).free
        return LaunchError(
            f"Cannot save {target}: the disk is full or over its quota ({size(free)} free).",
            "Earlier checkpoints are unharmed. Free some space or set --save_total_limit, then resume.",
            FailureKind.DISK,
        )
    message = f"Cannot save {target}: {first_line(cause).removeprefix(f'Cannot save {target}: ').rstrip('.')}."
    return LaunchError(message, "Earlier checkpoints are unharmed.", FailureKind.SAVE, retryable=True)
