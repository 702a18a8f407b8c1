"""What a folder of weights is, by the names of its files: a Hugging Face model, an adapter, or FM9G's."""

import importlib.util
import json
import os
from pathlib import Path

from launcher.config.locate import cached_hub_file, is_hub_name
from launcher.errors import InputError

CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
WEIGHT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In the order in which transformers looks for them."""
TOKENIZER_NAMES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# What transformers' Trainer saves beside the weights.
TRAINER_STATE = ("optimizer.pt", "scheduler.pt", "scaler.pt")
LFS_POINTER = b"version https://git-lfs"


def weight_names_in(folder: str | Path) -> list[str]:
    """A link that leads nowhere counts, or other weights would take its place without a word."""
    return [name for name in WEIGHT_NAMES if os.path.lexists(Path(folder, name))]


def fm9g_files(folder: Path) -> list[Path]:
    """Its `.pt` files, unless transformers would find other weights there."""
    if weight_names_in(folder) or os.path.lexists(folder / ADAPTER_CONFIG_NAME):
        return []
    return sorted(file for file in folder.glob("*.pt") if file.name not in TRAINER_STATE)


def local_file(model: str, name: str) -> Path | None:
    """A file of a model's folder, or of a hub model as far as the cache has it."""
    if os.path.isdir(model):
        return Path(model, name) if os.path.lexists(Path(model, name)) else None
    return cached_hub_file(model, name) if is_hub_name(model) else None


def adapter_base(model: str) -> str | None:
    """The folder or hub name whose weights `model` adapts. None if it is no adapter."""
    path = local_file(model, ADAPTER_CONFIG_NAME)
    if not path:
        return None
    if os.path.isdir(model) and weight_names_in(model) and local_file(model, CONFIG_NAME):
        return model  # A whole model with an adapter beside it.
    hint = f"Put the base model's folder or name in base_model_name_or_path of {path}."
    try:
        base = json.loads(path.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, LookupError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise InputError(f"{model} is an adapter that names no base model.", hint)
    if not os.path.isdir(base) and not is_hub_name(base):
        raise InputError(f"{model} is an adapter of {base}, which is no folder here.", hint)
    if os.path.isdir(base) and local_file(base, ADAPTER_CONFIG_NAME) and not weight_names_in(base):
        raise InputError(f"{model} is an adapter of {base}, which is only an adapter itself.", hint)
    return base


def base_to_adapt(weights: str, pretrained_model: str) -> str | None:
    """As `adapter_base`, but a whole model that pretrained_model names takes the place of the adapter's own."""
    is_named = pretrained_model and not local_file(pretrained_model, ADAPTER_CONFIG_NAME)
    return pretrained_model if is_named and local_file(weights, ADAPTER_CONFIG_NAME) else adapter_base(weights)


def check_has_peft(purpose: str) -> None:
    if not importlib.util.find_spec("peft"):
        raise InputError(f"{purpose} needs peft.", "Install the lora extra: pip install peft")


def tokenizer_home(model: str) -> str:
    """An adapter is often saved without a tokenizer, and then has its base's."""
    if not os.path.isdir(model) or any(local_file(model, name) for name in TOKENIZER_NAMES):
        return model
    try:
        return adapter_base(model) or model
    except InputError:
        return model  # The checks report it. A finished run is still to be exported once its base has gone.


def check_has_weights(folder: Path) -> None:
    """Raises InputError, with what the folder holds instead, unless it has weights under a name that is looked for."""
    if any(folder.glob("shard-*-model-*-of-*.safetensors")):
        hint = "Open it in transformers, and save it with a plain save_pretrained."
        raise InputError(f"{folder} is a distributed checkpoint, with a file for each rank.", hint)
    if weight_names_in(folder) or fm9g_files(folder) or local_file(str(folder), ADAPTER_CONFIG_NAME):
        return
    patterns = (f"*/{CONFIG_NAME}", f"*/{ADAPTER_CONFIG_NAME}", f"snapshots/*/{CONFIG_NAME}")
    inner = [file.parent for pattern in patterns for file in folder.glob(pattern)]
    others = sorted(file.name for pattern in ("*.safetensors*", "*model*.bin*") for file in folder.glob(pattern))
    if others:
        shown = next((name for name in others if name.endswith(".index.json")), others[0])
        hint = f"It has {shown}. If those are the weights that you mean, link them under one of these names."
    elif inner:
        hint = f"Name a folder within it, such as {max(inner, key=os.path.getmtime)}."
    elif any(folder.glob("*.gguf")):
        hint = "A GGUF file cannot be trained. Use the model that it was made from."
    else:
        hint = "Name a folder that save_pretrained wrote, or an FM9G .pt file."
    raise InputError(f"{folder} has no weights: none of {', '.join(WEIGHT_NAMES)}.", hint)


def check_is_downloaded(file: Path) -> None:
    """Raises InputError for what only stands for a file: a broken link, or a pointer of Git LFS."""
    if os.path.islink(file) and not os.path.exists(file):
        hint = "A snapshot of the hub's cache has to be copied with `cp -rL`, which follows its links."
        raise InputError(f"{file} is a link to {os.readlink(file)}, which does not exist.", hint)
    try:
        with file.open("rb") as content:
            is_pointer = content.read(len(LFS_POINTER)) == LFS_POINTER
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.", "Copy or download the model again.") from None
    if is_pointer:
        raise InputError(f"{file} is only a pointer of Git LFS.", f"Run `git lfs pull` in {file.parent}.")


def shard_names(index: Path) -> list[str]:
    try:
        return sorted({str(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{index} is no index of weights.", "Copy or download the model again.") from None


def weight_files(folder: Path) -> list[Path]:
    """The files of a Hugging Face folder that transformers would read. Raises InputError unless all are there."""
    name = _named_in_config(folder)
    if not name:
        check_has_weights(folder)
        name = weight_names_in(folder)[0]
    files = [folder / name]
    if name.endswith(".json"):
        check_is_downloaded(folder / name)
        files = [folder / shard for shard in shard_names(folder / name)]
    for file in files:
        check_is_downloaded(file)
    return files


def _named_in_config(folder: Path) -> str | None:
    try:
        name = json.loads((folder / CONFIG_NAME).read_bytes())["transformers_weights"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return name if isinstance(name, str) else None
