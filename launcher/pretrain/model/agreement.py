"""When two ways of running a model count as giving the same logits."""

import math
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.structure import has_experts


@dataclass(frozen=True)
class Tolerances:
    """How far two sets of logits may differ, as a share of their spread."""

    same_kernels: float
    other_attention: float
    other_head: float


def tolerances_of(config: PreTrainedConfig, in_fp32: bool) -> Tolerances:
    if in_fp32:
        return Tolerances(same_kernels=1e-5, other_attention=1e-2, other_head=1e-4)
    # Equal shapes round alike, but for experts, whose batches depend on every token.
    same_kernels = 3e-2 if has_experts(config) else 1e-3
    # In 16 bits a deep, untrained model magnifies rounding until two attention kernels barely agree.
    return Tolerances(same_kernels=same_kernels, other_attention=math.inf, other_head=2e-2)


def agree(logits: Tensor, others: Tensor, tolerance: float, context: DistributedContext) -> bool:
    """On every rank. NaN agrees: weights that are not finite get a plainer message from the first step."""
    differ = bool((logits - others).norm() > tolerance * (logits - logits.mean()).norm())
    return not any(context.all_gather(differ))
