"""Compiling each block, and recomputing its activations.

Both replace the block's `forward`, which runs inside FSDP's hooks. torch's and transformers' own ways do not fit:
`checkpoint_wrapper` and `torch.compile(block)` put a module around it, which renames its parameters;
`block.compile()` traces FSDP's hooks too; and `gradient_checkpointing_enable` serves only models that opt in.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

Forward = Callable[..., Any]


def compiled(forward: Forward) -> Forward:
    """The blocks share their code and their shapes, so only the first is really compiled."""
    # With torch's usual generator, dropout drops what it would without `compile`.
    return torch.compile(forward, dynamic=False, options={"fallback_random": True})


def apply_activation_checkpointing(block: nn.Module) -> None:
    """Apply it after compiling, so that the recomputation runs the compiled code too."""
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
