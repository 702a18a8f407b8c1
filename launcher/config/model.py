"""Model configs, in Hugging Face's terms whichever kind of file they came from."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.fm9g.model import Fm9gConfig, is_fm9g_config, read_fm9g_config
from launcher.config.locate import cached_hub_file, is_hub_name
from launcher.config.loose_json import LocatedObject, plain
from launcher.config.model_folder import (
    ADAPTER_CONFIG_NAME,
    CONFIG_NAME,
    adapter_base,
    check_is_downloaded,
    fm9g_files,
)
from launcher.config.reader import read_config
from launcher.config.training import Precision
from launcher.errors import InputError
from launcher.storage import JsonObject

OTHER_MODELS = (
    "The bundled entry point trains causal language models and encoder-decoders of text. "
    "For others, run your script with --entry."
)
USUALLY_ENCODER_DECODERS = ("t5", "mt5", "umt5", "bart", "mbart", "marian", "pegasus", "m2m_100")
UNQUANTISED_ONLY = "Use its unquantised version."
PRECISIONS: dict[str, Precision] = {
    "float32": "fp32",
    "fp32": "fp32",
    "float16": "fp16",
    "fp16": "fp16",
    "bfloat16": "bf16",
    "bf16": "bf16",
}
# AutoModelForCausalLM opens these, but a few trial tokens would not show what is wrong with training them.
UNTRAINABLE = {
    "prophetnet": "its logits change with the padding after a document",
    "reformer": "it trains only on rows that are a multiple of its chunks",
}
SIZE_KEYS = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


@dataclass(frozen=True)
class ModelSpec:
    name: str
    """The file, folder or hub name that it came from. For an adapter, that is its base."""
    config: JsonObject
    """In Hugging Face's terms. Empty for a hub name whose config is not on this machine yet."""
    fm9g: Fm9gConfig | None = None
    warnings: tuple[str, ...] = ()

    @property
    def text_config(self) -> JsonObject:
        return self.config.get("text_config") or self.config

    @property
    def vocab_size(self) -> int | None:
        return self.text_config.get("vocab_size")

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.config.get("is_encoder_decoder", self.config.get("model_type") in USUALLY_ENCODER_DECODERS))

    @property
    def gpu_precision(self) -> Precision:
        """The one that its config names, or else bf16."""
        named = self.fm9g.dtype if self.fm9g else self.config.get("dtype") or self.config.get("torch_dtype")
        return PRECISIONS.get(str(named), "bf16")


def load_model_spec(name: str) -> ModelSpec:
    """`name` is a config file, a model's or an adapter's folder, or a hub name. Nothing is downloaded."""
    name = adapter_base(name) or name
    path = Path(name, CONFIG_NAME) if os.path.isdir(name) else Path(name)
    if not os.path.exists(path) and is_hub_name(name):
        cached = cached_hub_file(name, CONFIG_NAME)
        if not cached:
            return ModelSpec(name, {})
        path = cached
    if os.path.islink(path):
        check_is_downloaded(path)
    spec = replace(_read_model_config(path), name=name)
    model_type = spec.config["model_type"]
    if model_type in UNTRAINABLE:
        raise InputError(f"{name} is a {model_type}: {UNTRAINABLE[model_type]}.", "Run your own script with --entry.")
    if spec.config.get("quantization_config") or spec.text_config.get("quantization_config"):
        raise InputError(f"{name} is quantised, so its weights cannot be trained.", UNQUANTISED_ONLY)
    return spec


def readable_model_config(name: str) -> JsonObject:
    """For a comparison. Empty if there is none, or none of a model: a launch that needs it says why."""
    try:
        return load_model_spec(name).config
    except InputError:
        return {}


def _read_model_config(path: Path) -> ModelSpec:
    content, warnings = read_config(path)
    if not isinstance(content, LocatedObject):
        raise InputError(f"{path} is not a model config.", 'It should read like {"dim_model": 4096, ...}.')
    # Some Hugging Face configs share keys with FM9G's, such as dim_head.
    if is_fm9g_config(content) and (content.get("model_type") in (None, "fm9g") or "dim_model" in content):
        fm9g, more_warnings = read_fm9g_config(content)
        return ModelSpec(str(path), fm9g.to_hugging_face(), fm9g, (*warnings, *more_warnings))
    if not isinstance(content.get("model_type"), str):
        raise InputError(
            f"{path} has neither FM9G's dim_model nor Hugging Face's model_type.",
            'For a Hugging Face config add one such as "model_type": "llama".',
        )
    config = plain(content)
    for key in SIZE_KEYS:
        size = config.get(key)
        is_valid = size is None or isinstance(size, list) or (isinstance(size, int) and size >= 1)
        if not is_valid:
            raise InputError(f"{key} cannot be {size!r} ({content.where(key)}).", "It takes a whole number above 0.")
    # The export of an FM9G model keeps its first config under this key.
    origin = content.get("fm9g")
    exported = read_fm9g_config(origin)[0] if isinstance(origin, LocatedObject) else None
    return ModelSpec(str(path), config, exported, tuple(warnings))


def brings_own_config(pretrained: str) -> bool:
    """Whether `pretrained_model` is a Hugging Face model or an adapter of one, rather than bare FM9G weights."""
    path = Path(os.path.expanduser(pretrained))
    if pretrained and os.path.isdir(path):
        has_config = any(os.path.lexists(path / name) for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME))
        return has_config and not fm9g_files(path)
    return bool(pretrained) and is_hub_name(pretrained)
