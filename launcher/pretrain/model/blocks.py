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
from torch.fx.experimental import _config as shapes_config
from torch.utils.checkpoint import checkpoint

Forward = Callable[..., Any]


def compiled(forward: Forward, any_length: bool) -> Forward:
    """For one shape, or for any number of tokens. The blocks share their code, so only the first is really compiled."""
    # With torch's usual generator, dropout drops what it would without `compile`.
    fast = torch.compile(forward, dynamic=any_length, options={"fallback_random": True})
    if not any_length:
        return fast

    def with_free_sizes(*args: Any, **kwargs: Any) -> Any:
        # A model's floats never change, and FlexAttention takes no soft cap that might. With "duck shapes", a first
        # batch with as many tokens as the model is wide would give code for that length alone.
        floats_fixed = torch._dynamo.config.patch(specialize_float=True)
        with floats_fixed, shapes_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return fast(*args, **kwargs)

    return with_free_sizes


def apply_activation_checkpointing(block: nn.Module) -> None:
    """Apply it after compiling, so that the recomputation runs the compiled code too."""
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
