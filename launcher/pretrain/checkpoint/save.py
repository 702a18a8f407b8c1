"""Writing checkpoints with torch.distributed.checkpoint: whole or absent, read back, in the background if asked."""

import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from launcher import retry
from launcher.errors import FailureKind, LaunchError
from launcher.pretrain.checkpoint.hf_files import HfFiles, checksums_of, write_hf_files
from launcher.pretrain.checkpoint.shard_files import WrittenShards, explaining_write_errors, index_files, write_shards
from launcher.pretrain.distributed.context import DistributedContext, new_control_group
from launcher.pretrain.distributed.shards import local_shard
from launcher.runs import checkpoints
from launcher.runs.integrity import checksum_damage
from launcher.runs.lease import check_inherited_claim
from launcher.runs.manifest import SCORE_NAME, CheckpointManifest, FileChecksums, Score
from launcher.runs.retention import Retention, prune

logger = logging.getLogger(__name__)

# To give up on a save is to lose every step since the last, so a person gets time to free some space.
SAVE_PATIENCE_FACTOR = 5


class CheckpointWriter:
    """Writes one checkpoint at a time into `folder`. Every rank has one, and makes the same calls."""

    def __init__(
        self,
        context: DistributedContext,
        folder: Path,
        hf_files: Callable[[], HfFiles],
        retention: Retention | None,
        on_commit: Callable[[CheckpointManifest], None],
    ) -> None:
        """Both callbacks run on rank 0 alone, as a part of each write: saving a tokenizer takes a while."""
        self.context = context
        self.folder = folder
        self.hf_files = hf_files
        self.retention = retention
        self.on_commit = on_commit
        # A group of its own: a save in the background on the trainer's would mix up their collectives.
        self._group = new_control_group(context.dims)
        self._thread = ThreadPoolExecutor(1, "save", context.adopt_thread)
        self._pending: Future[None] | None = None
        self._host_copies: dict[str, Tensor] = {}

    def write(
        self, tensors: dict[str, Tensor], manifest: CheckpointManifest, score: Score | None, in_background: bool
    ) -> None:
        """The manifest's `files` are filled in here."""
        self.wait()
        if in_background:
            self._pending = self._thread.submit(self._write, self._copy_to_host(tensors), manifest, score)
        else:
            self._write(tensors, manifest, score)

    def add_score(self, step: int, score: Score) -> None:
        """To the checkpoint that was saved last."""
        self.wait()
        self.context.run_on_main(lambda: self._settle(self.folder / str(step), score), self._group)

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
                local_shard(self._host_copies[key]).copy_(local_shard(tensor), non_blocking=True)
            else:
                # A copy from a GPU that does not block is made in pinned memory, to which it is several times quicker.
                self._host_copies[key] = tensor.to("cpu", copy=True, non_blocking=True)
        if self.context.on_gpu:
            torch.cuda.current_stream().synchronize()
        return self._host_copies

    def _write(self, tensors: dict[str, Tensor], manifest: CheckpointManifest, score: Score | None) -> None:
        """Every rank gets the same error, so all try again together."""
        target = self.folder / str(manifest.step)
        pauses = retry.pauses(SAVE_PATIENCE_FACTOR * retry.patience())
        while True:
            try:
                self._write_once(tensors, manifest, target)
                break
            except LaunchError as error:
                pause = next(pauses, None) if error.kind in (FailureKind.DISK, FailureKind.SAVE) else None
                if pause is None:
                    raise
                if pause >= retry.WORTH_A_WARNING_S:
                    logger.warning(f"{error.message} Trying again.")
            time.sleep(pause)
        if self.retention or score:
            self.context.run_on_main(lambda: self._settle(target, score), self._group)

    def _write_once(self, tensors: dict[str, Tensor], manifest: CheckpointManifest, target: Path) -> None:
        context = self.context

        def begin() -> Path:
            check_inherited_claim()
            return checkpoints.unfinished_folder(target)

        def write_own() -> WrittenShards:
            with explaining_write_errors(target):
                own = write_shards(tensors, unfinished, context)
            _read_back(unfinished, own.files, target)
            return own

        def commit(by_rank: list[WrittenShards]) -> None:
            shards = {name: checksum for one in by_rank for name, checksum in one.files.items()}
            self._commit(unfinished, target, shards, index_files(tensors, by_rank), manifest)

        unfinished = context.run_on_main(begin, self._group)
        try:
            context.run_on_all(write_own, commit, self._group)
        except LaunchError:
            if context.is_main:
                shutil.rmtree(unfinished, ignore_errors=True)
            raise

    def _commit(
        self,
        unfinished: Path,
        target: Path,
        shards: FileChecksums,
        indexes: dict[str, bytes],
        manifest: CheckpointManifest,
    ) -> None:
        with explaining_write_errors(target):
            files = self.hf_files() | indexes
            write_hf_files(files, unfinished)
            others = _read_back(unfinished, checksums_of(files), target)
            check_inherited_claim()
            moved_to = checkpoints.commit(unfinished, target, manifest.model_copy(update={"files": shards | others}))
        if moved_to:
            logger.info(f"The earlier {target} was moved to {moved_to.name}.")
        self.on_commit(manifest)

    def _settle(self, newest: Path, score: Score | None) -> None:
        """If the run is killed before this, its next start evaluates that checkpoint again."""
        check_inherited_claim()
        if score:
            score.write(newest / SCORE_NAME)
        if self.retention:
            prune(newest, self.retention)


def _read_back(folder: Path, written: FileChecksums, target: Path) -> FileChecksums:
    """Returns `written`, once the disk has been seen to hold that."""
    with explaining_write_errors(target):
        problems = checksum_damage(folder, written, from_disk=True)
        if problems:
            raise OSError(f"when it is read back, {min(problems.values())}")
    return written
