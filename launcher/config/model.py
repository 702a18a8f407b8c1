"""Model configs. An FM9G one is translated into the Hugging Face config that has the same maths."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from launcher.config.fields import Frozen, specs_of
from launcher.config.locate import is_hub_name
from launcher.config.loose_json import Object, plain, read_config
from launcher.config.reader import read_section
from launcher.config.settings import build
from launcher.config.training import TrainSettings
from launcher.config.values import match_key
from launcher.errors import InputError
from launcher.storage import Json

CAUSAL_ONLY = "The bundled entry point trains causal language models. For others, run your script with --entry."
PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
# In real files, and never read by the old trainer either; or overwritten there by a flag.
WITHOUT_EFFECT = """
    half half_type use_flash_attn flash_attn_mask_shape qk_norm ffn_gated model_type architectures max_length
    ori_max_length use_checkpoint transformers_version tp pose_prob pose_scaling_factor rope_scaling_type
    rope_scaling_factor orig_max_length
"""
SHAPE_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "attention_bias", "tie_word_embeddings"),
    *("n_embd", "n_layer", "n_head", "n_positions"),
)


class Fm9gConfig(Frozen):
    vocab_size: int = Field(122753, ge=1)
    dim_model: int = Field(4096, ge=1)
    dim_ff: int = Field(11008, ge=1)
    dim_head: int = Field(128, ge=2)
    num_layers: int = Field(32, ge=1, le=10_000)
    num_heads: int = Field(32, ge=1)
    num_kv_heads: int = Field(32, ge=-1)
    scale: bool = False
    scale_emb: float = Field(1, gt=0)
    scale_depth: float = -1
    dim_model_base: int = Field(256, ge=1)
    tie_lm_head: bool = False
    qkv_bias: bool = False
    eps: float = Field(1e-5, gt=0)
    base: float = Field(10000, gt=0)
    init_std: float = Field(0.02, gt=0)
    activate_fn: Literal["silu", "gelu"] = "silu"
    dropout_p: float = Field(0, ge=0, lt=1)
    dtype: Literal["bf16", "fp16", "fp32", "bfloat16", "float16", "float32"] = "bf16"

    @property
    def kv_heads(self) -> int:
        return self.num_heads if self.num_kv_heads == -1 else self.num_kv_heads

    @property
    def width_factor(self) -> float:
        """muP's w: it divides the logits, and the rate and variance of the block matrices."""
        return self.dim_model / self.dim_model_base if self.scale else 1.0

    @property
    def embedding_factor(self) -> float:
        return float(self.scale_emb) if self.scale else 1.0

    @property
    def residual_factor(self) -> float:
        return self.scale_depth / math.sqrt(self.num_layers) if self.scale_depth > 0 else 1.0

    def to_hugging_face(self) -> Json:
        config = {
            "model_type": "llama",
            "vocab_size": self.vocab_size,
            "hidden_size": self.dim_model,
            "intermediate_size": self.dim_ff,
            "head_dim": self.dim_head,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.kv_heads,
            "hidden_act": self.activate_fn,
            "rms_norm_eps": self.eps,
            "rope_parameters": {"rope_type": "default", "rope_theta": float(self.base)},
            "attention_bias": self.qkv_bias,
            "attention_dropout": float(self.dropout_p),
            "tie_word_embeddings": self.tie_lm_head,
            # So that a model trained on from the export keeps its muP rates, dropout and frozen bias.
            "fm9g": dict(self),
        }
        factors = (self.width_factor, self.embedding_factor, self.residual_factor)
        if factors == (1, 1, 1) and self.dim_model % self.num_heads == 0:
            return config
        return config | {
            "model_type": "granite",
            "logits_scaling": self.width_factor,
            "embedding_multiplier": self.embedding_factor,
            "residual_multiplier": self.residual_factor,
            "attention_multiplier": self.dim_head**-0.5,
        }


FM9G_SPECS = specs_of(Fm9gConfig)


