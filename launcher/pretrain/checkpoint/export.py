"""Getting a model out: safetensors that plain transformers opens, an adapter for peft, or the old trainer's `.pt`."""

import functools
import json
import logging
import tempfile
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import GENERATION_CONFIG_NAME

from launcher import progress
from launcher.config.model import load_model_spec
from launcher.config.model_folder import ADAPTER_CONFIG_NAME, CONFIG_NAME
from launcher.config.training import Precision
from launcher.errors import InputError, LaunchError
from launcher.pretrain.checkpoint.export_files import json_bytes, new_export
from launcher.pretrain.checkpoint.hf_files import HfFiles, write_hf_files
from launcher.pretrain.checkpoint.layout import SavedLayout
from launcher.pretrain.checkpoint.load import lazy_weights
from launcher.pretrain.checkpoint.pt_file import write_pt
from launcher.pretrain.checkpoint.safetensors_file import SafetensorsFile
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.parallel_model import ParallelModel
from launcher.pretrain.distributed.shards import Region
from launcher.pretrain.lora.base import open_base_of
from launcher.pretrain.lora.for_peft import BASE_FOLDER, opens_as_trained, peft_config, peft_tensors
from launcher.pretrain.lora.layers import merged, without_matrices
from launcher.pretrain.lora.stored import PEFT_WEIGHT_NAMES
from launcher.pretrain.model.build import auto_class, build_meta_model, config_from, empty_model, load_config
from launcher.pretrain.model.fm9g import config_to_fm9g, weights_to_fm9g
from launcher.pretrain.model.structure import DTYPES, stored_tensors
from launcher.pretrain.model.tensor_files import LazyTensor, LazyWeights
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.integrity import checksum_damage
from launcher.runs.manifest import ExportMark
from launcher.runs.side_files import read_side_files
from launcher.runs.tool_calls import ExportFormat
from launcher.storage import JsonObject, replacing

logger = logging.getLogger(__name__)

ALONE = DistributedContext(torch.device("cpu"))


def export_live_model(
    model: ParallelModel, *, hf_files: HfFiles, target: Path, precision: Precision, mark: ExportMark
) -> None:
    """Exports a model that is being trained. Every rank calls this; rank 0 alone needs `hf_files`."""
    hf_model, context = model.hf_model, model.context
    dtype = DTYPES[precision]
    empty = None if hf_model.is_custom_code() else empty_model(type(hf_model), hf_model.config, dtype)

    def gather(name: str, shard: Tensor, region: Region) -> Tensor:
        progress.report(phase=progress.SAVING)
        # Cast first, it is half the traffic. But an adapter is merged before anything is rounded.
        tensor = shard.to(context.device, shard.dtype if model.lora else layout.weights[name].dtype)
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)[region]

    weights = {
        name: LazyTensor(
            torch.empty(shard.shape, dtype=shard.dtype, device="meta"), functools.partial(gather, name, shard)
        )
        for name, shard in stored_tensors(hf_model).items()
    }
    if model.lora:
        weights = merged(weights, model.lora.adapter, hf_model)
    layout = _layout_of(weights, empty, dtype)
    if context.is_main:
        config = _for_auto_model(_config_in(dtype, hf_files))
        if config != json.loads(hf_files[CONFIG_NAME]):  # Left as it is, it can stand in for a checkpoint's.
            hf_files = hf_files | {CONFIG_NAME: json_bytes(config)}
    with new_export(target, hf_files, mark, context) as export:
        export.write_weights(layout, weights)


def export_checkpoint(checkpoint: Checkpoint, target: Path, format: ExportFormat, precision: Precision | None) -> None:
    """Exports a saved model, in one process. A `precision` of None is the one that it was trained in."""
    problems = checksum_damage(checkpoint.path, checkpoint.tensor_files)
    if problems:
        raise LaunchError(f"{checkpoint.path} is damaged: {min(problems.values())}.", "Choose another --step.")
    dtype = DTYPES[precision or checkpoint.manifest.precision]
    hf_files = _side_files_of(checkpoint)
    config = _config_in(dtype, hf_files)
    hf_files[CONFIG_NAME] = json_bytes(_for_auto_model(config))
    mark = ExportMark(step=checkpoint.step, sequence=checkpoint.sequence)
    if format == "peft":
        _export_adapter(checkpoint, target, hf_files, mark, precision)
        return

    weights = lazy_weights(checkpoint)
    if checkpoint.manifest.adapter:
        model = _meta_model_of(checkpoint, hf_files)
        # Training held the base in its precision, and `final/` is merged from that.
        held_in = dtype if dtype == DTYPES[checkpoint.manifest.precision] else torch.float32
        weights = merged(_base_of(checkpoint, model) | weights, checkpoint.manifest.adapter, model, held_in)
    layout = _layout_of(weights, _empty_model_of(checkpoint, config, dtype), dtype)
    if format == "fm9g":
        hf_files[CONFIG_NAME] = json_bytes(config_to_fm9g(config))
    with new_export(target, hf_files, mark, ALONE) as export:
        if format == "fm9g":
            with replacing(export.folder / f"fm9g_live_checkpoint-{checkpoint.step}.pt") as file:
                write_pt(file, weights_to_fm9g(weights), dtype)
        else:
            export.write_weights(layout, weights)


