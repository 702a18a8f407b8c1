"""Whether a checkpoint's tensors fit a model, as far as their Hugging Face configs tell."""

from pathlib import Path

from launcher.config.model import SIZE_KEYS
from launcher.config.model_changes import changed_maths
from launcher.config.splitting import EXPERT_COUNT_KEYS
from launcher.errors import InputError
from launcher.sizing.shape import shape_of
from launcher.storage import JsonObject

SHAPE_KEYS = (
    "model_type",
    *SIZE_KEYS,
    "head_dim",
    "num_key_value_heads",
    "attention_bias",
    "mlp_bias",
    "tie_word_embeddings",
    *EXPERT_COUNT_KEYS,
    "moe_intermediate_size",
    # GPT-2's names.
    "n_embd",
    "n_layer",
    "n_head",
    "n_inner",
    "n_positions",
    # T5's and BART's.
    "d_model",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
)


def changed_shape(before: JsonObject, now: JsonObject) -> list[str]:
    before, now = _with_defaults(before), _with_defaults(now)
    shared = [key for key in SHAPE_KEYS if before.get(key) is not None and now.get(key) is not None]
    return changed_maths(before, now, shared)


def check_same_shape(stored: JsonObject, config: JsonObject, checkpoint: Path) -> None:
    """Raises InputError if a checkpoint's tensors cannot fit the model."""
    changed = changed_shape(stored, config)
    if changed:
        raise InputError(
            f"The model's shape differs from that of {checkpoint}: {', '.join(changed)}.",
            "Restore the model config; or start anew, with another --model_unique or --resume never.",
        )


def _with_defaults(config: JsonObject) -> JsonObject:
    """What a known family assumes where its config is silent. Of any other, such a key cannot be compared."""
    shape = shape_of(config)
    if not shape:
        return config
    known = {"num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim, "tie_word_embeddings": shape.tied}
    return {"attention_bias": False, "mlp_bias": False} | config | known
