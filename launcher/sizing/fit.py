"""Whether a job fits a GPU, and the cheapest changes that would make it fit."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from launcher.config.job import TrainJob
from launcher.config.lora import ChosenLayers, choose_layers
from launcher.config.model import ModelSpec
from launcher.config.parallel import BatchLayout, ParallelDims
from launcher.config.training import BatchSettings, ParallelSettings, Precision
from launcher.errors import InputError
from launcher.hardware.gpu_specs import GpuSpec
from launcher.sizing.encoder_decoder import EncoderDecoderShape, encoder_decoder_shape
from launcher.sizing.lora import LoraShape
from launcher.sizing.memory import estimate_memory
from launcher.sizing.policy import resolve_offload, resolve_precision
from launcher.sizing.shape import Shape, shape_of
from launcher.sizing.speed import compiling_pays, leanest_choices, quickest_that_fit, why_not_compile
from launcher.sizing.workload import Workload
from launcher.storage import Record
from launcher.units import GIB

MOST_NODE_DOUBLINGS = 5
USUAL_TFLOPS = 300
"""Assumed of a GPU that is known only by its memory."""
# Rough shares of speed lost, used only to put the suggestions in order. The first three count per doubling.
COST_PER_DOUBLING = {"batch_size": 0.02, "tp_size": 0.12, "nnodes": 1.0}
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


@dataclass(frozen=True)
class _Alternative:
    cost: float
    changes: dict[str, bool | int]
    work: Workload


def known_shape(model: ModelSpec, batch: BatchSettings) -> Shape | None:
    if model.is_encoder_decoder:
        return encoder_decoder_shape(model.config, batch.max_length, batch.target_length)
    return shape_of(model.config)


def leanest_workload(
    shape: Shape,
    job: TrainJob,
    layers: ChosenLayers | None,
    dims: ParallelDims,
    layout: BatchLayout,
    precision: Precision,
    on_gpu: bool,
) -> Workload:
    """Neither offloaded nor compiled. `layers` are a LoRA's."""
    lora = job.lora
    return Workload(
        shape=shape,
        dims=dims,
        layout=layout,
        max_length=job.batch.max_length,
        parallel=job.parallel,
        precision=precision,
        offload=False,
        speed=leanest_choices(job.parallel, shape.layers, shape.vocabulary, on_gpu, compile=False),
        on_gpu=on_gpu,
        optimizer=job.optimizer.optimizer,
        lora=LoraShape.of(shape, layers, lora.lora_r, lora.lora_dropout) if layers and lora.lora_r else None,
    )


def workload_of(
    model: ModelSpec, job: TrainJob, dims: ParallelDims, layout: BatchLayout, gpu: GpuSpec | None
) -> Workload | None:
    """`gpu` is None for a CPU, where it assumes the leanest choices. None for a model whose shape is not known here.

    Raises InputError if lora_layer names a layer that the model lacks.
    """
    shape, parallel = known_shape(model, job.batch), job.parallel
    if not shape:
        return None
    layers = choose_layers(job.lora.lora_layer, shape.model_layers) if job.lora.lora_r else None
    precision = resolve_precision(parallel, model, on_gpu=gpu is not None)
    work = leanest_workload(shape, job, layers, dims, layout, precision, on_gpu=gpu is not None)
    compiles = parallel.compile is True
    if parallel.compile == "auto" and gpu:
        tokens = job.batch.train_iters * layout.global_batch_size * work.max_length / dims.world_size
        flops = None if job.batch.epochs else tokens * work.flops_per_token
        pays = compiling_pays(flops, (gpu.tflops or USUAL_TFLOPS) * 1e12, on_gpu=True)
        compiles = parallel.float8 or (pays and not why_not_compile(parallel, shape, precision, on_gpu=True))
    offload = resolve_offload(parallel, work.state_bytes, dims, gpu.memory_bytes if gpu else None)
    work = replace(work, offload=offload, speed=work.speed.changed(compile=compiles))
    return as_chosen(work, gpu) if gpu else work


def as_chosen(work: Workload, gpu: GpuSpec) -> Workload:
    """With the choices for speed that the trainer would make on this GPU."""
    leanest = leanest_choices(work.parallel, work.shape.layers, work.shape.vocabulary, True, work.speed.compile)
    return replace(work, speed=quickest_that_fit(replace(work, speed=leanest), gpu.memory_bytes))


