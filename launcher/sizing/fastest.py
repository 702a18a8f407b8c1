"""The quickest layout that fits."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

from launcher.config.parallel import BatchLayout, ParallelDims, divisors
from launcher.hardware.gpu_specs import GpuSpec
from launcher.sizing.fit import as_chosen, fits, fits_surely
from launcher.sizing.policy import resolve_offload
from launcher.sizing.speed import leanest_choices
from launcher.sizing.splits import splits_of
from launcher.sizing.step_time import step_seconds
from launcher.sizing.workload import Workload


def fastest_layout(work: Workload, gpu: GpuSpec, ranks_per_node: int) -> Workload | None:
    """On the same GPUs and at the same global batch. One that fits only narrowly is the last resort; else None."""
    layouts = list(_layouts(work, gpu, ranks_per_node))
    return _fastest_of(layouts, fits_surely, gpu, ranks_per_node) or _fastest_of(layouts, fits, gpu, ranks_per_node)


def _fastest_of(
    layouts: list[Workload], has_room: Callable[[Workload, GpuSpec], bool], gpu: GpuSpec, ranks_per_node: int
) -> Workload | None:
    def seconds(one: Workload) -> float:
        return step_seconds(one, gpu, ranks_per_node)

    def least_seconds(one: Workload) -> float:
        """With the largest micro-batch, and as if memory had no end."""
        layout = BatchLayout(one.dims.dp, one.layout.grad_accum, grad_accum=1)
        return seconds(replace(one, layout=layout, speed=one.speed.changed(recomputed_blocks=0, keeps_weights=True)))

    best, best_seconds = None, float("inf")
    # Thousands of ranks have thousands of layouts. Few need their memory worked out.
    for bound, leanest in sorted(zip(map(least_seconds, layouts), layouts, strict=True), key=lambda pair: pair[0]):
        if bound >= best_seconds:
            break
        for batch_size in divisors(leanest.layout.grad_accum):
            one = replace(
                leanest, layout=BatchLayout(leanest.dims.dp, batch_size, leanest.layout.grad_accum // batch_size)
            )
            if not has_room(one, gpu):
                break
            one = as_chosen(one, gpu)
            if seconds(one) < best_seconds:
                best, best_seconds = one, seconds(one)
    return best


def flags_for(best: Workload, work: Workload, gpu: GpuSpec) -> str:
    """What turns `work` into `best`."""
    flags: dict[str, object] = {"tp_size": best.dims.tp}
    if best.dims.cp > 1 or work.dims.cp > 1:
        flags["cp_size"] = best.dims.cp
    if work.shape.experts:
        flags["ep_size"] = best.dims.ep
    flags |= {
        "replicas": best.dims.dp_replicate,
        "batch_size": best.layout.batch_size,
        "grad_accum": best.layout.grad_accum,
        "global_batch_size": best.layout.global_batch_size,
    }
    if work.parallel.recomputation != "auto":
        flags["use_checkpoint"] = "auto"
    if best.offload != resolve_offload(work.parallel, work.state_bytes, best.dims, gpu.memory_bytes):
        flags["offload"] = best.offload
    return " ".join(f"--{key} {value}" for key, value in flags.items())


def _layouts(work: Workload, gpu: GpuSpec, ranks_per_node: int) -> Iterator[Workload]:
    """With one row at a time, and the leanest choices for speed."""
    ranks, rows, shape = work.dims.world_size, work.layout.global_batch_size, work.shape
    automatic = work.parallel.model_copy(update={"use_checkpoint": "auto"})
    speed = leanest_choices(automatic, shape.layers, shape.vocabulary, True, work.speed.compile)
    for split in splits_of(work, ranks, ranks_per_node):
        tp, cp, ep = split.tp_size, split.cp_size, split.ep_size
        dp = ranks // (tp * cp)
        if rows % dp:
            continue
        for replicas, offload in itertools.product(divisors(ranks // tp), (False, True)):
            # Offloading is for want of memory, of which replicas take more.
            is_too_large = replicas > 1 and (offload or work.state_bytes * replicas / ranks > gpu.memory_bytes)
            if is_too_large or ranks // replicas % ep:
                continue
            yield replace(
                work,
                dims=ParallelDims(replicas, ranks // tp // replicas, tp, cp, ep),
                layout=BatchLayout(dp, 1, rows // dp),
                parallel=automatic.model_copy(update=asdict(split) | {"replicas": replicas}),
                offload=offload,
                speed=speed,
            )
