"""What a job will cost: memory, disk and time, and how often to save."""

import math
from dataclasses import asdict, dataclass

from launcher.config.training import BatchSettings, CheckpointSettings, Precision
from launcher.errors import InputError
from launcher.hardware.gpu_specs import GpuSpec
from launcher.runs.speed import SpeedChoices
from launcher.sizing.fastest import fastest_layout, flags_for
from launcher.sizing.fit import fits
from launcher.sizing.memory import estimate_memory
from launcher.sizing.step_time import step_seconds
from launcher.sizing.suggestions import Suggestion, suggestions
from launcher.sizing.workload import CHECKPOINT_BYTES, Workload
from launcher.storage import Record
from launcher.units import GIB

DISK_BYTES_PER_S_PER_NODE = 10**9
ASYNC_SAVE_SPEEDUP = 10
DAY_S = 86400


@dataclass(frozen=True)
class Assumptions:
    """What a forecast cannot know."""

    mfu: float = 0.4
    """The share of the GPU's peak that training reaches."""
    node_mtbf_days: float = 100
    """The time between failures of one node."""

    def __post_init__(self) -> None:
        for name, most in (("mfu", 1), ("node_mtbf_days", 10**6)):
            value = getattr(self, name)
            if not 0.001 <= value <= most:
                raise InputError(f"{name} cannot be {value!r}.", f"It takes a number from 0.001 to {most:,}.")


class PlannedGpus(Record):
    name: str
    memory_gib: float
    count: int


class Forecast(Record):
    """The fields of `fmlaunch plan --json`. Times are None for a GPU whose speed is unknown."""

    parameters: int
    trained_parameters: int
    active_parameters: int
    """All but the experts that a token passes by."""
    gpu: PlannedGpus
    precision: Precision
    offload: bool
    memory_gib: dict[str, float]
    """Of one GPU when it is fullest: weights, gradients, optimizer, activations, logits, overhead and total."""
    memory_range_gib: list[float]
    """The least and the most that the total may turn out to be."""
    fits: bool
    suggestions: list[Suggestion]
    speed: SpeedChoices
    """What the settings for speed would come to, if the rows are full."""
    fastest: str | None
    """The flags of the quickest layout that fits, at the same global batch."""
    fastest_gain: float | None
    """Its speed as a multiple of this layout's, by an estimate. None if this one does not fit."""
    host_memory_gib: float
    """Per node, for offload and async_save."""
    checkpoint_gib: float
    disk_gib: float | None
    """The most that the run holds at once. None, as `tokens` and `hours` are, where the data decides its length."""
    global_batch_size: int
    tokens_per_update: int
    tokens: int | None
    mfu: float
    tokens_per_s: float | None
    hours: float | None
    gpu_hours: float | None
    node_mtbf_days: float
    save_interval_s: float
    save_iters: int | None


def checkpoint_bytes(work: Workload) -> int:
    return CHECKPOINT_BYTES * work.trained_parameters


def run_disk_bytes(work: Workload, saving: CheckpointSettings, steps: int | None) -> int | None:
    """The most that the run holds at once. None if that depends on `steps`, and they are not known."""
    if not saving.save:
        return 0
    limits = []
    if steps:
        limits.append(math.ceil(steps / saving.save_iters))
    if saving.save_total_limit:
        spaced = (steps or 0) // math.lcm(saving.keep_every, saving.save_iters) if saving.keep_every else 0
        # An old one goes only once the new one is whole.
        limits.append(saving.save_total_limit + (saving.keep_best or 0) + spaced + 1)
    if not limits:
        return None
    final_model = work.shape.parameters * work.element_bytes
    return min(limits) * checkpoint_bytes(work) + final_model


def forecast(
    work: Workload, batch: BatchSettings, saving: CheckpointSettings, gpu: GpuSpec, nnodes: int, assumed: Assumptions
) -> Forecast:
    memory, ranks = estimate_memory(work), work.dims.world_size
    memory_bytes = {**asdict(memory.parts), "overhead": memory.overhead, "total": memory.total}
    steps = None if batch.epochs else batch.train_iters
    disk = run_disk_bytes(work, saving, steps)

    tokens_per_step = work.layout.global_batch_size * work.max_length
    flops_per_step = tokens_per_step * work.flops_per_token
    step_s = flops_per_step / (ranks * gpu.tflops * 1e12 * assumed.mfu) if gpu.tflops else None
    hours = steps * step_s / 3600 if steps and step_s else None

    # Young's rule: saving and repeating cost the same at the root of 2 x a save's time x the time between failures.
    save_s = checkpoint_bytes(work) / (nnodes * DISK_BYTES_PER_S_PER_NODE)
    if saving.async_save:
        save_s /= ASYNC_SAVE_SPEEDUP
    save_interval_s = math.sqrt(2 * save_s * assumed.node_mtbf_days * DAY_S / nnodes)

    does_fit, ranks_per_node = fits(work, gpu), ranks // nnodes
    best = fastest_layout(work, gpu, ranks_per_node)
    gain = None
    if best and does_fit:
        gain = step_seconds(work, gpu, ranks_per_node) / step_seconds(best, gpu, ranks_per_node)
    return Forecast(
        parameters=work.shape.parameters,
        trained_parameters=work.trained_parameters,
        active_parameters=work.shape.active_parameters,
        gpu=PlannedGpus(name=gpu.name, memory_gib=gpu.memory_gib, count=ranks),
        precision=work.precision,
        offload=work.offload,
        memory_gib={part: size / GIB for part, size in memory_bytes.items()},
        memory_range_gib=[size / GIB for size in memory.range],
        fits=does_fit,
        suggestions=[] if does_fit else suggestions(work, gpu, nnodes),
        speed=work.speed,
        fastest=flags_for(best, work, gpu) if best else None,
        fastest_gain=gain,
        host_memory_gib=work.host_bytes(saving.async_save) * ranks / nnodes / GIB,
        checkpoint_gib=checkpoint_bytes(work) / GIB,
        disk_gib=None if disk is None else disk / GIB,
        global_batch_size=work.layout.global_batch_size,
        tokens_per_update=tokens_per_step,
        tokens=steps * tokens_per_step if steps else None,
        mfu=assumed.mfu,
        tokens_per_s=tokens_per_step / step_s if step_s else None,
        hours=hours,
        gpu_hours=hours * ranks if hours else None,
        node_mtbf_days=assumed.node_mtbf_days,
        save_interval_s=save_interval_s,
        save_iters=max(1, round(save_interval_s / step_s)) if step_s else None,
    )