def fits(work: Workload, gpu: GpuSpec) -> bool:
    return estimate_memory(work).total <= gpu.memory_bytes


def suggestions(work: Workload, gpu: GpuSpec, nnodes: int, limit: int = 3) -> list[Suggestion]:
    """Changes that fit at the same global batch, the cheapest first; none of them merely adds to another."""
    found: list[Suggestion] = []
    for alternative in sorted(_alternatives(work, gpu, nnodes), key=lambda one: one.cost):
        if len(found) == limit:
            break
        adds_to_another = any(one.changes.keys() <= alternative.changes.keys() for one in found)
        if adds_to_another or not fits(alternative.work, gpu):
            continue
        flags, layout = dict(alternative.changes), alternative.work.layout
        if layout != work.layout:
            flags.update(grad_accum=layout.grad_accum, global_batch_size=layout.global_batch_size)
        found.append(
            Suggestion(
                flags=" ".join(f"--{key} {value}" for key, value in flags.items()),
                changes=alternative.changes,
                memory_gib=estimate_memory(as_chosen(alternative.work, gpu)).total / GIB,
                offload=alternative.work.offload,
            )
        )
    return found


def _alternatives(work: Workload, gpu: GpuSpec, nnodes: int) -> Iterator[_Alternative]:
    ranks_per_node, rows = work.dims.world_size // nnodes, work.layout.global_batch_size
    now = _Choice(
        batch_size=work.layout.batch_size,
        nnodes=nnodes,
        offload=work.offload,
        replicas=work.parallel.replicas,
        tp_size=work.parallel.tp_size,
        use_checkpoint=work.parallel.recomputation != "none",
    )
    before = asdict(now)
    for choice in _choices(now, work, ranks_per_node):
        changes = {key: value for key, value in asdict(choice).items() if value != before[key]}
        parallel = ParallelSettings.from_values(work.parallel.to_values() | changes)
        try:
            dims = ParallelDims.of(parallel, choice.nnodes * ranks_per_node)
        except InputError:
            continue
        grad_accum, left_over = divmod(rows, dims.dp * choice.batch_size)
        if left_over:
            continue
        changed = replace(
            work,
            dims=dims,
            layout=BatchLayout(dims.dp, choice.batch_size, grad_accum),
            parallel=parallel,
            offload=resolve_offload(parallel, work.state_bytes, dims, gpu.memory_bytes),
            speed=leanest_choices(parallel, work.shape.layers, work.shape.vocabulary, True, work.speed.compile),
        )
        cost = sum(_cost_of_change(key, before[key], value) for key, value in changes.items())
        if changed.offload and "offload" not in changes:
            cost += COST_PER_CHANGE["offload"]
        yield _Alternative(cost, changes, changed)


def tp_sizes_of(shape: Shape, ranks_per_node: int) -> list[int]:
    sizes = [1] if isinstance(shape, EncoderDecoderShape) else range(1, ranks_per_node + 1)
    return [tp for tp in sizes if ranks_per_node % tp == 0 and shape.kv_heads % tp == 0 and shape.ffn % tp == 0]


def _choices(now: _Choice, work: Workload, ranks_per_node: int) -> Iterator[_Choice]:
    rows, tp_sizes = work.layout.global_batch_size, tp_sizes_of(work.shape, ranks_per_node)
    for batch_size, nnodes, offload, replicas, tp_size, use_checkpoint in itertools.product(
        [size for size in range(1, now.batch_size + 1) if rows % size == 0],
        [now.nnodes * 2**doublings for doublings in range(MOST_NODE_DOUBLINGS + 1)],
        {now.offload, True},
        {now.replicas, 1},
        {now.tp_size, *tp_sizes},
        {now.use_checkpoint, True},
    ):
        yield _Choice(batch_size, nnodes, offload, replicas, tp_size, use_checkpoint)


def _cost_of_change(key: str, before: int, after: int) -> float:
    if key in COST_PER_DOUBLING:
        return COST_PER_DOUBLING[key] * abs(math.log2(after / before))
    return COST_PER_CHANGE[key]
