"""Choosing a checkpoint by its content, and reading it on any layout of ranks."""

from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from launcher import progress
from launcher.config.job import TrainJob
from launcher.pretrain.distributed.context import World
from launcher.pretrain.model.weights import Shapes, matching_tensors
from launcher.runs.checkpoints import Checkpoint, size_and_checksum
from launcher.runs.resume import Start, choose_start

WEIGHT_PREFIX = "weight."


def verified_start(job: TrainJob, folder: Path | None, world: World) -> Start:
    """Rank 0 chooses, and all ranks share the reading of checksums. A damaged checkpoint gives way to an earlier."""
    damaged: dict[Path, str] = {}
    while True:
        start = world.from_main(
            lambda: choose_start(
                job.checkpoint, job.model.pretrained_model, folder, lambda one: damaged.get(one.path) or one.damage()
            )
        )
        if not start.checkpoint:
            return start
        problem = next(filter(None, world.gather(content_damage(start.checkpoint, world.rank, world.size))), None)
        if not problem:
            return start
        damaged[start.checkpoint.path] = problem


def content_damage(checkpoint: Checkpoint, rank: int = 0, ranks: int = 1) -> str | None:
    for name, expected in sorted(checkpoint.manifest.files.items())[rank::ranks]:
        try:
            if size_and_checksum(checkpoint.path / name) != expected:
                return f"{name} fails its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
        progress.report(phase=progress.STARTING)
    return None


def stored_shapes(checkpoint: Checkpoint) -> Shapes:
    """The shapes of its weights, by their names in the model."""
    entries = dcp.FileSystemReader(checkpoint.path).read_metadata().state_dict_metadata
    return {
        name.removeprefix(WEIGHT_PREFIX): tuple(entry.size)
        for name, entry in entries.items()
        if name.startswith(WEIGHT_PREFIX) and isinstance(entry, dcp.TensorStorageMetadata)
    }


def with_prefix(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {WEIGHT_PREFIX + name: tensor for name, tensor in weights.items()}


def read_tensors(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
    # Each rank reads its own slices, and needs to agree with no other.
    dcp.load(tensors, storage_reader=dcp.FileSystemReader(checkpoint.path), no_dist=True)


def restore(start: Start, weights: dict[str, Tensor], moments: dict[str, Tensor], strict: bool, world: World) -> None:
    assert start.checkpoint
    expected = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    names = set(
        matching_tensors(expected, stored_shapes(start.checkpoint), str(start.checkpoint.path), strict, world.say)
    )
    tensors = with_prefix({name: weights[name] for name in names})
    if start.keeps_optimizer:
        tensors |= {key: tensor for key, tensor in moments.items() if key.partition(".")[2] in names}
    read_tensors(start.checkpoint, tensors)
