"""Causal attention within each document of a flat sequence: it costs the sum of their squares."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

NAME = "fmlaunch_documents"
LARGEST_FLASH_HEAD = 256
KEY_BAND, LONGEST_BANDED = 128, 1024


@dataclass(frozen=True)
class Documents:
    bounds: Tensor
    """Where each document starts, and where the last one ends; on the CPU."""
    flash_bounds: Tensor | None
    """The same on the GPU, if the flash kernel is wanted."""
    longest: int


def attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None = None,
    *,
    documents: Documents,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: (1, heads, tokens, size) in, and (1, tokens, heads, size) out."""
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (tensor.unsqueeze(2).expand(-1, -1, groups, -1).flatten(1, 2) for tensor in (key, value))
    size, longest = query.shape[2], documents.longest
    scale = scaling or size**-0.5
    window = sliding_window if sliding_window and sliding_window < longest else None
    plain = not dropout and not softcap and value.shape[2] == size
    fits_flash = query.dtype != torch.float32 and size % 8 == 0 and size <= LARGEST_FLASH_HEAD
    if plain and fits_flash and (bounds := documents.flash_bounds) is not None:
        reach = (window - 1 if window else -1, 0)
        output: Any = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=reach)
    elif plain and not window and query.device.type == "cpu":
        output = _cpu_forward(query, key, value, documents.bounds, scale)[0]
    else:
        output = _general(query, key, value, documents.bounds, scale, dropout, window, softcap)
    return output.unsqueeze(0), None


AttentionInterface.register(NAME, attend)


def _runs(bounds: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Views as (documents, heads, length, ...), for each run of documents of one length."""
    runs = [(len(list(same)), length) for length, same in itertools.groupby(bounds.diff().tolist())]
    pieces = [tensor.split([count * length for count, length in runs]) for tensor in tensors]
    for run, *views in zip(runs, *pieces, strict=True):
        yield [view.unflatten(0, run).transpose(1, 2) for view in views]


def _join(outputs: tuple[Tensor, ...] | list[Tensor]) -> Tensor:
    flat = [output.transpose(1, 2).flatten(0, 1) for output in outputs]
    return torch.cat(flat) if len(flat) > 1 else flat[0].contiguous()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _general(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    scale: float,
    dropout: float,
    window: int | None,
    cap: float | None,
) -> Tensor:
    outputs = []
    for q, k, v in _runs(bounds, query, key, value):
        length, mask = q.shape[2], None
        if cap or (window and window < length):
            mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - (window or length))
        if cap and mask is not None:
            scores = (torch.tanh(q @ k.mT * (scale / cap)) * cap).masked_fill(~mask, -torch.inf)
            outputs.append(nn.functional.dropout(scores.softmax(-1, torch.float32).to(v.dtype), dropout) @ v)
        else:
            outputs.append(
                nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale)
            )
    return _join(outputs)


# SDPA's CPU kernel as one operator, so that the loop over documents does not break a compiled block in two.
@torch.library.custom_op("fmlaunch::attention", mutates_args=())
def _cpu_forward(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    results = [kernel(*run, is_causal=True, scale=scale) for run in _runs(bounds, query, key, value)]
    output, log_sum = map(_join, zip(*results, strict=True))
    return output, log_sum


@torch.library.custom_op("fmlaunch::attention_backward", mutates_args=())
def _cpu_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    bounds: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    for_query, for_key, for_value = query.new_zeros(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)
    runs = _runs(bounds, grad, query, key, value, output, log_sum, for_query, for_key, for_value)
    for g, q, k, v, out, sums, for_q, for_k, for_v in runs:
        # The kernel skips what is masked only 512 keys at a time. Narrower bands spare a third of its work there,
        # but their sum would round badly in 16 bits.
        band = KEY_BAND if q.dtype == torch.float32 and q.shape[2] <= LONGEST_BANDED else q.shape[2]
        for start in range(0, q.shape[2], band):
            later, own = (slice(None), slice(None), slice(start, None)), (..., slice(start, start + band), slice(None))
            parts = kernel(g[later], q[later], k[own], v[own], out[later], sums[later], 0.0, True, scale=scale)
            for_q[later].add_(parts[0])
            for_k[own], for_v[own] = parts[1:]
    return for_query, for_key, for_value


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, bounds, ctx.scale = inputs
    ctx.save_for_backward(query, key, value, *output, bounds)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_cpu_backward(grad, *ctx.saved_tensors, ctx.scale), None, None


_cpu_forward.register_autograd(_differentiate, setup_context=_remember)
_cpu_forward.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)))
_cpu_backward.register_fake(lambda _grad, q, *_: tuple(q.new_empty(q.shape) for _ in range(3)))
