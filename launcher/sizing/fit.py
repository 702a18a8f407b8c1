"""Whether a job fits a GPU, what it will cost, and the cheapest changes that would make it fit."""

import itertools
import math
from collections.abc import Iterator

from launcher.config.model import ModelSpec
from launcher.config.parallel import BatchLayout
from launcher.config.training import TrainSettings
from launcher.hardware.gpu_specs import Card
from launcher.sizing.memory import CHECKPOINT_BYTES, Setup, estimate
from launcher.sizing.policy import resolve_offload, resolve_precision
from launcher.sizing.shape import Shape, shape_of
from launcher.storage import Json
from launcher.units import GIB

DISK_BYTES_PER_S_A_NODE = 10**9
# Rough shares of speed lost, used only to put the suggestions in order.
COSTS = {
    "batch_size": 0.02,
    "replicas": 0.05,
    "tp_size": 0.12,
    "use_checkpoint": 0.25,
    "offload": 0.7,
    "nnodes": 1.0,
}


def setup_for(train: TrainSettings, model: ModelSpec, layout: BatchLayout, card: Card | None) -> Setup | None:
    """`card` is None for a CPU. None for a model that cannot be judged."""
    shape = shape_of(model.config)
    return _setup(shape, train, layout, resolve_precision(train, model, card is not None), card) if shape else None


def _setup(shape: Shape, train: TrainSettings, layout: BatchLayout, precision: str, card: Card | None) -> Setup:
    per_rank = shape.parameters * train.replicas / (layout.data_ranks * train.tp_size)
    offload = resolve_offload(train, per_rank, card.memory_gib * GIB if card else None)
    return Setup(shape, train, layout, precision, offload, card is not None)


def fits(setup: Setup, card: Card) -> bool:
    return estimate(setup).total <= card.memory_gib * GIB


def suggestions(setup: Setup, card: Card, nnodes: int, limit: int = 3) -> list[Json]:
    """Changes at the same global batch, the cheapest first; none of them merely adds to another."""
    found: list[Json] = []
    for _, changes, changed in sorted(_alternatives(setup, card, nnodes), key=lambda one: one[0]):
        if (
            len(found) < limit
            and not any(one["changes"].keys() <= changes.keys() for one in found)
            and fits(changed, card)
        ):
            flags = changes | {
                "grad_accum": changed.layout.grad_accum,
                "global_batch_size": changed.layout.rows,
            }
            if changed.layout == setup.layout:
                flags = changes
            text = " ".join(f"--{key} {value}" for key, value in flags.items())
            found.append(
                {
                    "flags": text,
                    "changes": changes,
                    "memory_gib": estimate(changed).total / GIB,
                    "offload": changed.offload,
                }
            )
    return found


def _alternatives(setup: Setup, card: Card, nnodes: int) -> Iterator[tuple[float, Json, Setup]]:
    train, shape, rows, per_node = setup.train, setup.shape, setup.layout.rows, setup.ranks // nnodes
    now = {"batch_size": setup.layout.batch_size, "nnodes": nnodes, "offload": setup.offload} | {
        key: getattr(train, key) for key in ("replicas", "tp_size", "use_checkpoint")
    }
    sizes = [size for size in range(1, setup.layout.batch_size + 1) if rows % size == 0]
    splits = [tp for tp in range(1, per_node + 1) if not (per_node % tp or shape.kv_heads % tp or shape.ffn % tp)]
    choices = {
        "batch_size": sizes,
        "nnodes": [nnodes * 2**doublings for doublings in range(6)],
        "offload": {setup.offload, True},
        "replicas": {train.replicas, 1},
        "tp_size": {train.tp_size, *splits},
        "use_checkpoint": {train.use_checkpoint, True},
    }
    for values in itertools.product(*choices.values()):
        option: Json = dict(zip(choices, values, strict=True))
        ranks, rest = divmod(option["nnodes"] * per_node, option["tp_size"])
        if rest or ranks % option["replicas"] or rows % (ranks * option["batch_size"]):
            continue
        changes = {key: value for key, value in option.items() if value != now[key]}
        layout = BatchLayout(ranks, option["batch_size"], rows // (ranks * option["batch_size"]))
        changed = train.model_copy(update={key: value for key, value in changes.items() if key != "nnodes"})
        doublings = {key: abs(math.log2(option[key] / now[key])) for key in ("batch_size", "tp_size", "nnodes")}
        cost = sum(COSTS[key] * doublings.get(key, 1) for key in changes)
        after = _setup(shape, changed, layout, setup.precision, card)
        yield cost + COSTS["offload"] * (after.offload and "offload" not in changes), changes, after


def disk_bytes(setup: Setup, steps: int | None) -> tuple[int, int | None]:
    """One checkpoint; and the most that the run holds at once, if its length is known."""
    train, parameters = setup.train, setup.shape.parameters
    one = CHECKPOINT_BYTES * parameters
    counts = [-(-steps // train.save_iters)] if steps else []
    counts += [train.save_total_limit + 1] if train.save_total_limit else []
    final = parameters * (4 if setup.precision == "fp32" else 2)
    return one, 0 if not train.save else min(counts) * one + final if counts else None


def forecast(setup: Setup, card: Card, nnodes: int, mfu: float, node_mtbf_days: float) -> Json:
    train, memory = setup.train, estimate(setup)
    steps = None if train.epochs else train.train_iters
    per_update = setup.layout.rows * train.max_length
    checkpoint, disk = disk_bytes(setup, steps)
    flops = per_update * setup.shape.flops_per_token(train.max_length)
    update_s = flops / (setup.ranks * card.tflops * 1e12 * mfu) if card.tflops else None
    hours = steps * update_s / 3600 if steps and update_s else None
    # Young's rule: saving and repeating cost the same at the root of 2 x a save's time x the time between failures.
    save_s = checkpoint / (nnodes * DISK_BYTES_PER_S_A_NODE) / (10 if train.async_save else 1)
    interval_s = math.sqrt(2 * save_s * node_mtbf_days * 86400 / nnodes)
    return {
        "parameters": setup.shape.parameters,
        "gpu": {"name": card.name, "memory_gib": card.memory_gib, "count": setup.ranks},
        "precision": setup.precision,
        "offload": setup.offload,
        "memory_gib": {
            name: size / GIB
            for name, size in {**memory.parts, "overhead": memory.overhead, "total": memory.total}.items()
        },
        "memory_range_gib": [size / GIB for size in memory.range],
        "fits": fits(setup, card),
        "suggestions": [] if fits(setup, card) else suggestions(setup, card, nnodes),
        "host_memory_gib": setup.host_bytes * setup.ranks / nnodes / GIB,
        "checkpoint_gib": checkpoint / GIB,
        "disk_gib": None if disk is None else disk / GIB,
        "global_batch_size": setup.layout.rows,
        "tokens_per_update": per_update,
        "tokens": steps and steps * per_update,
        "mfu": mfu,
        "tokens_per_s": update_s and per_update / update_s,
        "hours": hours,
        "gpu_hours": hours and hours * setup.ranks,
        "node_mtbf_days": node_mtbf_days,
        "save_interval_s": interval_s,
        "save_iters": update_s and max(1, round(interval_s / update_s)),
    }
