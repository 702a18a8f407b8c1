"""The cheapest changes that would make a job fit."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher.config.parallel import BatchLayout, ParallelDims, divisors
from launcher.config.training import ParallelSettings
from launcher.errors import InputError
from launcher.hardware.gpu_specs import GpuSpec
from launcher.sizing.fit import as_chosen, fits
from launcher.sizing.memory import estimate_memory
from launcher.sizing.policy import resolve_offload
from launcher.sizing.speed import leanest_choices
from launcher.sizing.splits import Split, splits_of
from launcher.sizing.workload import Workload
from launcher.storage import Record
from launcher.units import GIB

MOST_NODE_DOUBLINGS = 5
# Rough shares of speed lost, used only to put the suggestions in order. These count per doubling.
COST_PER_DOUBLING = {"batch_size": 0.02, "ep_size": 0.04, "cp_size": 0.06, "tp_size": 0.12, "nnodes": 1.0}
COST_PER_CHANGE = {"replicas": 0.05, "use_checkpoint": 0.25, "offload": 0.7}


class Suggestion(Record):
    """A way to make a job fit at the same global batch."""

    flags: str
    """Ready to paste."""
    changes: dict[str, bool | int]
    memory_gib: float
    offload: bool


@dataclass(frozen=True)
class _Choice:
    """The settings that a suggestion may change."""

    batch_size: int
    nnodes: int
    offload: bool
    replicas: int
    tp_size: int
    use_checkpoint: bool
    cp_size: int
    ep_size: int


def suggestions(work: Workload, gpu: GpuSpec, nnodes: int, limit: int = 3) -> list[Suggestion]:
    """Changes that fit at the same global batch, the cheapest first; none of them merely adds to another."""
    ranks_per_node = work.dims.world_size // nnodes
    now = _Choice(
        batch_size=work.layout.batch_size,
        nnodes=nnodes,
        offload=work.offload,
        replicas=work.dims.dp_replicate,
        tp_size=work.dims.tp,
        use_checkpoint=work.parallel.recomputation != "none",
        cp_size=work.dims.cp,
        ep_size=work.dims.ep,
    )
    alternatives = [
        (*_cost_and_changes(now, one, work, gpu, ranks_per_node), one) for one in _choices(now, work, ranks_per_node)
    ]
    found: list[Suggestion] = []
    for _, changes, choice in sorted(alternatives, key=lambda one: one[0]):
        if len(found) == limit:
            break
        if any(one.changes.keys() <= changes.keys() for one in found):
            continue
        changed = _changed(work, changes, choice, gpu, ranks_per_node)
        if not changed or not fits(changed, gpu):
            continue
        flags, layout = dict(changes), changed.layout
        if layout != work.layout:
            flags.update(grad_accum=layout.grad_accum, global_batch_size=layout.global_batch_size)
        found.append(
            Suggestion(
                flags=" ".join(f"--{key} {value}" for key, value in flags.items()),
                changes=changes,
                memory_gib=estimate_memory(as_chosen(changed, gpu)).total / GIB,
                offload=changed.offload,
            )
        )
    return found


def _choices(now: _Choice, work: Workload, ranks_per_node: int) -> Iterator[_Choice]:
    rows = work.layout.global_batch_size
    batch_sizes = [size for size in divisors(rows) if size <= now.batch_size]
    for nnodes in (now.nnodes * 2**doublings for doublings in range(MOST_NODE_DOUBLINGS + 1)):
        ranks = nnodes * ranks_per_node
        # More of a split spares memory, and experts spare the most within a node or over all of them.
        splits = [one for one in splits_of(work, ranks, ranks_per_node) if one.cp_size >= now.cp_size]
        ep_sizes = {one.ep_size for one in splits}
        wanted = {
            now.ep_size,
            max(ep_sizes, default=1),
            max((one for one in ep_sizes if one <= ranks_per_node), default=1),
        }
        splits = [Split(now.tp_size, now.cp_size, now.ep_size), *(one for one in splits if one.ep_size in wanted)]
        for batch_size, offload, replicas, split, use_checkpoint in itertools.product(
            batch_sizes, {now.offload, True}, {now.replicas, 1}, dict.fromkeys(splits), {now.use_checkpoint, True}
        ):
            tp_size, cp_size, ep_size = split.tp_size, split.cp_size, split.ep_size
            if rows % (ranks // (tp_size * cp_size) * batch_size) == 0:
                yield _Choice(batch_size, nnodes, offload, replicas, tp_size, use_checkpoint, cp_size, ep_size)


def _cost_and_changes(
    now: _Choice, choice: _Choice, work: Workload, gpu: GpuSpec, ranks_per_node: int
) -> tuple[float, dict[str, bool | int]]:
    before = vars(now)
    changes = {key: value for key, value in vars(choice).items() if value != before[key]}
    cost = sum(_cost_of_change(key, before[key], value) for key, value in changes.items())
    shards = ParallelDims(dp_shard=max(1, choice.nnodes * ranks_per_node // choice.replicas))
    if "offload" not in changes and resolve_offload(work.parallel, work.state_bytes, shards, gpu.memory_bytes):
        cost += COST_PER_CHANGE["offload"]
    return cost, changes


def _changed(
    work: Workload, changes: dict[str, bool | int], choice: _Choice, gpu: GpuSpec, ranks_per_node: int
) -> Workload | None:
    """With the leanest choices for speed. None if the sizes do not divide each other."""
    parallel = work.parallel.model_copy(
        update={key: changes[key] for key in changes.keys() & ParallelSettings.model_fields}
    )
    try:
        dims = ParallelDims.of(parallel, choice.nnodes * ranks_per_node)
    except InputError:
        return None
    return replace(
        work,
        dims=dims,
        layout=BatchLayout(dims.dp, choice.batch_size, work.layout.global_batch_size // dims.dp // choice.batch_size),
        parallel=parallel,
        offload=resolve_offload(parallel, work.state_bytes, dims, gpu.memory_bytes),
        speed=leanest_choices(parallel, work.shape.layers, work.shape.vocabulary, True, work.speed.compile),
    )


def _cost_of_change(key: str, before: int, after: int) -> float:
    if key in COST_PER_DOUBLING:
        return COST_PER_DOUBLING[key] * abs(math.log2(after / before))
    return COST_PER_CHANGE[key]
