"""Writing an export's folder: a file's worth of weights at a time, and under its name only once it is whole."""

import contextlib
import functools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import safetensors
import safetensors.torch
from huggingface_hub import constants as hub_constants
from huggingface_hub.serialization import split_state_dict_into_shards_factory
from torch import Tensor

from launcher.pretrain.checkpoint.hf_files import HfFiles, write_hf_files
from launcher.pretrain.checkpoint.layout import SavedLayout
from launcher.pretrain.checkpoint.shard_files import explaining_write_errors
from launcher.pretrain.model.tensor_files import LazyWeights
from launcher.retry import retrying
from launcher.runs.checkpoints import commit, unfinished_folder
from launcher.runs.integrity import size_and_checksum
from launcher.runs.lease import check_inherited_claim
from launcher.runs.manifest import ExportMark
from launcher.storage import JsonObject

MAX_FILE_PARAMETERS = 2**30
"""Of one safetensors file, and so of what an export holds in memory. A block is never split, however large."""


def read_weights(weights: LazyWeights, names: list[str], layout: SavedLayout) -> dict[str, Tensor]:
    """On the CPU, in the types that the export has for them."""
    return {name: weights[name].read().to("cpu", layout.weights[name].dtype) for name in names}


@contextlib.contextmanager
def new_export(target: Path, hf_files: HfFiles, mark: ExportMark) -> Iterator[Path]:
    """A folder for the weights, which takes the name of `target` once they are written."""
    folder = unfinished_folder(target)
    try:
        with explaining_write_errors(target):
            retrying(lambda: write_hf_files(hf_files, folder), f"save {target}")
            yield folder
            files = retrying(lambda: [path for path in folder.rglob("*") if path.is_file()], f"save {target}")
            checksums = {str(path.relative_to(folder)): size_and_checksum(path) for path in files}
            check_inherited_claim()
            commit(folder, target, mark.model_copy(update={"files": checksums}))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def split_into_files(layout: SavedLayout) -> dict[str, list[str]]:
    """Each file's weights, by the model's names. Decided from the shapes alone, so they can be fetched file by file."""
    parts = {names[0]: names for names in layout.parts()}
    split = split_state_dict_into_shards_factory(
        parts,
        get_storage_size=lambda names: sum(layout.weights[name].numel() for name in names),
        filename_pattern=hub_constants.SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=MAX_FILE_PARAMETERS,
    )
    return {file: [name for key in keys for name in parts[key]] for file, keys in split.filename_to_tensors.items()}


def write_safetensors(folder: Path, layout: SavedLayout, weights: LazyWeights) -> None:
    files = split_into_files(layout)
    weight_map: dict[str, str] = {}
    total_size = 0
    for file_name, names in files.items():
        tensors = layout.convert(read_weights(weights, names, layout))
        retrying(functools.partial(write_safetensors_file, folder / file_name, tensors), f"write {file_name}")
        weight_map |= dict.fromkeys(tensors, file_name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors  # Before the next file's are read.
    if len(files) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        name = hub_constants.SAFETENSORS_INDEX_FILE
        retrying(lambda: write_hf_files({name: json_bytes(index)}, folder), f"write {name}")


def write_safetensors_file(path: Path, tensors: dict[str, Tensor]) -> None:
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    # safetensors makes its files private, whatever the umask.
    shutil.copymode(next(path.parent.glob("*config.json")), path)
    with path.open("rb") as written:
        os.fsync(written.fileno())


def json_bytes(content: JsonObject) -> bytes:
    return json.dumps(content, indent=2).encode()
