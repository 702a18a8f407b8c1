"""Causal attention within each document of a flat sequence ("varlen"): it costs the sum of their squares.

Unless a comment says otherwise, queries, keys, values and outputs are (tokens, heads, head_dim).
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, PreTrainedModel

from launcher.pretrain.model.structure import layer_values

VARLEN_ATTENTION = "fmlaunch_documents"
"""The name under which transformers knows `varlen_attention`."""
LARGEST_FLASH_HEAD_DIM = 256
# The CPU kernel's backward pass skips what is masked only 512 keys at a time. In a short document, narrower bands
# of keys spare a third of its work.
KEY_BAND = 128
LONGEST_BANDED_DOCUMENT = 1024


@dataclass(frozen=True)
class Documents:
    cu_seqlens: Tensor
    """(documents + 1,), on the CPU: where each document starts, and where the last one ends."""
    flash_cu_seqlens: Tensor | None
    """The same on the GPU, if the flash kernel is wanted."""
    max_length: int
    """No document is longer."""


def set_attention(model: PreTrainedModel, name: str) -> None:
    # transformers' set_attn_implementation guesses from a model's source text whether it can switch, and otherwise
    # only logs. The probe finds that out by trying.
    model.config._attn_implementation = name


def own_attention(model: PreTrainedModel) -> str:
    """Which of transformers' implementations computes a freshly built model rightly."""
    if any(layer_values(model.config, "attn_logit_softcapping")):
        return "eager"  # Its SDPA leaves out the soft cap on the scores.
    return str(model.config._attn_implementation)


def varlen_attention(
    _module: nn.Module,
    query: Tensor,  # (1, heads, tokens, head_dim)
    key: Tensor,  # (1, kv_heads, tokens, head_dim)
    value: Tensor,  # (1, kv_heads, tokens, value_dim)
    _mask: None = None,
    *,
    documents: Documents,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Follows transformers' attention interface. Returns (1, tokens, heads, value_dim), and no attention weights."""
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    heads, head_dim = query.shape[1:]
    key = _repeat_kv(key, heads)
    value = _repeat_kv(value, heads)
    scale = scaling or head_dim**-0.5
    window = sliding_window if sliding_window and sliding_window < documents.max_length else None

    is_plain = not dropout and not softcap and value.shape[2] == head_dim
    fits_flash = query.dtype != torch.float32 and head_dim % 8 == 0 and head_dim <= LARGEST_FLASH_HEAD_DIM
    if is_plain and fits_flash and documents.flash_cu_seqlens is not None:
        output = _flash_attention(query, key, value, documents.flash_cu_seqlens, documents.max_length, scale, window)
    elif is_plain and not window and query.device.type == "cpu":
        output = _cpu_attention(query, key, value, documents.cu_seqlens, scale)[0]
    else:
        output = _attention_by_document(
            query, key, value, documents.cu_seqlens, scale=scale, dropout=dropout, window=window, softcap=softcap
        )
    return output.unsqueeze(0), None


AttentionInterface.register(VARLEN_ATTENTION, varlen_attention)


def _repeat_kv(tensor: Tensor, heads: int) -> Tensor:
    """(tokens, kv_heads, dim) to (tokens, heads, dim), for grouped-query attention."""
    groups = heads // tensor.shape[1]
    if groups == 1:
        return tensor
    return tensor.unsqueeze(2).expand(-1, -1, groups, -1).flatten(1, 2)


def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_length: int, scale: float, window: int | None
) -> Tensor:
    keys_before = window - 1 if window else -1  # -1 is all of them. With none after, attention is causal.
    output = varlen_attn(
        query, key, value, cu_seqlens, cu_seqlens, max_length, max_length, scale=scale, window_size=(keys_before, 0)
    )
    return cast(Tensor, output)


def _batches_of_equal_length(cu_seqlens: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Neighbouring documents of one length can share a call of a kernel. Yields views of `tensors` for each call.

    (tokens, heads, ...) becomes (documents, heads, length, ...).
    """
    lengths = cu_seqlens.diff().tolist()
    shapes = [(len(list(documents)), length) for length, documents in itertools.groupby(lengths)]
    pieces = [tensor.split([documents * length for documents, length in shapes]) for tensor in tensors]
    for shape, *views in zip(shapes, *pieces, strict=True):
        yield [view.unflatten(0, shape).transpose(1, 2) for view in views]


def _concatenate(batches: Sequence[Tensor]) -> Tensor:
    """The way back: several (documents, heads, length, ...) become one (tokens, heads, ...)."""
    flat = [batch.transpose(1, 2).flatten(0, 1) for batch in batches]
    return torch.cat(flat) if len(flat) > 1 else flat[0].contiguous()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention_by_document(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float,
    dropout: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """For any device and any option. Its loop depends on the data, so it cannot be compiled."""
    outputs = []
    for q, k, v in _batches_of_equal_length(cu_seqlens, query, key, value):  # (documents, heads, length, dim)
        length = q.shape[2]
        if softcap:
            scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap  # (documents, heads, length, length)
            scores = scores.masked_fill(~_causal_mask(length, window, q.device), -torch.inf)
            probs = scores.softmax(-1, torch.float32).to(v.dtype)
            output = nn.functional.dropout(probs, dropout) @ v
        elif window and window < length:
            mask = _causal_mask(length, window, q.device)
            output = nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout_p=dropout, scale=scale)
        else:
            output = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, scale=scale)
        outputs.append(output)
    return _concatenate(outputs)


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    """(queries, keys): True where the query sees the key."""
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - (window or length))


# SDPA's CPU kernel as one operator, so that the loop over documents does not break a compiled block in two.
@torch.library.custom_op("fmlaunch::attention", mutates_args=())
def _cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and for the backward pass the scores' logsumexp, (tokens, heads)."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    outputs, logsumexps = [], []
    for q, k, v in _batches_of_equal_length(cu_seqlens, query, key, value):
        output, logsumexp = kernel(q, k, v, is_causal=True, scale=scale)
        outputs.append(output)
        logsumexps.append(logsumexp)
    return _concatenate(outputs), _concatenate(logsumexps)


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
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    grad_query = query.new_zeros(query.shape)
    grad_key = key.new_empty(key.shape)
    grad_value = value.new_empty(value.shape)
    batches = _batches_of_equal_length(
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


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, Tensor, float], output: tuple[Tensor, ...]) -> None:
    query, key, value, cu_seqlens, scale = inputs
    ctx.save_for_backward(query, key, value, *output, cu_seqlens)
    ctx.scale = scale


def _backward(ctx: Any, grad_output: Tensor, _grad_logsumexp: Tensor) -> tuple[Tensor | None, ...]:
    grad_query, grad_key, grad_value = _cpu_attention_backward(grad_output, *ctx.saved_tensors, ctx.scale)
    return grad_query, grad_key, grad_value, None, None


_cpu_attention.register_autograd(_backward, setup_context=_setup_context)


@_cpu_attention.register_fake
def _attention_shapes(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


@_cpu_attention_backward.register_fake
def _attention_backward_shapes(_grad_output: Tensor, query: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape), query.new_empty(query.shape)
