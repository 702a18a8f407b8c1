"""Comparing a fast path with its plain twin, forwards and backwards, on the device that is to use it."""

import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from launcher.errors import first_line
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.shards import local_shard

logger = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""How far twins may differ, as a share of the plain one's norm: about ten times what rounding does."""


def problem_of(compare: Callable[[], float], tolerance: float) -> str | None:
    """What is wrong with a fast path, if anything. `compare` gives its difference from its twin."""
    try:
        with torch.enable_grad():
            found = compare()
    except Exception as error:  # From a compiler, a driver or a kernel.
        cause = getattr(error, "inner_exception", error)  # The compiler's own error says only that it failed.
        return f"fails here ({first_line(cause)[:200]})"
    return None if found <= tolerance else f"differs from plain code by {found:.2g} of its size"


def is_sound(name: str, problem: str | None, context: DistributedContext) -> bool:
    """On every rank. Each calls this with its own `problem`, and the user is warned of the first."""
    first = next(filter(None, context.all_gather(problem)), None)
    if first:
        logger.warning(f"{name} {first}, so plain code takes its place.")
    return not first


def difference(fast: Sequence[Tensor], plain: Sequence[Tensor]) -> float:
    """Over all the tensors together. Where the plain twin is not finite, the first step has a plainer message."""
    with torch.no_grad():
        pairs = [(local_shard(one), local_shard(other)) for one, other in zip(fast, plain, strict=True)]
        size = math.hypot(*(float(other.float().norm()) for _, other in pairs))
        distance = math.hypot(*(float((one.float() - other.float()).norm()) for one, other in pairs))
    return distance / max(size, 1e-30) if math.isfinite(size) else 0.0


def worst(differences: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, differences)) else max(differences, default=0.0)


def passes_differ(fast: Callable[[], Tensor], plain: Callable[[], Tensor], inputs: Sequence[Tensor]) -> float:
    """The worst difference in the output, or in the gradient of any one of `inputs`."""
    results = []
    for forward in (fast, plain):
        output = forward()
        results.append([output, *torch.autograd.grad(output, inputs, random_like(output))])
    return worst([difference([one], [other]) for one, other in zip(*results, strict=True)])


def random_like(tensor: Tensor) -> Tensor:
    """The same numbers for the same shape, on every rank."""
    generator = torch.Generator(tensor.device).manual_seed(0)
    return torch.randn(tensor.shape, generator=generator, device=tensor.device).to(tensor.dtype)


def random_inputs(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(1)
    return [torch.randn(shape, generator=generator, device=device).to(dtype).requires_grad_() for shape in shapes]
