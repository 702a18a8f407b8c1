"""The rules behind the `auto` settings for speed. The trainer and `plan` both follow them."""

import bisect
from dataclasses import replace

from launcher.config.training import ParallelSettings, Precision
from launcher.runs.speed import SpeedChoices
from launcher.sizing.encoder_decoder import EncoderDecoderShape
from launcher.sizing.memory import estimate_memory
from launcher.sizing.policy import usual_loss_chunk
from launcher.sizing.shape import Shape
from launcher.sizing.workload import Workload

COMPILING_PAYS_AFTER_S = 120
"""Of the run's arithmetic at the device's best rate, which is about half of its real time. Compiling takes up to a
minute, and saves about a quarter of that time."""
HOST_MEMORY_SHARE = 0.5
"""What CPU ranks may plan to fill. A host that runs out kills them, so there is no falling back."""
GPU_CHUNK_FACTOR, CPU_CHUNK_FACTOR = 4, 2
"""By which the loss's chunk grows where it fits. Each chunk reads the head twice, and adds to all of its gradient."""


def compiling_pays(flops: float | None, flops_per_s: float) -> bool:
    """`flops` are one rank's in the whole run; None if it has no end."""
    return flops is None or flops / flops_per_s >= COMPILING_PAYS_AFTER_S


def why_not_compile(parallel: ParallelSettings, shape: Shape | None, precision: Precision, on_gpu: bool) -> str | None:
    """Under `compile auto`, however long the run. `shape` is None for a model that cannot use our attention."""
    if not shape or shape.experts or isinstance(shape, EncoderDecoderShape):
        return "this model's shapes depend on its tokens"
    if on_gpu and (parallel.flash == "none" or precision == "fp32"):
        return "without a flash kernel, attention cannot be compiled"
    return None


def leanest_choices(
    parallel: ParallelSettings, blocks: int, vocabulary: int, on_gpu: bool, compile: bool
) -> SpeedChoices:
    """Those that need the least memory, of all that the settings allow."""
    return SpeedChoices(
        recomputed_blocks=0 if parallel.recomputation == "none" else blocks,
        compile=compile,
        loss_chunk=usual_loss_chunk(vocabulary, on_gpu) if parallel.loss_chunk == "auto" else parallel.loss_chunk,
    )


def quickest_that_fit(work: Workload, memory_bytes: float) -> SpeedChoices:
    """Spends the memory that `work`, with the leanest choices, leaves free: first where it gains the most."""

    def fit(choices: SpeedChoices) -> bool:
        return max(estimate_memory(replace(work, speed=choices)).range) <= memory_bytes

    choices, parallel = work.speed, work.parallel
    fewest = {"auto": 0, "selective": 1}.get(parallel.recomputation, choices.recomputed_blocks)
    fewer = [choices.changed(recomputed_blocks=count) for count in range(fewest, choices.recomputed_blocks)]
    choices = [*fewer, choices][bisect.bisect_left(fewer, True, key=fit)]
    if work.can_keep_weights and fit(choices.changed(keeps_weights=True)):
        choices = choices.changed(keeps_weights=True)
    factor = GPU_CHUNK_FACTOR if work.on_gpu else CPU_CHUNK_FACTOR
    large_chunk = choices.changed(loss_chunk=factor * choices.loss_chunk)
    return large_chunk if parallel.loss_chunk == "auto" and fit(large_chunk) else choices


def leaner_choices(choices: SpeedChoices, leanest: SpeedChoices) -> SpeedChoices | None:
    """The next to try after `choices` ran out of memory. None if nothing is left. There are three steps at most."""
    half = leanest.recomputed_blocks // 2
    if choices.recomputed_blocks < half:
        return choices.changed(recomputed_blocks=half, loss_chunk=leanest.loss_chunk)
    if (choices.recomputed_blocks, choices.loss_chunk) != (leanest.recomputed_blocks, leanest.loss_chunk):
        return choices.changed(recomputed_blocks=leanest.recomputed_blocks, loss_chunk=leanest.loss_chunk)
    return choices.changed(keeps_weights=False) if choices.keeps_weights else None
