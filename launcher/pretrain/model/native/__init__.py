"""Our kernels in C++, for fp32 on a CPU. They are built and cached as the compiled blocks are.

They take bare addresses, so every tensor is checked here. Attention's tensors are (tokens, heads, head_dim).
"""

import ctypes
import functools
from pathlib import Path

import torch
from torch import Tensor

WIDEST_VECTOR = 16
"""Numbers, with AVX-512."""


def suits_processor() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def suits_attention(query: Tensor) -> bool:
    return query.dtype == torch.float32 and query.shape[2] % WIDEST_VECTOR == 0


def attention(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the scores' logsumexp, (tokens, heads)."""
    output, logsumexp = query.new_empty(query.shape), query.new_empty(query.shape[:2])
    _call_attention("attention_forward", [query, key, value, output], logsumexp, cu_seqlens, scale)
    return output, logsumexp


def attention_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    cu_seqlens: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value = (query.new_empty(query.shape) for _ in range(3))
    tensors = [query, key, value, output, grad_output, grad_query, grad_key, grad_value]
    _call_attention("attention_backward", tensors, logsumexp, cu_seqlens, scale)
    return grad_query, grad_key, grad_value


def softmax_in_place(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Of (tokens, columns). Returns each row's largest logit, and minus the log of its probability: (tokens, 1)."""
    if not logits.is_contiguous():
        raise ValueError("The logits must be contiguous.")
    best, log_total = logits.new_empty(2, len(logits), 1)
    _call("softmax", [logits, best, log_total], *map(ctypes.c_int64, logits.shape))
    return best, log_total


def _call_attention(name: str, tensors: list[Tensor], logsumexp: Tensor, cu_seqlens: Tensor, scale: float) -> None:
    tokens, heads, head_dim = shape = tensors[0].shape
    if not suits_attention(tensors[0]) or any(one.shape != shape for one in tensors) or logsumexp.shape != shape[:2]:
        raise ValueError(f"Attention cannot take tensors of {[tuple(one.shape) for one in tensors]}.")
    bounds = cu_seqlens.tolist()
    if bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, tokens):
        raise ValueError(f"The documents do not cover the {tokens} tokens.")
    sizes = map(ctypes.c_int64, (len(bounds) - 1, heads, head_dim))
    _call(name, [*tensors, logsumexp], (ctypes.c_int64 * len(bounds))(*bounds), *sizes, ctypes.c_float(scale))


def _call(name: str, tensors: list[Tensor], *arguments: object) -> None:
    """Each tensor that the kernel writes must be contiguous already."""
    if any(tensor.dtype != torch.float32 or not tensor.is_cpu for tensor in tensors):
        raise ValueError(f"{name} takes only fp32 on a CPU.")
    dense = [tensor.contiguous() for tensor in tensors]
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in dense]
    getattr(_library(), name)(*addresses, *arguments, ctypes.c_int64(torch.get_num_threads()))


@functools.cache
def _library() -> ctypes.CDLL:
    from torch._inductor.codecache import CppCodeCache  # It takes seconds to import.

    # As one source, so that torch's headers are read once.
    sources = (Path(__file__).with_name(name).read_text("utf-8") for name in ("attention.cpp", "softmax.cpp"))
    library: ctypes.CDLL = CppCodeCache.load("\n".join(sources))
    return library
