"""Causal attention within each document of a flat sequence ("varlen"): it costs the sum of their squares.

This file hands each call to the fastest kernel that can take it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AttentionInterface, PreTrainedModel

from launcher.pretrain.distributed.context_parallel import to_own_heads, to_own_tokens
from launcher.pretrain.model import native
from launcher.pretrain.model.attention_cpu import cpu_attention
from launcher.pretrain.model.attention_gpu import flash_attention, full_row_attention, softcap_attention
from launcher.pretrain.model.attention_plain import attention_by_document
from launcher.pretrain.model.structure import layer_values

VARLEN_ATTENTION = "fmlaunch_documents"
"""The name under which transformers knows `varlen_attention`."""
LARGEST_FLASH_HEAD_DIM = 256


@dataclass(frozen=True)
class AttentionKernels:
    """The fast kernels that may be used. With none, attention is plain."""

    cpu: bool = False
    native: bool = False
    """With `cpu`: our own kernel, where it suits the heads."""
    flash: bool = False
    full_rows: bool = False


@dataclass(frozen=True)
class Documents:
    cu_seqlens: Tensor
    """(documents + 1,), on the CPU: where each document starts, and where the last one ends."""
    device_cu_seqlens: Tensor
    """The same, on the model's device."""
    max_length: int
    """No document is longer."""
    kernels: AttentionKernels
    """Those that suit these documents: `full_rows` only if each has `max_length` tokens."""
    cp_group: ProcessGroup | None = None
    """The ranks that each give the model an equal run of these documents' tokens."""


@dataclass(frozen=True)
class AttentionCall:
    """What a layer asks of its attention, whatever the tokens."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    dropout: float = 0.0
    sliding_window: int | None = None
    softcap: float | None = None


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
    if documents.cp_group is not None:
        query, key, value = (to_own_heads(tensor, documents.cp_group) for tensor in (query, key, value))
    heads, head_dim = query.shape[1:]
    scale = scaling or head_dim**-0.5
    window = sliding_window if sliding_window and sliding_window < documents.max_length else None
    kernels, bounds = documents.kernels, documents.device_cu_seqlens

    is_plain = not dropout and not softcap and not window and value.shape[2] == head_dim
    suits_gpu = (
        query.dtype != torch.float32 and head_dim % 8 == 0 and value.shape[2] == head_dim <= LARGEST_FLASH_HEAD_DIM
    )
    if kernels.full_rows and suits_gpu and is_plain:
        output = full_row_attention(query, key, value, documents.max_length, scale=scale)
    elif kernels.flash and suits_gpu and not softcap:
        output = flash_attention(
            query, key, value, bounds, documents.max_length, scale=scale, dropout=dropout, window=window
        )
    elif kernels.flash and suits_gpu and softcap and not dropout and torch.compiler.is_compiling():
        output = softcap_attention(query, key, value, bounds, scale=scale, window=window, softcap=softcap)
    elif kernels.cpu and is_plain:
        key, value = _repeat_kv(key, heads), _repeat_kv(value, heads)
        is_native = kernels.native and native.suits_attention(query)
        output = cpu_attention(query, key, value, documents.cu_seqlens, scale, is_native)[0]
    else:
        key, value = _repeat_kv(key, heads), _repeat_kv(value, heads)
        output = attention_by_document(
            query, key, value, documents.cu_seqlens, scale=scale, dropout=dropout, window=window, softcap=softcap
        )
    if documents.cp_group is not None:
        output = to_own_tokens(output, documents.cp_group)
    return output.unsqueeze(0), None


AttentionInterface.register(VARLEN_ATTENTION, varlen_attention)


def _repeat_kv(tensor: Tensor, heads: int) -> Tensor:
    """(tokens, kv_heads, dim) to (tokens, heads, dim), for grouped-query attention."""
    groups = heads // tensor.shape[1]
    if groups == 1:
        return tensor
    return tensor.unsqueeze(2).expand(-1, -1, groups, -1).flatten(1, 2)
