"""Whether tp_size, cp_size and ep_size suit a model, as far as its config tells. It needs no torch."""

import math
from collections.abc import Mapping

from launcher.config.parallel import divisors, listed
from launcher.config.training import ParallelSettings
from launcher.errors import InputError

Config = Mapping[str, object]
"""Hugging Face's, of the part for text."""

SPLIT_BY_TP = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "shared_expert_intermediate_size")
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
ROPE_BY_LENGTH = ("dynamic", "longrope")
"""These choose their frequencies by the highest position that the model is given."""


def check_split(config: Config, parallel: ParallelSettings, world_size: int, max_length: int) -> None:
    """Raises InputError, with the sizes that would suit both the model and `world_size`."""
    tp, cp, ep = parallel.tp_size, parallel.cp_size, parallel.ep_size
    counts = {key: count for key in SPLIT_BY_TP if isinstance(count := config.get(key), int)}
    for key, count in counts.items():
        _check("tp_size", tp, count, f"the model's {key}, {count}", math.gcd(world_size, *counts.values()))
    if "num_attention_heads" in counts:
        heads = counts["num_attention_heads"] // tp
        what = f"the {heads} heads that tp_size {tp} leaves a rank" if tp > 1 else f"the model's {heads} heads"
        _check("cp_size", cp, heads, what, math.gcd(heads, max(1, world_size // tp)))
    rope = rope_by_length(config, max_length)
    if cp > 1 and rope:
        problem = f"cp_size does not go with {rope}: each rank would scale it otherwise."
        raise InputError(problem, "Use --tp_size instead, or a rope_type that is fixed, such as yarn.")
    experts = next(filter(None, map(config.get, EXPERT_COUNT_KEYS)), None)
    if isinstance(experts, int):
        shards = world_size if parallel.replicas == "auto" else max(1, world_size // parallel.replicas)
        _check("ep_size", ep, experts, f"the model's {experts} experts", math.gcd(experts, shards))
    if ep > 1 and (parallel.compile is True or parallel.float8):
        key = "float8" if parallel.float8 else "compile"
        raise InputError(
            f"{key} does not go with ep_size: a rank's number of tokens changes in each layer.", "Leave it off."
        )


def counts_to_divide(config: Config, tp_size: int) -> dict[str, int]:
    """For `ParallelDims.of`."""
    by_tp = [count for key in SPLIT_BY_TP if isinstance(count := config.get(key), int)]
    heads, experts = config.get("num_attention_heads"), next(filter(None, map(config.get, EXPERT_COUNT_KEYS)), None)
    counts = {
        "tp_size": math.gcd(*by_tp),
        "cp_size": heads // tp_size if isinstance(heads, int) else 0,
        "ep_size": experts,
    }
    return {key: count for key, count in counts.items() if count and isinstance(count, int)}


def _check(key: str, size: int, count: int, what: str, largest: int) -> None:
    if count % size:
        raise InputError(
            f"{key} {size} does not divide {what}.", f"These suit the model and the ranks: {listed(divisors(largest))}."
        )


def rope_by_length(config: Config, max_length: int) -> str | None:
    """In words, if the model's RoPE would depend on which of a row's positions a rank has."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if not isinstance(rope, dict):
        return None
    for one in [rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))]:
        kind, key = one.get("rope_type", one.get("type")), "original_max_position_embeddings"
        original = one.get(key, config.get(key)) if kind == "longrope" else None
        limit = original or config.get("max_position_embeddings")
        if kind in ROPE_BY_LENGTH and isinstance(limit, int) and max_length > limit:
            return f"{kind} RoPE beyond {limit} tokens"
    return None


def no_experts(ep_size: int) -> InputError:
    return InputError(f"ep_size {ep_size} needs a mixture of experts, and this model is dense.", "Pass --ep_size 1.")
