"""Writing checkpoints with torch.distributed.checkpoint: whole or absent, in the background if asked."""

import contextlib
import logging
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from launcher.errors import FailureKind, LaunchError, first_line
from launcher.pretrain.checkpoint.hf_files import HfFiles, write_hf_files
from launcher.pretrain.distributed.context import DistributedContext, new_control_group
from launcher.pretrain.distributed.shards import local_shard
from launcher.runs import checkpoints
from launcher.runs.manifest import CheckpointManifest, FileChecksums
from launcher.units import size

logger = logging.getLogger(__name__)

# torch and safetensors pass a failed write on without its errno. torch.save reports a short one as "unexpected pos".
DISK_FULL = re.compile("No space left|quota exceeded|File too large|unexpected pos")
# A lone rank saves and loads without a process group on purpose.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


@contextlib.contextmanager
def explaining_write_errors(target: Path) -> Iterator[None]:
    """Turns a failed write into a LaunchError with a plain message."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise _write_error(target, [cause for cause, _ in error.failures.values()]) from None
    except OSError as error:
        raise _write_error(target, [error]) from None


def _write_error(target: Path, causes: list[BaseException]) -> LaunchError:
    if any(DISK_FULL.search(f"{cause} {cause.__context__}") for cause in causes):
        nearest_folder = next(folder for folder in target.absolute().parents if folder.exists())
        free = shutil.disk_usage(nearest_folder).free
        return LaunchError(
            f"Cannot save {target}: the disk is full or over its quota ({size(free)} free).",
            "Earlier checkpoints are unharmed. Free some space or set --save_total_limit, then resume.",
            FailureKind.DISK,
        )
    message = f"Cannot save {target}: {first_line(causes[0])}"
    return LaunchError(message, "Earlier checkpoints are unharmed.", FailureKind.SAVE, retryable=True)


class CheckpointWriter:
    """Writes one checkpoint at a time into `folder`. Every rank has one, and makes the same calls."""

    def __init__(
        self, context: DistributedContext, folder: Path, hf_files: Callable[[], HfFiles], keep_latest: int | None
    ) -> None:
        """`hf_files` is called on rank 0 alone, as a part of each write: saving a tokenizer takes a while."""
        self.context = context
        self.folder = folder
        self.hf_files = hf_files
        self.keep_latest = keep_latest
        # A group of its own: a save in the background on the trainer's would mix up their collectives.
        self._group = new_control_group(context.dims)
        self._thread = ThreadPoolExecutor(1, "save")
        self._pending: Future[None] | None = None
        self._host_copies: dict[str, Tensor] = {}

    def write(self, tensors: dict[str, Tensor], manifest: CheckpointManifest, in_background: bool) -> None:
        """The manifest's `files` are filled in here."""
        self.wait()
        if in_background:
            self._pending = self._thread.submit(self._write, self._copy_to_host(tensors), manifest)
        else:
            self._write(tensors, manifest)

    def wait(self) -> None:
        """Until the save in the background has ended, if there is one. Raises its error."""
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    @torch.no_grad()
    def _copy_to_host(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Training stalls only for this. The memory is kept, which makes later copies quicker."""
        for key, tensor in tensors.items():
            if key in self._host_copies:
                local_shard(self._host_copies[key]).copy_(local_shard(tensor))
            else:
                self._host_copies[key] = tensor.to("cpu", copy=True)
        return self._host_copies

    def _write(self, tensors: dict[str, Tensor], manifest: CheckpointManifest) -> None:
        context = self.context
        target = self.folder / str(manifest.step)
        unfinished = checkpoints.unfinished_folder(target)

        def own_checksums() -> FileChecksums:
            with explaining_write_errors(target):
                own_shards = unfinished.glob(f"__{context.rank}_*")
                return {path.name: checkpoints.size_and_checksum(path) for path in own_shards}

        try:
            with explaining_write_errors(target):
                storage = dcp.FileSystemWriter(unfinished)
                dcp.save(tensors, storage_writer=storage, process_group=self._group, no_dist=context.world_size == 1)
            shards: FileChecksums = {}
            for checksums in context.run_on_all(own_checksums, self._group):
                shards.update(checksums)
            context.run_on_main(lambda: self._commit(target, shards, manifest), self._group)
        except LaunchError:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise

    def _commit(self, target: Path, shards: FileChecksums, manifest: CheckpointManifest) -> None:
        unfinished = checkpoints.unfinished_folder(target)
        with explaining_write_errors(target):
            hf_files = self.hf_files()
            write_hf_files(hf_files, unfinished)
            others = {name: checkpoints.size_and_checksum(unfinished / name) for name in [".metadata", *hf_files]}
            moved_to = checkpoints.commit(target, manifest.model_copy(update={"files": shards | others}))
            if moved_to:
                logger.info(f"The earlier {target} was moved to {moved_to.name}.")
            if self.keep_latest:
                checkpoints.prune(self.folder, self.keep_latest)
