"""What can be told about the starting weights before the launch, without opening them."""

import os
from pathlib import Path

from launcher.config.model import ModelSpec, readable_model_config
from launcher.config.model_changes import changed_maths
from launcher.config.model_folder import (
    CONFIG_NAME,
    base_to_adapt,
    check_has_peft,
    fm9g_files,
    weight_files,
)
from launcher.config.settings import Settings
from launcher.errors import InputError

DIFFERENCES_SHOWN = 4


def check_weights(weights: str, requested: Settings) -> None:
    """Raises InputError if the ranks would find no weights under this name, or could not know their model."""
    base = base_to_adapt(weights, requested.text("pretrained_model")) if weights else None
    if base:
        check_has_peft(f"The adapter {weights}")
    path = Path(base or weights)
    if not weights or not path.exists():
        return
    if path.suffix == ".gguf":
        raise InputError(f"{path} is a GGUF file, which cannot be trained.", "Use the model that it was made from.")
    if path.is_dir() and not fm9g_files(path):
        weight_files(path)
    elif path.is_dir() or path.suffix not in (".safetensors", ".bin"):
        return  # FM9G's, whose config is the default one unless another is named.
    folder = path if path.is_dir() else path.parent
    names_a_config = requested.chosen("model_config") or requested.chosen("config")
    if names_a_config or not requested.text("pretrained_model") or requested.text("resume_ckpt"):
        return
    if not (folder / CONFIG_NAME).exists() and path.is_dir():
        raise InputError(f"{path} has weights but no {CONFIG_NAME}.", "Name their config with --model_config.")
    if not path.is_dir() and not fm9g_files(folder) and readable_model_config(str(folder)):
        hint = f"Name its folder, {folder}; or name a config with --model_config."
        raise InputError(f"{path} is one file of a Hugging Face model.", hint)


def other_config_warnings(weights: str, model: ModelSpec) -> list[str]:
    """A warning if the weights have a config beside them, and the model's says something else."""
    if not os.path.exists(weights) or not model.config:
        return []
    folder = Path(weights) if os.path.isdir(weights) else Path(weights).parent
    own = readable_model_config(str(folder))
    changes = changed_maths(own, model.config, [key for key in own if key in model.config])
    if not changes:
        return []
    shown = ", ".join(changes[:DIFFERENCES_SHOWN])
    return [f"{model.name} differs from the weights' own config: {shown}. For that, pass --model_config {folder}."]
