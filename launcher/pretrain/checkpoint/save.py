"""Writing checkpoints with torch.distributed.checkpoint: whole or absent, in the background if asked."""

import contextlib
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from launcher.config.job import TrainJob
from launcher.errors import FailureKind, LaunchError, first_line
from launcher.pretrain.checkpoint.hf_files import write_assets
from launcher.pretrain.distributed.context import World
from launcher.pretrain.optim.adamw import local
from launcher.runs import checkpoints
from launcher.runs.manifest import CheckpointManifest
from launcher.storage import Json
from launcher.units import size

# torch.save reports a short write as "unexpected pos".
NO_ROOM = "No space left|quota exceeded|File too large|unexpected pos"
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turns a failed write into a plain message."""
    try:
        yield
    except (OSError, dcp.CheckpointException) as error:
        causes: list[BaseException | None] = [error]
        if isinstance(error, dcp.CheckpointException):
            causes = [cause for cause, _ in error.failures.values()]
        causes += [cause.__context__ for cause in causes if cause]
        free = shutil.disk_usage(next(folder for folder in target.absolute().parents if folder.exists())).free
        if any(re.search(NO_ROOM, str(cause)) for cause in causes):
            message = f"Cannot save {target}: the disk is full or over its quota ({size(free)} free)."
            hint = "Earlier checkpoints are unharmed. Free some space or set --save_total_limit, then resume."
            raise LaunchError(message, hint, FailureKind.DISK) from None
        message = f"Cannot save {target}: {first_line(causes[0] or error)}"
        raise LaunchError(message, "Earlier checkpoints are unharmed.", FailureKind.SAVE, retryable=True) from None


class Saver:
    def __init__(self, world: World, folder: Path, job: TrainJob, assets: Callable[[], dict[str, bytes]]) -> None:
        self.world, self.folder, self.job, self.assets = world, folder, job, assets
        # A group of its own: a background save on the training group mixes up their collectives.
        self._group = world.new_control_group()
        self._thread = ThreadPoolExecutor(1, "save")
        self._pending: Future[None] | None = None
        self._copies: dict[str, Tensor] = {}
        self.sequence = world.from_main(self._tidy)
        """The number of the run's latest save."""

    def save(self, tensors: dict[str, Tensor], manifest: CheckpointManifest, in_background: bool) -> None:
        self.wait()
        self.sequence += 1
        manifest = manifest.model_copy(update={"sequence": self.sequence})
        if in_background:
            self._pending = self._thread.submit(self._write, self._snapshot(tensors), manifest)
        else:
            self._write(tensors, manifest)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def _tidy(self) -> int:
        checkpoints.remove_unfinished(self.folder)
        return max((checkpoint.sequence for checkpoint in checkpoints.list_checkpoints(self.folder)), default=0)

    @torch.no_grad()
    def _snapshot(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Host copies, in memory that is kept: training stalls only for this."""
        for name, tensor in tensors.items():
            if name in self._copies:
                local(self._copies[name]).copy_(local(tensor))
            else:
                self._copies[name] = tensor.to("cpu", copy=True)
        return self._copies

    def _write(self, tensors: dict[str, Tensor], manifest: CheckpointManifest) -> None:
        world, target = self.world, self.folder / str(manifest.step)
        unfinished = checkpoints.unfinished_folder(target)

        def checksums() -> Json:
            with writing(target):
                return {path.name: checkpoints.size_and_checksum(path) for path in unfinished.glob(f"__{world.rank}_*")}

        try:
            with writing(target):
                writer = dcp.FileSystemWriter(unfinished)
                dcp.save(tensors, storage_writer=writer, process_group=self._group, no_dist=world.size == 1)
            files = {name: sums for one in world.each(checksums, group=self._group) for name, sums in one.items()}
            world.from_main(lambda: self._publish(target, manifest, files), self._group)
        except LaunchError:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise

    def _publish(self, target: Path, manifest: CheckpointManifest, files: Json) -> None:
        unfinished = checkpoints.unfinished_folder(target)
        with writing(target):
            write_assets(self.assets(), unfinished)
            files |= {name: checkpoints.size_and_checksum(unfinished / name) for name in [".metadata", *self.assets()]}
            if aside := checkpoints.commit(target, manifest.model_copy(update={"files": files})):
                self.world.say(f"The earlier {target} was moved to {os.path.basename(aside)}.")
            if self.job.checkpoint.save_total_limit:
                checkpoints.prune(self.folder, self.job.checkpoint.save_total_limit)
