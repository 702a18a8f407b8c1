"""Choosing a checkpoint by its content, and reading it on any layout of ranks."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from launcher import progress
from launcher.config.training import CheckpointSettings
from launcher.errors import FailureKind, InputError
from launcher.pretrain.checkpoint.shard_reader import ShardReader
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.shards import Region, local_shard, own_region
from launcher.pretrain.model.tensor_files import LazyTensor, LazyWeights
from launcher.pretrain.model.weights import matching_tensors, shapes_of
from launcher.retry import StorageError
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.integrity import checksum_damage
from launcher.runs.manifest import EXPORT_MARK_NAME, ExportMark, FileChecksums
from launcher.runs.resume import Start, choose_start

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

    return context.run_on_all(own_damage, lambda found: next((problems[0] for problems in found if problems), None))


def _report_reading() -> None:
    progress.report(phase=progress.current_phase())


def _weights_in(reader: ShardReader) -> dict[str, Tensor]:
    """On the meta device, by their names in the model."""
    return {
        key.removeprefix(WEIGHT_PREFIX): one for key, one in reader.tensors.items() if key.startswith(WEIGHT_PREFIX)
    }


def lazy_weights(checkpoint: Checkpoint) -> LazyWeights:
    reader = ShardReader(checkpoint)

    def read(name: str, meta: Tensor, region: Region) -> Tensor:
        part = torch.empty(meta[region].shape, dtype=meta.dtype)
        reader.fill({WEIGHT_PREFIX + name: (region, part)})
        return part

    return {name: LazyTensor(meta, functools.partial(read, name, meta)) for name, meta in _weights_in(reader).items()}


def by_checkpoint_key(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {WEIGHT_PREFIX + name: tensor for name, tensor in weights.items()}


def load_checkpoint(
    checkpoint: Checkpoint, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor], strict: bool
) -> None:
    """Fills the model's and the optimizer's tensors. Unless `strict`, those that the checkpoint lacks are left."""
    reader = ShardReader(checkpoint)
    names = set(matching_tensors(shapes_of(weights), shapes_of(_weights_in(reader)), str(checkpoint.path), strict))
    tensors = by_checkpoint_key({name: weights[name] for name in names})
    for key, tensor in optimizer_state.items():
        _, _, parameter_name = key.partition(".")
        if parameter_name in names:
            tensors[key] = tensor
    reader.fill({key: (own_region(tensor), local_shard(tensor)) for key, tensor in tensors.items()})
