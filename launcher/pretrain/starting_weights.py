"""The weights with which a launch begins, for each kind of starting point, with LoRA and without."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from launcher.config.job import TrainJob
from launcher.config.lora import ChosenLayers, choose_layers, short_names
from launcher.config.model_folder import ADAPTER_CONFIG_NAME, adapter_base, base_to_adapt, local_file
from launcher.config.training import LoraSettings
from launcher.config.values import as_text
from launcher.errors import InputError
from launcher.pretrain.checkpoint.load import lazy_weights
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.lora.base import identify, open_base, open_base_of
from launcher.pretrain.lora.layers import Lora, layers_of, matrix_shapes, merged
from launcher.pretrain.lora.stored import ANOTHER_BASE, StoredAdapter, covers_its_targets, is_fm9g_adapter, open_adapter
from launcher.pretrain.model.adapter import merge_adapter
from launcher.pretrain.model.structure import stored_tensors
from launcher.pretrain.model.tensor_files import LazyWeights, download_adapter_config
from launcher.pretrain.model.tying import untie_as_stored
from launcher.pretrain.model.weights import open_weights, shapes_of, with_ties_settled
from launcher.runs.checkpoints import Checkpoint, read_checkpoint
from launcher.runs.manifest import EXPORT_MARK_NAME, Adapter, BaseWeights, ExportMark
from launcher.runs.resume import Start

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingWeights:
    tensors: LazyWeights
    """By their names in the model. What they lack is drawn."""
    checkpoint: Checkpoint | None = None
    """To be loaded over them, once the model is sharded."""
    lora: Lora | None = None


def starting_weights(
    start: Start, job: TrainJob, model: PreTrainedModel, context: DistributedContext
) -> StartingWeights:
    """Every rank calls this. Unties what `model` ties and the weights do not. Raises InputError if they do not fit."""
    checkpoint = start.checkpoint
    if checkpoint and checkpoint.manifest.adapter:
        return _from_lora_checkpoint(checkpoint, start.is_own, job, model, context)
    if checkpoint and not job.lora.lora_r:
        untie_as_stored(model, lazy_weights(checkpoint))
        return StartingWeights({}, checkpoint)
    source = str(checkpoint.path) if checkpoint else start.weights
    download_adapter_config(source)
    base_name = _base_of_adapter(source, job) if source and not checkpoint else None
    if base_name:
        return _from_adapter(source, base_name, job, model, context)
    strict = job.model.strict_state_dict
    if not job.lora.lora_r:
        return StartingWeights(open_weights(source, model, strict) if source else {})
    weights = open_base(source, model, strict)
    layers = choose_layers(job.lora.lora_layer, layers_of(model))
    adapter = _adapter(job.lora, layers, job.lora.lora_r, alpha=None, source=source)
    return StartingWeights(weights, lora=_lora(job, adapter, identify(source, weights, context), weights))


def _base_of_adapter(source: str, job: TrainJob) -> str | None:
    pretrained = job.model.pretrained_model
    if not is_fm9g_adapter(source):
        return base_to_adapt(source, pretrained)
    if pretrained in ("", source) or not job.lora.lora_r:
        hint = f"Pass --pretrained_model BASE --resume_ckpt {source}, with the lora_r and lora_alpha that trained it."
        raise InputError(f"{source} holds only an adapter of FM9G's, which names neither its base nor its scale.", hint)
    return pretrained


def _from_lora_checkpoint(
    checkpoint: Checkpoint, is_own: bool, job: TrainJob, model: PreTrainedModel, context: DistributedContext
) -> StartingWeights:
    stored = checkpoint.manifest.adapter
    assert stored
    moved_to = "" if is_own or _is_adapter(job.model.pretrained_model) else job.model.pretrained_model
    weights, base = open_base_of(checkpoint, model, context, moved_to)
    if not job.lora.lora_r:
        logger.info(f"The adapter {checkpoint.path} is merged into its base, and all weights are trained.")
        return StartingWeights(merged(weights | lazy_weights(checkpoint), stored, model))
    layers = ChosenLayers(stored.adapted, stored.whole)
    _check_same_layers(job.lora, layers, model, str(checkpoint.path))
    adapter = _adapter(job.lora, layers, stored.r, stored.alpha, str(checkpoint.path))
    return StartingWeights(weights, checkpoint, _lora(job, adapter, base, weights))


def _is_adapter(name: str) -> bool:
    checkpoint = read_checkpoint(Path(name)) if os.path.isdir(name) else None
    return bool(checkpoint.manifest.adapter if checkpoint else local_file(name, ADAPTER_CONFIG_NAME))


def _from_adapter(
    source: str, base_name: str, job: TrainJob, model: PreTrainedModel, context: DistributedContext
) -> StartingWeights:
    strict = job.model.strict_state_dict
    weights = open_base(base_name, model, strict)
    base = identify(base_name, weights, context)
    _check_base_of_adapter(source, base, model, strict, context)
    if not job.lora.lora_r:
        logger.info(f"The adapter {source} is merged into the weights of {base_name}, and all of them are trained.")
        whole = _merged_by_layer(source, weights, model) or merge_adapter(source, weights, model, strict)
        return StartingWeights(with_ties_settled(whole, model, source))

    stored = open_adapter(source, model)
    _check_same_layers(job.lora, stored.layers, model, source)
    adapter = _adapter(job.lora, stored.layers, stored.r, stored.alpha, source)
    _check_shapes(source, stored, adapter, model, base_name)
    return StartingWeights(weights | stored.tensors, lora=_lora(job, adapter, base, weights))


def _merged_by_layer(source: str, base: LazyWeights, model: PreTrainedModel) -> LazyWeights | None:
    """A plain LoRA is merged as each shard is read. None for any other adapter, which peft merges block by block."""
    try:
        stored = open_adapter(source, model)
        assert stored.alpha is not None
        adapter = Adapter(r=stored.r, alpha=stored.alpha, adapted=stored.layers.adapted, whole=stored.layers.whole)
        _check_shapes(source, stored, adapter, model, "its base")
    except InputError:
        return None
    if not covers_its_targets(source, stored, model) or any(f"{name}.weight" not in base for name in adapter.adapted):
        return None
    return merged(base | stored.tensors, adapter, model)


def _check_shapes(source: str, stored: StoredAdapter, adapter: Adapter, model: PreTrainedModel, base_name: str) -> None:
    expected = shapes_of(stored_tensors(model)) | matrix_shapes(model, adapter)
    for name, tensor in stored.tensors.items():
        if tuple(tensor.meta.shape) != expected[name]:
            sizes = f"its {name} is {tuple(tensor.meta.shape)}, where {base_name} needs {expected[name]}"
            raise InputError(f"{source} is an adapter for another base: {sizes}.", ANOTHER_BASE)


def _check_base_of_adapter(
    source: str, base: BaseWeights, model: PreTrainedModel, strict: bool, context: DistributedContext
) -> None:
    """Our own export says what its base held. Of another adapter's base, only the name is known."""
    mark = ExportMark.read(Path(source, EXPORT_MARK_NAME)) if os.path.isdir(source) else None
    trained_on = mark.base if mark else None
    if not trained_on:
        try:
            named = adapter_base(source)
        except InputError:
            named = None
        if named and base.name in (named, os.path.abspath(named)):
            return
        if not named or not os.path.isdir(named):
            logger.warning(f"nothing shows that {source} was trained on {base.name}; only their shapes are compared.")
            return
        trained_on = identify(named, open_base(named, model, strict), context)
    if trained_on.checksum != base.checksum:
        problem = f"{source} is an adapter for another base: {base.name} has other weights than it was trained on."
        raise InputError(problem, ANOTHER_BASE)