def _export_adapter(
    checkpoint: Checkpoint, target: Path, hf_files: HfFiles, mark: ExportMark, precision: Precision | None
) -> None:
    """Where transformers could not open the base as it was trained, the export has that too, in a folder within."""
    manifest = checkpoint.manifest
    if not (manifest.adapter and manifest.base):
        raise InputError(f"{checkpoint.path} has no adapter: all its weights were trained.", "Use --format hf.")
    model = _meta_model_of(checkpoint, hf_files)
    own, base = lazy_weights(checkpoint), _base_of(checkpoint, model)
    needs_base = not (opens_as_trained(manifest) and without_matrices(own).keys() <= base.keys())
    base_name = str(target.absolute() / BASE_FOLDER) if needs_base else manifest.base.name
    files = {name: content for name, content in hf_files.items() if name != CONFIG_NAME}
    files[ADAPTER_CONFIG_NAME] = json_bytes(peft_config(manifest, model, base_name))
    if needs_base:
        files |= {f"{BASE_FOLDER}/{name}": content for name, content in hf_files.items()}
    mark = mark.model_copy(update={"base": None if needs_base else manifest.base})
    with new_export(target, files, mark, ALONE) as export:
        tensors = peft_tensors(own, manifest.adapter, model, DTYPES[precision or "fp32"])
        SafetensorsFile(export.folder / PEFT_WEIGHT_NAMES[0], tensors).write(tensors)
        if needs_base:
            dtype, weights = DTYPES[precision or manifest.precision], without_matrices(own) | base
            empty = _empty_model_of(checkpoint, json.loads(hf_files[CONFIG_NAME]), dtype)
            export.write_weights(_layout_of(weights, empty, dtype), weights, within=BASE_FOLDER)


def _meta_model_of(checkpoint: Checkpoint, hf_files: HfFiles) -> PreTrainedModel:
    """It tells where the tensors of an adapter's base belong. Code that the run trusted is trusted here."""
    trust_remote_code = bool(checkpoint.manifest.settings["trust_remote_code"])
    with tempfile.TemporaryDirectory() as folder:
        write_hf_files(hf_files, Path(folder))
        spec = load_model_spec(folder)
        return build_meta_model(spec, load_config(spec, 0, trust_remote_code), 0, trust_remote_code)


def _base_of(checkpoint: Checkpoint, model: PreTrainedModel) -> LazyWeights:
    return open_base_of(checkpoint, model, ALONE)[0]


def _layout_of(weights: LazyWeights, empty: PreTrainedModel | None, dtype: torch.dtype) -> SavedLayout:
    return SavedLayout({name: tensor.meta for name, tensor in weights.items()}, empty, dtype)


def _side_files_of(checkpoint: Checkpoint) -> HfFiles:
    found = read_side_files(checkpoint)
    for name in sorted(name for name, content in found.items() if content is None):
        problem = f"{checkpoint.path / name} is damaged, and no other checkpoint of the run has the same file."
        if name != GENERATION_CONFIG_NAME:
            raise LaunchError(problem, "Resume the run, which writes it again; or export another --step.")
        logger.warning(f"{problem} The export has none.")
    return {name: content for name, content in found.items() if content is not None}


def _config_in(dtype: torch.dtype, hf_files: HfFiles) -> JsonObject:
    """The configs of a model's parts each name a type too."""
    config: JsonObject = json.loads(hf_files[CONFIG_NAME])
    parts = [part for part in config.values() if isinstance(part, dict) and "model_type" in part and "dtype" in part]
    for part in (config, *parts):
        part["dtype"] = str(dtype).removeprefix("torch.")
    return config


def _for_auto_model(config: JsonObject) -> JsonObject:
    """AutoModelForCausalLM finds some text models, such as Llama 3.2 Vision's, only by the whole model's type."""
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    wholes = [model_type for model_type, name in known.items() if [name] == config["architectures"]]
    if config["model_type"] in known or "auto_map" in config or not wholes:
        return config
    outer = {key: config[key] for key in ("architectures", "dtype")}
    return outer | {"model_type": wholes[0], "text_config": config}


def _empty_model_of(checkpoint: Checkpoint, config: JsonObject, dtype: torch.dtype) -> PreTrainedModel | None:
    """None if the model was trained with code of its own, which the checkpoint then has. It is not run here."""
    opener = auto_class(bool(config.get("is_encoder_decoder"))).__name__
    module, _, _ = config.get("auto_map", {}).get(opener, "").rpartition(".")
    if f"{module}.py" in checkpoint.manifest.files:
        return None
    (name,) = config["architectures"]
    model_class = getattr(transformers, name, None)
    if not model_class:
        hint = "Export it with the version that trained it, which run.json names."
        raise LaunchError(f"{checkpoint.path} is a {name}, which this version of transformers lacks.", hint)
    return empty_model(model_class, config_from(config), dtype)
