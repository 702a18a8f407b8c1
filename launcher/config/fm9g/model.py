"""FM9G's model config, and its translation into the Hugging Face config that has the same maths."""

import math
from typing import Literal

from pydantic import Field

from launcher.config.fields import SettingsGroup, specs_of
from launcher.config.keys import match_key
from launcher.config.loose_json import LocatedObject
from launcher.config.reader import read_section
from launcher.errors import InputError
from launcher.storage import JsonObject

# In real files, and never read by the old trainer either; or overwritten there by a flag.
WITHOUT_EFFECT = """
    half half_type use_flash_attn flash_attn_mask_shape qk_norm ffn_gated model_type architectures max_length
    ori_max_length use_checkpoint transformers_version tp pose_prob pose_scaling_factor rope_scaling_type
    rope_scaling_factor orig_max_length
"""


class Fm9gConfig(SettingsGroup):
    """The keys of an FM9G model config, with the old trainer's defaults."""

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

    def to_hugging_face(self) -> JsonObject:
        """The config of the Llama, or with muP the Granite, that has the same maths."""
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


def is_fm9g_config(content: LocatedObject) -> bool:
    return any(match_key(key, ("dim_model", "dim_ff", "dim_head", "activate_fn")) for key in content)


def read_fm9g_config(content: LocatedObject) -> tuple[Fm9gConfig, list[str]]:
    """The config, and warnings about it."""
    if "_dtype" in content:  # As old checkpoints spell it.
        content["dtype"] = str(content.pop("_dtype")).removeprefix("torch.")
    section = read_section(FM9G_SPECS, content, extras=WITHOUT_EFFECT.split())
    model = Fm9gConfig.from_values(section.values)
    if model.kv_heads < 1 or model.num_heads % model.kv_heads:
        raise InputError(
            f"{content.path}: num_heads {model.num_heads} is not a multiple of num_kv_heads {model.kv_heads}.",
            "Set num_kv_heads, which is 32 if omitted; -1 means num_heads.",
        )
    if model.dim_head % 2:
        raise InputError(f"dim_head cannot be {model.dim_head} ({section.where['dim_head']}).", "RoPE needs it even.")
    # No layer lies below a model config, and the default that stands in for the gap makes another model.
    empty = [
        f"{content.where(written)}: {key} has no value, so it is FM9G's default, {getattr(model, key)}."
        for written, raw in content.items()
        if raw in (None, "") and (key := match_key(written, FM9G_SPECS)) and key not in section.values
    ]
    return model, [*section.warnings, *empty]