def _check_same_layers(settings: LoraSettings, stored: ChosenLayers, model: PreTrainedModel, source: str) -> None:
    if settings.lora_layer and choose_layers(settings.lora_layer, layers_of(model)) != stored:
        names = ", ".join(short_names([*stored.adapted, *stored.whole]))
        problem = f"{source} adapts other layers than lora_layer {settings.lora_layer}: {names}."
        raise InputError(problem, 'To keep the adapter\'s own, pass --lora_layer "".')


def _adapter(settings: LoraSettings, layers: ChosenLayers, r: int, alpha: float | None, source: str) -> Adapter:
    """`r` and `alpha` are those of the adapter that the run starts from, where they are known."""
    if r != settings.lora_r:
        raise InputError(f"{source} has rank {r}, but lora_r is {settings.lora_r}.", f"Pass --lora_r {r}.")
    if alpha and settings.lora_alpha not in (None, alpha):
        problem = f"{source} was trained with lora_alpha {as_text(alpha)}, and another would change what it computes."
        raise InputError(problem, f"Pass --lora_alpha {as_text(alpha)}.")
    return Adapter(r=r, alpha=alpha or settings.lora_alpha or 2.0 * r, adapted=layers.adapted, whole=layers.whole)


def _lora(job: TrainJob, adapter: Adapter, base: BaseWeights, weights: LazyWeights) -> Lora:
    # A save may replace or prune anything in that folder.
    if base.name and job.checkpoint.save and Path(base.name).resolve().is_relative_to(Path(job.paths.save).resolve()):
        problem = f"The adapter's base, {base.name}, is among this run's own checkpoints, which it may replace."
        raise InputError(problem, "Choose another --model_unique.")
    return Lora(adapter, job.lora.lora_dropout, base, frozenset(weights))
