"""Context parallelism, as in DeepSpeed-Ulysses: a rank has a run of the tokens, but in attention a share of the heads.

So attention sees whole documents, and keeps them apart as it does on one rank.
"""

import math

from torch import Tensor
from torch.distributed import ProcessGroup

from launcher.pretrain.distributed.collectives import all_to_all


def to_own_heads(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """(own tokens, heads, dim) to (all tokens, own heads, dim). Where key heads are too few, several ranks get each."""
    ranks, heads = group.size(), tensor.shape[1]
    repeats = ranks // math.gcd(ranks, heads)
    if repeats > 1:
        tensor = tensor.unsqueeze(2).expand(-1, -1, repeats, -1).flatten(1, 2)
    by_rank = tensor.unflatten(1, (ranks, -1)).transpose(0, 1)  # (ranks, own tokens, own heads, dim)
    return all_to_all(by_rank, group).flatten(0, 1)


def to_own_tokens(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """(all tokens, own heads, dim) to (own tokens, heads, dim)."""
    by_rank = all_to_all(tensor.unflatten(0, (group.size(), -1)), group)  # (ranks, own tokens, own heads, dim)
    return by_rank.transpose(0, 1).flatten(1, 2)
