"""Having torch.distributed.checkpoint write a rank's shards, with checksums of what was handed to the disk."""

import contextlib
import io
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.filesystem import FileSystem
from typing_extensions import Buffer

from launcher.errors import FailureKind, LaunchError, first_line
from launcher.pretrain.distributed.context import DistributedContext
from launcher.retry import StorageError
from launcher.runs.manifest import FileChecksums
from launcher.units import size

# torch and safetensors pass a failed write on without its errno.
DISK_FULL = re.compile("No space left|quota exceeded|File too large")
# A lone rank saves and loads without a process group on purpose.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


def write_shards(
    tensors: dict[str, Tensor], folder: Path, context: DistributedContext, group: ProcessGroup | None
) -> FileChecksums:
    """Every rank calls this, and gets the checksums of its own files."""
    storage = dcp.FileSystemWriter(folder)
    files = storage.fs = _ChecksummingFiles()
    dcp.save(tensors, storage_writer=storage, process_group=group, no_dist=context.world_size == 1)
    return files.written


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
        # torch renames its metadata once that is written.
        self.written[Path(path).name.removesuffix(".tmp")] = file.length, file.checksum


@contextlib.contextmanager
def explaining_write_errors(target: Path) -> Iterator[None]:
    """Turns a failed write into a LaunchError with a plain message."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise _write_error(target, [cause for cause, _ in error.failures.values()]) from None
    except (OSError, StorageError) as error:
        raise _write_error(target, [error]) from None


def _write_error(target: Path, causes: list[BaseException]) -> LaunchError:
    if any(DISK_FULL.search(f"{cause} {cause.__context__}") for cause in causes):
        nearest_folder = next(folder for folder in target.absolute().parents if os.path.exists(folder))
        free = shutil.disk_usage(nearest_folder).free
        return LaunchError(
            f"Cannot save {target}: the disk is full or over its quota ({size(free)} free).",
            "Earlier checkpoints are unharmed. Free some space or set --save_total_limit, then resume.",
            FailureKind.DISK,
        )
    message = f"Cannot save {target}: {first_line(causes[0]).removeprefix(f'Cannot save {target}: ').rstrip('.')}."
    return LaunchError(message, "Earlier checkpoints are unharmed.", FailureKind.SAVE, retryable=True)
