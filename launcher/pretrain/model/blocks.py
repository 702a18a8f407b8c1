"""Compiling each block, and recomputing its activations.

Both replace the block's `forward`, which runs inside FSDP's hooks. torch's and transformers' own ways do not fit:
`checkpoint_wrapper` and `torch.compile(block)` put a module around it, which renames its parameters;
`block.compile()` traces FSDP's hooks too; and `gradient_checkpointing_enable` serves only models that opt in.
"""

import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def apply_compile(block: nn.Module) -> None:
    """The blocks share their code and their shapes, so only the first is really compiled."""
    block.forward = torch.compile(block.forward, dynamic=False)


def apply_activation_checkpointing(block: nn.Module) -> None:
    """Apply it after `apply_compile`, so that the recomputation runs the compiled code too."""
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
