"""How one model config differs from another. Both are in Hugging Face's terms."""

from collections.abc import Iterable

from launcher.storage import JsonObject

# These do not change what a model computes.
WITHOUT_MATHS = ("_", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache", "fm9g")


def changed_maths(before: JsonObject, now: JsonObject, keys: Iterable[str]) -> list[str]:
    """A line such as `rope_theta 10000 -> 500000` for each of `keys` that matters and has changed."""

    def text(config: JsonObject, key: str) -> str:
        return "unset" if config.get(key) is None else str(config[key])

    matter = [key for key in keys if not key.startswith(WITHOUT_MATHS) and not key.endswith("_token_id")]
    return [f"{key} {text(before, key)} -> {text(now, key)}" for key in matter if before.get(key) != now.get(key)]
