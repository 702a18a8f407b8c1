"""Choosing a checkpoint by its content, and reading it on any layout of ranks."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from launcher import progress
from launcher.config.training import CheckpointSettings
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.weights import matching_tensors, shapes_of
from launcher.runs.checkpoints import Checkpoint, size_and_checksum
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
            return start
        own_problem = checksum_damage(start.checkpoint, context.rank, context.world_size)
        problems = [problem for problem in context.all_gather(own_problem) if problem]
        if not problems:
            return start
        damaged[start.checkpoint.path] = problems[0]


def checksum_damage(checkpoint: Checkpoint, rank: int = 0, world_size: int = 1) -> str | None:
    """What is wrong with this rank's share of the files, if anything."""
    for name, expected in sorted(checkpoint.manifest.files.items())[rank::world_size]:
        try:
            if size_and_checksum(checkpoint.path / name) != expected:
                return f"{name} fails its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
        progress.report(phase=progress.STARTING)
    return None


def stored_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The shapes and types of its weights, as tensors on the meta device, by their names in the model."""
    entries = dcp.FileSystemReader(checkpoint.path).read_metadata().state_dict_metadata
    return {
        key.removeprefix(WEIGHT_PREFIX): torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        for key, entry in entries.items()
        if key.startswith(WEIGHT_PREFIX) and isinstance(entry, dcp.TensorStorageMetadata)
    }


def by_checkpoint_key(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {WEIGHT_PREFIX + name: tensor for name, tensor in weights.items()}


def read_tensors(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
    """Fills `tensors`, which are given by checkpoint key."""
    # Each rank reads its own slices, and needs to agree with no other.
    dcp.load(tensors, storage_reader=dcp.FileSystemReader(checkpoint.path), no_dist=True)


def load_checkpoint(
    checkpoint: Checkpoint, weights: dict[str, Tensor], optimizer_state: dict[str, Tensor], strict: bool
) -> None:
    """Fills the model's and the optimizer's tensors. Unless `strict`, those that the checkpoint lacks are left."""
    stored = stored_weights(checkpoint)
    names = set(matching_tensors(shapes_of(weights), shapes_of(stored), str(checkpoint.path), strict))
    tensors = by_checkpoint_key({name: weights[name] for name in names})
    for key, tensor in optimizer_state.items():
        _, _, parameter_name = key.partition(".")
        if parameter_name in names:
            tensors[key] = tensor
    read_tensors(checkpoint, tensors)
