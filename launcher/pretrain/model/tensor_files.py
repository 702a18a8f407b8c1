"""Finding a model's files of weights, and opening them without reading their tensors yet."""

import logging
import os
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from transformers.utils import cached_file

from launcher.config.locate import is_hub_name
from launcher.config.model_folder import (
    ADAPTER_CONFIG_NAME,
    WEIGHT_NAMES,
    check_is_downloaded,
    shard_names,
    weight_files,
    weight_names_in,
)
from launcher.errors import InputError, first_line
from launcher.pretrain.distributed.shards import Region, whole_region

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LazyTensor:
    meta: Tensor
    """Its shape and type, with no numbers."""
    read_part: Callable[[Region], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        """Of one that is mapped from a file, only the pages that a part lies in are ever read."""
        return cls(torch.empty_like(tensor, device="meta"), tensor.detach().__getitem__)

    def read(self) -> Tensor:
        return self.read_part(whole_region(self.meta))


LazyWeights = dict[str, LazyTensor]
"""By name."""


def bytes_of(tensor: Tensor) -> memoryview:
    """Its numbers in order, as a file holds them. Those of a contiguous tensor are not copied."""
    return tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data


def download_adapter_config(model: str) -> bool:
    """Whether `model` is an adapter on the hub. If so, the cache now has what `adapter_base` reads."""
    if not is_hub_name(model):
        return False
    try:
        return cached_file(model, ADAPTER_CONFIG_NAME, _raise_exceptions_for_missing_entries=False) is not None
    except (OSError, ValueError):
        return False  # The next file that is asked for tells what is wrong.


def open_hugging_face_files(source: str) -> LazyWeights:
    """The tensors of a folder or a hub name, by the files' own names for them."""
    files = _files_of_folder(Path(source)) if os.path.isdir(source) else _files_of_hub_model(source)
    return {name: tensor for file in files for name, tensor in open_file(file).items()}


def _files_of_folder(folder: Path) -> list[Path]:
    files = weight_files(folder)
    names = weight_names_in(folder)
    if len(names) > 1:
        logger.warning(f"{folder} has {' and '.join(names)}. As in transformers, the weights are {files[0].name}'s.")
    return files


def _files_of_hub_model(name: str) -> list[Path]:
    try:
        for file_name in WEIGHT_NAMES:
            path = cached_file(name, file_name, _raise_exceptions_for_missing_entries=False)
            if path and file_name.endswith(".json"):
                return [Path(cached_file(name, shard)) for shard in shard_names(Path(path))]
            if path:
                return [Path(path)]
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load {name}: {first_line(error)}", "Check the name, and the way to the hub."
        ) from None
    raise InputError(f"Cannot load {name}: it has no weights.", "It needs model.safetensors or pytorch_model.bin.")


def open_file(path: Path) -> LazyWeights:
    check_is_downloaded(path)
    try:
        if path.suffix == ".safetensors":
            file = safetensors.safe_open(path, "pt")
            return {key: _in_safetensors(file, key) for key in file.keys()}  # noqa: SIM118
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        hint = "Only tensors are loaded, since anything else could run code. Save its state_dict alone."
        raise InputError(f"{path} is not a plain file of tensors.", hint) from None
    except (OSError, EOFError, RuntimeError, LookupError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)[:200]}", "Is it damaged, or cut short?") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{path} is not a flat dictionary of tensors.", "Save the model's state_dict alone.")
    return {key: LazyTensor.of(tensor) for key, tensor in tensors.items()}


def _in_safetensors(file: safetensors.safe_open, key: str) -> LazyTensor:
    meta = torch.empty_like(file.get_tensor(key), device="meta")  # The file is mapped, so this reads nothing.
    return LazyTensor(meta, lambda region: file.get_tensor(key)[region])
