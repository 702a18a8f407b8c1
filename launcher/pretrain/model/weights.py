"""Pretrained weights, read one tensor at a time from mapped files."""

import functools
import json
import logging
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import cached_file

from launcher.config.training import ModelSettings
from launcher.errors import InputError, first_line
from launcher.pretrain.model.fm9g import fm9g_weights_file, name_from_fm9g
from launcher.pretrain.model.structure import stored_tensors

logger = logging.getLogger(__name__)

LazyWeights = dict[str, Callable[[], Tensor]]
"""For each tensor's name, a function that reads it."""
Shapes = dict[str, tuple[int, ...]]

HEAD = "lm_head.weight"
FILE_NAMES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
# Buffers that older releases of transformers saved.
OBSOLETE = ("inv_freq", ".attn.bias", ".masked_bias", ".attention.bias", ".position_ids", ".causal_mask")


def open_weights(source: str, model: PreTrainedModel, settings: ModelSettings) -> LazyWeights:
    """The tensors of a Hugging Face name or folder, or of an FM9G file or folder, by their names in `model`.

    Raises InputError if they cannot be read, or do not fit the model.
    """
    wanted = stored_tensors(model)
    tied = model.state_dict().keys() - wanted.keys()
    fm9g_file = fm9g_weights_file(Path(source))
    found = _open_files([fm9g_file] if fm9g_file else _hugging_face_files(source), model)
    if fm9g_file:
        embedding = next(iter(wanted))
        if HEAD in tied and HEAD in found and not torch.equal(found[HEAD](), found[embedding]()):
            tied.remove(HEAD)  # The file's head is not tied, and would be dropped without a word.
    elif wanted.keys() - found.keys() and found.keys() - wanted.keys() - tied:
        logger.info(f"{source} is stored in a layout that transformers must convert, so each rank reads it whole.")
        found = _converted_by_transformers(source, settings.trust_remote_code)

    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    expected_shapes = shapes_of({name: wanted[name] for name in wanted if name in found or name not in frozen})
    found_shapes = {name: tuple(read().shape) for name, read in found.items() if name not in tied}
    names = matching_tensors(expected_shapes, found_shapes, source, strict=settings.strict_state_dict)
    return {name: found[name] for name in names}


def shapes_of(tensors: dict[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def matching_tensors(expected: Shapes, found: Shapes, source: str, strict: bool) -> list[str]:
    """The names on both sides. Raises InputError if their shapes differ, or with `strict` if there are others."""
    shared = [name for name in expected if name in found]
    for name in shared:
        if expected[name] != found[name]:
            raise InputError(
                f"{source} does not fit the model: {name} is {found[name]} there and {expected[name]} here.",
                "Use the model config that these weights were trained with.",
            )
    missing = expected.keys() - found.keys()
    unexpected = found.keys() - expected.keys()
    differences = []
    if missing:
        differences.append(f"lacks {_first_and_count(missing)}")
    if unexpected:
        differences.append(f"has an extra {_first_and_count(unexpected)}")
    if not differences:
        return shared

    problem = f"{source} {' and '.join(differences)}"
    if not shared:
        raise InputError(f"{problem}.", "Check the model config.")
    if strict:
        raise InputError(f"{problem}.", "Check the model config, or pass --strict_state_dict 0 to load what matches.")
    logger.warning(f"{problem}; what it lacks keeps its new weights.")
    return shared


def _first_and_count(names: set[str]) -> str:
    return f"{min(names)} and {len(names) - 1} more" if len(names) > 1 else min(names)


def _open_files(files: list[Path], model: PreTrainedModel) -> LazyWeights:
    """Their tensors, by the model's name for each, or by the file's where the model has no such tensor."""
    wanted = stored_tensors(model)
    found = {}
    for file in files:
        for key, read in _open_file(file).items():
            spellings = (key, name_from_fm9g(key), f"{model.base_model_prefix}.{key}")
            name = next((spelling for spelling in spellings if spelling in wanted), key)
            if name in wanted or not name.endswith(OBSOLETE):
                found[name] = read
    return found


def _hugging_face_files(source: str) -> list[Path]:
    reason = "it has no weights"
    for file_name in FILE_NAMES:
        try:
            path = Path(cached_file(source, file_name) or "")
            if path.suffix != ".json":
                return [path]
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return [Path(cached_file(source, shard)) for shard in shards]
        except (OSError, ValueError) as error:
            if file_name not in str(error):  # Something worse than that this one file is absent.
                reason = first_line(error)
    raise InputError(f"Cannot load {source}: {reason}.", "It needs model.safetensors, pytorch_model.bin or a .pt file.")


def _open_file(path: Path) -> LazyWeights:
    try:
        if path.suffix == ".safetensors":
            file = safetensors.safe_open(path, "pt")
            return {key: functools.partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        hint = "Only tensors are loaded, since anything else could run code. Save its state_dict alone."
        raise InputError(f"{path} is not a plain file of tensors.", hint) from None
    except (OSError, EOFError, RuntimeError, LookupError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)[:200]}", "Is it damaged, or cut short?") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{path} is not a flat dictionary of tensors.", "Save the model's state_dict alone.")
    return {key: tensor.detach for key, tensor in tensors.items()}


def _converted_by_transformers(source: str, trust_remote_code: bool) -> LazyWeights:
    model, report = AutoModelForCausalLM.from_pretrained(
        source, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    return {name: tensor.detach for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
