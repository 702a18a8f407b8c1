"""Getting a model out: safetensors that plain transformers opens, or the old trainer's `.pt`."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from huggingface_hub import constants as hub_constants
from huggingface_hub.serialization import StateDictSplit, split_state_dict_into_shards_factory
from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher import progress
from launcher.config.training import Precision
from launcher.errors import LaunchError
from launcher.pretrain.checkpoint.hf_files import HfFiles, write_hf_files
from launcher.pretrain.checkpoint.load import by_checkpoint_key, checksum_damage, read_tensors, stored_shapes
from launcher.pretrain.checkpoint.save import explaining_write_errors
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.fm9g import config_to_fm9g, weights_to_fm9g
from launcher.pretrain.model.structure import DTYPES
from launcher.pretrain.model.weights import Shapes, shapes_of
from launcher.runs.checkpoints import Checkpoint, commit, unfinished_folder
from launcher.runs.manifest import ExportMark
from launcher.runs.tool_calls import ExportFormat
from launcher.storage import JsonObject, replacing

MAX_FILE_PARAMETERS = 2**30
"""Of one safetensors file, and so of what an export holds in memory."""
CONFIG_NAME = "config.json"

TensorReader = Callable[[list[str]], dict[str, Tensor]]
"""Gives the named weights whole, on the CPU, in the export's precision."""


def export_live_model(
    weights: dict[str, Tensor],
    context: DistributedContext,
    *,
    hf_files: HfFiles,
    target: Path,
    precision: Precision,
    mark: ExportMark,
) -> None:
    """Exports a model that is being trained. Every rank calls this; rank 0 writes, and alone needs `hf_files`."""

    def gather(names: list[str]) -> dict[str, Tensor]:
        gathered = {}
        for name in names:
            tensor = weights[name]
            tensor = tensor.to(context.device, DTYPES[precision] if tensor.is_floating_point() else None)
            if isinstance(tensor, DTensor):
                tensor = tensor.full_tensor()
            if context.is_main:
                gathered[name] = tensor.cpu()
            progress.report(phase=progress.SAVING)
        return gathered

    split = _split_into_files(shapes_of(weights), precision)
    if context.is_main:
        with _new_export(target, hf_files, mark) as folder:
            _write_safetensors(folder, split, gather)
    else:
        for names in split.filename_to_tensors.values():
            gather(names)
    context.barrier()


def export_checkpoint(checkpoint: Checkpoint, target: Path, format: ExportFormat, precision: Precision | None) -> None:
    """Exports a saved model, in one process. A `precision` of None is the one that it was trained in."""
    problem = checksum_damage(checkpoint)
    if problem:
        raise LaunchError(f"{checkpoint.path} is damaged: {problem}.", "Export another --step.")
    precision = precision or checkpoint.manifest.precision
    dtype = DTYPES[precision]
    shapes = stored_shapes(checkpoint)

    def read(names: list[str]) -> dict[str, Tensor]:
        tensors = {name: torch.empty(shapes[name], dtype=dtype) for name in names}
        read_tensors(checkpoint, by_checkpoint_key(tensors))
        return tensors

    hf_files = {
        name: (checkpoint.path / name).read_bytes()
        for name in checkpoint.manifest.files
        if not name.endswith((".distcp", ".metadata"))
    }
    config = json.loads(hf_files[CONFIG_NAME])
    config["dtype"] = str(dtype).removeprefix("torch.")
    hf_files[CONFIG_NAME] = _json_bytes(config_to_fm9g(config) if format == "fm9g" else config)
    mark = ExportMark(step=checkpoint.step, sequence=checkpoint.sequence)
    with _new_export(target, hf_files, mark) as folder:
        if format == "fm9g":
            with replacing(folder / f"fm9g_live_checkpoint-{checkpoint.step}.pt") as file:
                torch.save(weights_to_fm9g(read(list(shapes))), file)
        else:
            _write_safetensors(folder, _split_into_files(shapes, precision), read)


@contextlib.contextmanager
def _new_export(target: Path, hf_files: HfFiles, mark: ExportMark) -> Iterator[Path]:
    """A folder for the weights, which takes the name of `target` once they are written."""
    folder = unfinished_folder(target)
    with explaining_write_errors(target):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write_hf_files(hf_files, folder)
        yield folder
        commit(target, mark)


def _split_into_files(shapes: Shapes, precision: Precision) -> StateDictSplit:
    """Decided from the shapes alone, so that the tensors can then be fetched one file at a time."""
    itemsize = DTYPES[precision].itemsize
    return split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda shape: math.prod(shape) * itemsize,
        filename_pattern=hub_constants.SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=MAX_FILE_PARAMETERS * itemsize,
    )


def _write_safetensors(folder: Path, split: StateDictSplit, read: TensorReader) -> None:
    for file_name, names in split.filename_to_tensors.items():
        _write_safetensors_file(folder / file_name, read(names))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_hf_files({hub_constants.SAFETENSORS_INDEX_FILE: _json_bytes(index)}, folder)


def _write_safetensors_file(path: Path, tensors: dict[str, Tensor]) -> None:
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    # safetensors makes its files private, whatever the umask.
    shutil.copymode(path.with_name(CONFIG_NAME), path)
    with path.open("rb") as written:
        os.fsync(written.fileno())


def _json_bytes(content: JsonObject) -> bytes:
    return json.dumps(content, indent=2).encode()
