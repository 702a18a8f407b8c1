"""Choosing a checkpoint by its content, and reading it on any layout of ranks."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from launcher import progress
from launcher.config.training import CheckpointSettings
from launcher.errors import FailureKind, InputError, first_line
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.tensor_files import LazyTensor, LazyWeights
from launcher.pretrain.model.weights import matching_tensors, shapes_of
from launcher.retry import StorageError, retrying
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.integrity import checksum_damage
from launcher.runs.manifest import EXPORT_MARK_NAME, ExportMark, FileChecksums
from launcher.runs.resume import Start, choose_start

T = TypeVar("T")
WEIGHT_PREFIX = "weight."
"""In a checkpoint's keys. The optimizer's tensors have prefixes of their own."""


def verified_start(
    settings: CheckpointSettings, pretrained_model: str, folder: Path | None, context: DistributedContext
) -> Start:
    """Rank 0 chooses, and all ranks share the reading of checksums. A damaged checkpoint gives way to an earlier."""
    damaged: dict[Path, str] = {}

    def known_damage(checkpoint: Checkpoint) -> str | None:
        return damaged.get(checkpoint.path) or checkpoint.damage()

    while True:
        start = context.run_on_main(lambda: choose_start(settings, pretrained_model, folder, known_damage))
        if not start.checkpoint:
            _check_export(start.weights, context)
            return start
        problem = shared_damage(start.checkpoint, context)
        if not problem:
            return start
        damaged[start.checkpoint.path] = problem


def shared_damage(checkpoint: Checkpoint, context: DistributedContext) -> str | None:
    """What is wrong with its tensors, if anything. Every rank calls this, and reads a share of the files."""
    problem = _damage_in(checkpoint.path, checkpoint.tensor_files, context)
    context.run_on_main(lambda: checkpoint.note_damage(problem))  # Or it would count as one that can be kept.
    return problem


def _check_export(weights: str, context: DistributedContext) -> None:
    """A starting point that fmlaunch has exported has checksums too."""
    mark_path = Path(weights, EXPORT_MARK_NAME)
    mark = context.run_on_main(lambda: ExportMark.read(mark_path)) if weights else None
    problem = _damage_in(Path(weights), mark.weight_files, context) if mark else None
    if problem:
        hint = f"Export it again. If you have changed its weights on purpose, remove {mark_path}."
        raise InputError(f"{weights} is damaged: {problem}.", hint, FailureKind.DAMAGE)


def _damage_in(folder: Path, files: FileChecksums, context: DistributedContext) -> str | None:
    own_files = dict(sorted(files.items())[context.rank :: context.world_size])

    def own_damage() -> list[str]:
        try:
            return [*checksum_damage(folder, own_files, _report_reading).values()]
        except StorageError as error:
            hint = f"{error.hint} If it stays unreadable, name an earlier checkpoint with --resume PATH."
            raise StorageError(error.message, hint, error.kind, error.retryable) from None

    return next((problems[0] for problems in context.run_on_all(own_damage) if problems), None)


def _report_reading() -> None:
    progress.report(phase=progress.current_phase())


class _Reader(dcp.FileSystemReader):
    """Reads the metadata once for all loads. It lists every rank's share of every tensor, so it can take seconds."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.path)
        self._metadata: dcp.Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        if self._metadata is None:
            self._metadata = super().read_metadata(*args, **kwargs)
        return self._metadata

    def weights(self) -> dict[str, Tensor]:
        """The shapes and types of its weights, as tensors on the meta device, by their names in the model."""
        entries = _reading(self, self.read_metadata).state_dict_metadata
        return {
            key.removeprefix(WEIGHT_PREFIX): torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for key, entry in entries.items()
            if key.startswith(WEIGHT_PREFIX) and isinstance(entry, dcp.TensorStorageMetadata)
        }

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """They are given by checkpoint key."""
        # Each rank reads its own slices, and needs to agree with no other.
        _reading(self, lambda: dcp.load(tensors, storage_reader=self, no_dist=True))


def _reading(reader: _Reader, read: Callable[[], T]) -> T:
    """torch reports a read that failed as any of several errors. The files have just passed their checksums."""

    def once() -> T:
        try:
            return read()
        except dcp.CheckpointException as error:
            causes = [cause for cause, _ in error.failures.values()]
            if not all(isinstance(cause, OSError | RuntimeError | AssertionError) for cause in causes):
                raise
            if any(isinstance(cause, torch.OutOfMemoryError) for cause in causes):
                raise
            raise OSError(first_line(causes[0])) from None

    return retrying(once, f"read {reader.path}")


def lazy_weights(checkpoint: Checkpoint) -> LazyWeights:
    """Its weights, each to be read whole."""
    reader = _Reader(checkpoint)

    def read(name: str, meta: Tensor) -> Tensor:
        tensor = torch.empty_like(meta, device="cpu")
        reader.fill(by_checkpoint_key({name: tensor}))
        return tensor

    return {name: LazyTensor(meta, functools.partial(read, name, meta)) for name, meta in reader.weights().items()}


def by_checkpoint_key(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {WEIGHT_PREFIX + name: tensor for name, tensor in weights.items()}


def load_checkpoint(
    checkpoint: Checkpoint, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor], strict: bool
) -> None:
    """Fills the model's and the optimizer's tensors. Unless `strict`, those that the checkpoint lacks are left."""
    reader = _Reader(checkpoint)
    names = set(matching_tensors(shapes_of(weights), shapes_of(reader.weights()), str(checkpoint.path), strict))
    tensors = by_checkpoint_key({name: weights[name] for name in names})
    for key, tensor in optimizer_state.items():
        _, _, parameter_name = key.partition(".")
        if parameter_name in names:
            tensors[key] = tensor
    reader.fill(tensors)
