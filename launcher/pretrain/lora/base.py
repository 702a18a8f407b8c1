"""An adapter's base: opening it, and knowing it again by its content."""

import os
import zlib
from pathlib import Path

from transformers import PreTrainedModel

from launcher import progress
from launcher.config.locate import is_hub_name
from launcher.errors import InputError
from launcher.pretrain.checkpoint.load import lazy_weights
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.structure import stored_tensors
from launcher.pretrain.model.tensor_files import LazyWeights, bytes_of
from launcher.pretrain.model.tying import untie_as_stored
from launcher.pretrain.model.weights import matching_tensors, open_weights, shapes_of
from launcher.runs.checkpoints import Checkpoint, read_checkpoint
from launcher.runs.manifest import BaseWeights
from launcher.runs.resume import base_is_gone, way_to_base
from launcher.storage import digest


def open_base(name: str, model: PreTrainedModel, strict: bool) -> LazyWeights:
    """Whole weights of any kind, a checkpoint's too. None at all for an empty `name`."""
    if not name:
        return {}
    checkpoint = read_checkpoint(Path(name)) if os.path.isdir(name) else None
    if not checkpoint:
        return open_weights(name, model, strict)
    weights = lazy_weights(checkpoint)
    untie_as_stored(model, weights)
    found = shapes_of({key: tensor.meta for key, tensor in weights.items()})
    return {key: weights[key] for key in matching_tensors(shapes_of(stored_tensors(model)), found, name, strict)}


def identify(name: str, weights: LazyWeights, context: DistributedContext) -> BaseWeights:
    """Every rank calls this, and reads a share of the tensors."""

    def own_share() -> dict[str, object]:
        checksums: dict[str, object] = {}
        for key in sorted(weights)[context.rank :: context.world_size]:
            tensor = weights[key].read()
            checksums[key] = str(tensor.dtype), tuple(tensor.shape), zlib.crc32(bytes_of(tensor))
            progress.report(phase=progress.current_phase())
        return checksums

    checksum = context.run_on_all(own_share, lambda shares: digest({key: one[key] for one in shares for key in one}))
    return BaseWeights(name=os.path.abspath(name) if os.path.exists(name) else name, checksum=checksum)


def open_base_of(
    checkpoint: Checkpoint, model: PreTrainedModel, context: DistributedContext, moved_to: str = ""
) -> tuple[LazyWeights, BaseWeights]:
    """Raises InputError unless the weights are those that the checkpoint's adapter was trained on."""
    trained_on = checkpoint.manifest.base
    assert trained_on
    name = moved_to or trained_on.name
    if name and not (os.path.exists(name) or is_hub_name(name)):
        raise base_is_gone(checkpoint, name)
    weights = open_base(name, model, strict=bool(checkpoint.manifest.settings["strict_state_dict"]))
    base = identify(name, weights, context)
    if base.checksum != trained_on.checksum:
        problem = f"{checkpoint.path} is an adapter for another base: {name} has other weights."
        raise InputError(problem, way_to_base(checkpoint))
    return weights, base
