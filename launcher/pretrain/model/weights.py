"""Pretrained weights, read one tensor at a time from mapped files."""

import functools
import json
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

import safetensors
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

from launcher.config.job import TrainJob
from launcher.errors import InputError, first_line
from launcher.pretrain.model.build import Model, stored_tensors
from launcher.pretrain.model.fm9g import from_fm9g, weights_file

Weights = dict[str, Callable[[], torch.Tensor]]
Shapes = dict[str, tuple[int, ...]]
FILE_NAMES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
# Buffers that older releases of transformers saved.
OBSOLETE = ("inv_freq", ".attn.bias", ".masked_bias", ".attention.bias", ".position_ids", ".causal_mask")


def open_weights(name: str, model: Model, job: TrainJob, say: Callable[[str], None]) -> Weights:
    wanted = stored_tensors(model)
    single = weights_file(Path(name))
    found = {}
    for file in [single] if single else _hugging_face_files(name):
        found.update({_own_name(key, model, wanted): read for key, read in _open_file(file).items()})
    tied = model.state_dict().keys() - wanted.keys()
    found = {key: read for key, read in found.items() if key in wanted or not key.endswith(OBSOLETE)}
    if not single and wanted.keys() - found.keys() and found.keys() - wanted.keys() - tied:
        say(f"{name} is stored in a layout that transformers must convert, so each rank reads it whole.")
        found = _converted(name, job)
    head = "lm_head.weight"
    if single and head in tied and head in found and not torch.equal(found[head](), found[next(iter(wanted))]()):
        tied.remove(head)  # An untied head would be dropped without a word.
    frozen = {key for key, parameter in model.named_parameters() if not parameter.requires_grad}
    shapes = {key: tuple(read().shape) for key, read in found.items() if key not in tied}
    expected = {key: tuple(tensor.shape) for key, tensor in wanted.items() if key in found or key not in frozen}
    return {key: found[key] for key in matching_tensors(expected, shapes, name, job.model.strict_state_dict, say)}


def matching_tensors(
    expected: Shapes, found: Shapes, source: str, strict: bool, say: Callable[[str], None]
) -> list[str]:
    shared = [key for key in expected if key in found]
    if wrong := [key for key in shared if expected[key] != found[key]]:
        raise InputError(
            f"{source} does not fit the model: {wrong[0]} is {found[wrong[0]]} there and {expected[wrong[0]]} here.",
            "Use the model config that these weights were trained with.",
        )
    differences = {
        "lacks": sorted(expected.keys() - found.keys()),
        "has an extra": sorted(found.keys() - expected.keys()),
    }
    parts = [
        f"{verb} {keys[0]}" + f" and {len(keys) - 1} more" * (len(keys) > 1)
        for verb, keys in differences.items()
        if keys
    ]
    if parts and (strict or not shared):
        hint = "Check the model config" + ", or pass --strict_state_dict 0 to load what matches" * bool(shared)
        raise InputError(f"{source} {' and '.join(parts)}.", hint + ".")
    if parts:
        say(f"warning: {source} {' and '.join(parts)}; what it lacks keeps its new weights.")
    return shared


def _own_name(key: str, model: Model, wanted: dict[str, torch.Tensor]) -> str:
    candidates = (key, from_fm9g(key), f"{model.base_model_prefix}.{key}")
    return next((name for name in candidates if name in wanted), key)


def _hugging_face_files(name: str) -> list[Path]:
    reason = "it has no weights"
    for file_name in FILE_NAMES:
        try:
            path = Path(cached_file(name, file_name) or "")
            if path.suffix != ".json":
                return [path]
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return [Path(cached_file(name, shard)) for shard in shards]
        except (OSError, ValueError) as error:
            reason = reason if file_name in str(error) else first_line(error)
    raise InputError(f"Cannot load {name}: {reason}.", "It needs model.safetensors, pytorch_model.bin or a .pt file.")


def _open_file(path: Path) -> Weights:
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
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise InputError(f"{path} is not a flat dictionary of tensors.", "Save the model's state_dict alone.")
    return {key: tensor.detach for key, tensor in tensors.items()}


def _converted(name: str, job: TrainJob) -> Weights:
    model, report = AutoModelForCausalLM.from_pretrained(
        name, trust_remote_code=job.model.trust_remote_code, output_loading_info=True
    )
    return {key: tensor.detach for key, tensor in model.state_dict().items() if key not in report["missing_keys"]}
