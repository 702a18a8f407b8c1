"""How one model config differs from another. Both are in Hugging Face's terms."""

from collections.abc import Iterable
from pathlib import Path

from launcher.config.model import SIZE_KEYS
from launcher.errors import InputError
from launcher.storage import JsonObject

SHAPE_KEYS = (
    "model_type",
    *SIZE_KEYS,
    "head_dim",
    "num_key_value_heads",
    "attention_bias",
    "tie_word_embeddings",
    # GPT-2's names.
    "n_embd",
    "n_layer",
    "n_head",
    "n_positions",
    # T5's and BART's.
    "d_model",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
)
# These do not change what a model computes.
WITHOUT_MATHS = ("_", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache", "fm9g")


def changed_maths(before: JsonObject, now: JsonObject, keys: Iterable[str]) -> list[str]:
    """A line such as `rope_theta 10000 -> 500000` for each of `keys` that matters and has changed."""

    def text(config: JsonObject, key: str) -> str:
        return "unset" if config.get(key) is None else str(config[key])

    matter = [key for key in keys if not key.startswith(WITHOUT_MATHS) and not key.endswith("_token_id")]
    return [f"{key} {text(before, key)} -> {text(now, key)}" for key in matter if before.get(key) != now.get(key)]


def changed_shape(before: JsonObject, now: JsonObject) -> list[str]:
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
