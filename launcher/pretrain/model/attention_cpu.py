"""Attention on a CPU. Unless a comment says otherwise, its tensors are (tokens, heads, head_dim)."""

from typing import Any

import torch
from torch import Tensor

from launcher.pretrain.model import native
from launcher.pretrain.model.attention_plain import batches_of_equal_length, concatenate

# The CPU kernel's backward pass skips what is masked only 512 keys at a time. In a short document, narrower bands
# of keys spare a third of its work.
KEY_BAND = 128
LONGEST_BANDED_DOCUMENT = 1024


# Our kernel or SDPA's, as one operator, so that the loop over documents does not break a compiled block in two.
@torch.library.custom_op("fmlaunch::attention", mutates_args=())
def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, scale: float, is_native: bool
) -> tuple[Tensor, Tensor]:
    """The output, and for the backward pass the scores' logsumexp, (tokens, heads)."""
    if is_native:
        return native.attention(query, key, value, cu_seqlens, scale)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    outputs, logsumexps = [], []
    for q, k, v in batches_of_equal_length(cu_seqlens, query, key, value):
        output, logsumexp = kernel(q, k, v, is_causal=True, scale=scale)
        outputs.append(output)
        logsumexps.append(logsumexp)
    return concatenate(outputs), concatenate(logsumexps)


@torch.library.custom_op("fmlaunch::attention_backward", mutates_args=())
def _cpu_attention_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    cu_seqlens: Tensor,
    scale: float,
    is_native: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if is_native:
        return native.attention_backward(grad_output, query, key, value, output, logsumexp, cu_seqlens, scale)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    grad_query = query.new_zeros(query.shape)
    grad_key = key.new_empty(key.shape)
    grad_value = value.new_empty(value.shape)
    batches = batches_of_equal_length(
        cu_seqlens, query, key, value, output, logsumexp, grad_query, grad_key, grad_value, grad_output
    )
    for q, k, v, out, lse, grad_q, grad_k, grad_v, grad_out in batches:  # (documents, heads, length, ...)
        length = q.shape[2]
        # The sum over the bands would round badly in 16 bits.
        band = KEY_BAND if q.dtype == torch.float32 and length <= LONGEST_BANDED_DOCUMENT else length
        for start in range(0, length, band):
            keys = slice(start, start + band)
            queries = slice(start, None)  # Earlier ones see none of these keys.
            band_grad_q, band_grad_k, band_grad_v = kernel(
                grad_out[:, :, queries],
                q[:, :, queries],
                k[:, :, keys],
                v[:, :, keys],
                out[:, :, queries],
                lse[:, :, queries],
                dropout_p=0.0,
                is_causal=True,
                scale=scale,
            )
            grad_q[:, :, queries].add_(band_grad_q)
            grad_k[:, :, keys] = band_grad_k
            grad_v[:, :, keys] = band_grad_v
    return grad_query, grad_key, grad_value


def _setup_context(
    ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, Tensor, float, bool], output: tuple[Tensor, ...]
) -> None:
    query, key, value, cu_seqlens, scale, is_native = inputs
    ctx.save_for_backward(query, key, value, *output, cu_seqlens)
    ctx.options = scale, is_native


def _backward(ctx: Any, grad_output: Tensor, _grad_logsumexp: Tensor) -> tuple[Tensor | None, ...]:
    grad_query, grad_key, grad_value = _cpu_attention_backward(grad_output, *ctx.saved_tensors, *ctx.options)
    return grad_query, grad_key, grad_value, None, None, None


cpu_attention.register_autograd(_backward, setup_context=_setup_context)


@cpu_attention.register_fake
def _attention_shapes(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


@_cpu_attention_backward.register_fake
def _attention_backward_shapes(_grad_output: Tensor, query: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape), query.new_empty(query.shape)