@dataclass(frozen=True)
class ModelSpec:
    name: str
    """The file or hub name that it came from."""
    config: Json
    """In Hugging Face's terms. Empty for a hub name whose config is not on this machine yet."""
    fm9g: Fm9gConfig | None = None
    warnings: tuple[str, ...] = ()

    @property
    def text_config(self) -> Json:
        return self.config.get("text_config") or self.config

    @property
    def vocab_size(self) -> int | None:
        return self.text_config.get("vocab_size")

    @property
    def gpu_precision(self) -> str:
        named = self.fm9g.dtype if self.fm9g else self.config.get("dtype") or self.config.get("torch_dtype")
        return PRECISIONS.get(str(named), named or "bf16")


def read_model_config(path: Path) -> ModelSpec:
    content = read_config(path)
    if not isinstance(content, Object):
        raise InputError(f"{path} is not a model config.", 'It should read like {"dim_model": 4096, ...}.')
    if any(match_key(key, ("dim_model", "dim_ff", "dim_head", "activate_fn")) for key in content):
        return _read_fm9g(path, content)
    if not isinstance(content.get("model_type"), str):
        raise InputError(
            f"{path} has neither FM9G's dim_model nor Hugging Face's model_type.",
            'For a Hugging Face config add one such as "model_type": "llama".',
        )
    for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
        size = plain(content.get(key, 1))
        if not isinstance(size, list) and size is not None and (not isinstance(size, int) or size < 1):
            raise InputError(f"{key} cannot be {size!r} ({content.where(key)}).", "It takes a whole number above 0.")
    config = plain(content)
    return ModelSpec(str(path), config, build(Fm9gConfig, config["fm9g"]) if "fm9g" in config else None)


def _read_fm9g(path: Path, content: Object) -> ModelSpec:
    if "_dtype" in content:  # As old checkpoints spell it.
        content["dtype"] = str(content.pop("_dtype")).removeprefix("torch.")
    section = read_section(FM9G_SPECS, content, extras=WITHOUT_EFFECT.split())
    model = build(Fm9gConfig, section.values)
    if model.kv_heads < 1 or model.num_heads % model.kv_heads:
        raise InputError(
            f"{path}: num_heads {model.num_heads} is not a multiple of num_kv_heads {model.kv_heads}.",
            "Set num_kv_heads, which is 32 if omitted; -1 means num_heads.",
        )
    if model.dim_head % 2:
        raise InputError(f"dim_head cannot be {model.dim_head} ({section.where['dim_head']}).", "RoPE needs it even.")
    return ModelSpec(str(path), model.to_hugging_face(), model, tuple(section.warnings))


def check_same_shape(stored: Json, config: Json, checkpoint: Path) -> None:
    """Both are Hugging Face configs."""
    shared = [key for key in SHAPE_KEYS if stored.get(key) is not None and config.get(key) is not None]
    if changed := [f"{key} {stored[key]} -> {config[key]}" for key in shared if stored[key] != config[key]]:
        raise InputError(
            f"The model's shape differs from that of {checkpoint}: {', '.join(changed)}.",
            "Restore the model config; or start anew, with another --model_unique or --resume never.",
        )


def brings_own_config(pretrained: str) -> bool:
    """Whether `pretrained_model` is a Hugging Face model, rather than bare FM9G weights."""
    path = Path(pretrained)
    if os.path.isdir(path):
        return (path / "config.json").is_file() and not any(path.glob("*.pt"))
    return bool(pretrained) and is_hub_name(pretrained)


def load_model_spec(train: TrainSettings) -> ModelSpec:
    """`train.model_config_` is a config file, a folder with a config.json, or a hub name."""
    name = train.model_config_
    path = Path(name, "config.json") if os.path.isdir(name) else Path(name)
    if not os.path.exists(path) and is_hub_name(name):
        cached = cached_hub_file(name, "config.json")
        if not cached:
            return ModelSpec(name, {})
        path = cached
    spec = replace(read_model_config(path), name=name)
    if spec.config.get("is_encoder_decoder") or spec.config.get("model_type") in ("t5", "mt5", "bart"):
        raise InputError(f"{name} is an encoder-decoder model.", CAUSAL_ONLY)
    return spec


def cached_hub_file(repo: str, name: str) -> Path | None:
    """A file in Hugging Face's cache, found without the library, whose import takes too long."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    root = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    folder = root / f"models--{repo.replace('/', '--')}"
    try:
        path = folder / "snapshots" / (folder / "refs/main").read_text().strip() / name
    except OSError:
        return None
    return path if path.is_file() else None
