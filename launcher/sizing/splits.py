"""The ways in which a model can be split over some ranks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from launcher.config.parallel import divisors
from launcher.sizing.encoder_decoder import EncoderDecoderShape
from launcher.sizing.workload import Workload


@dataclass(frozen=True)
class Split:
    tp_size: int = 1
    cp_size: int = 1
    ep_size: int = 1


def splits_of(work: Workload, ranks: int, ranks_per_node: int) -> Iterator[Split]:
    """All that the model and the other settings allow, with tensor parallelism only within a node."""
    shape, parallel = work.shape, work.parallel
    if isinstance(shape, EncoderDecoderShape):
        yield Split()
        return
    tp_sizes = (
        [1] if parallel.float8 else divisors(math.gcd(ranks_per_node, shape.kv_heads, shape.ffn, shape.expert_ffn))
    )
    can_split_experts = shape.experts and not (parallel.float8 or parallel.compile is True)
    ep_sizes = divisors(math.gcd(ranks, shape.experts)) if can_split_experts else [1]
    for tp_size, ep_size in itertools.product(tp_sizes, ep_sizes):
        for cp_size in divisors(math.gcd(ranks // tp_size, shape.heads // tp_size)) if work.can_split_rows else [1]:
            yield Split(tp_size, cp_size, ep_size)
