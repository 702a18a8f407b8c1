"""A job as a workload, and whether it fits a GPU."""

from dataclasses import replace

from launcher.config.job import TrainJob
from launcher.config.lora import ChosenLayers, choose_layers
from launcher.config.model import ModelSpec
from launcher.config.parallel import BatchLayout, ParallelDims
from launcher.config.splitting import rope_by_length
from launcher.config.training import BatchSettings, Precision
from launcher.hardware.gpu_specs import GpuSpec
from launcher.sizing.encoder_decoder import encoder_decoder_shape
from launcher.sizing.lora import LoraShape
from launcher.sizing.memory import estimate_memory
from launcher.sizing.policy import resolve_offload, resolve_precision
from launcher.sizing.shape import Shape, shape_of
from launcher.sizing.speed import compiling_pays, leanest_choices, quickest_that_fit, why_not_compile
from launcher.sizing.workload import Workload

USUAL_TFLOPS = 300
"""Assumed of a GPU that is known only by its memory."""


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
        pays = compiling_pays(flops, (gpu.tflops or USUAL_TFLOPS) * 1e12)
        compiles = parallel.float8 or (pays and not why_not_compile(parallel, shape, precision, on_gpu=True))
    offload = resolve_offload(parallel, work.state_bytes, dims, gpu.memory_bytes if gpu else None)
    can_split_rows = not rope_by_length(model.config, work.max_length)
    work = replace(work, offload=offload, speed=work.speed.changed(compile=compiles), can_split_rows=can_split_rows)
    return as_chosen(work, gpu) if gpu else work


def as_chosen(work: Workload, gpu: GpuSpec) -> Workload:
    """With the choices for speed that the trainer would make on this GPU."""
    leanest = leanest_choices(work.parallel, work.shape.layers, work.shape.vocabulary, True, work.speed.compile)
    return replace(work, speed=quickest_that_fit(replace(work, speed=leanest), gpu.memory_bytes))


def fits(work: Workload, gpu: GpuSpec) -> bool:
    return estimate_memory(work).total <= gpu.memory_bytes


def fits_surely(work: Workload, gpu: GpuSpec) -> bool:
    return max(estimate_memory(work).range) <= gpu.memory_bytes
