"""Our kernels in C++, for fp32 on a CPU. They are built and cached as the compiled blocks are.

They take bare addresses, so every tensor is checked here. Attention's tensors are (tokens, heads, head_dim).
"""

import ctypes
import functools
from pathlib import Path

import torch
from torch import Tensor

SOURCES = ("tiles.cpp", "attention.cpp", "product.cpp", "softmax.cpp")
WIDEST_VECTOR = 16
"""Numbers, with AVX-512."""


def suits_processor() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def can_be_built() -> bool:
    """Builds them, if they suit the processor and are not in the cache."""
    try:
        return suits_processor() and bool(_library())
    except (RuntimeError, OSError):  # The check of a kernel tells the user why.
        return False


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


def product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """(rows, depth) @ (depth, columns), with no copy of a transposed side. With a `total`, it is added to that."""
    (rows, depth), columns = left.shape, right.shape[1]
    out = left.new_empty(rows, columns) if total is None else total
    if right.shape != (depth, columns) or out.shape != (rows, columns) or not out.is_contiguous():
        raise ValueError(f"A product cannot take {tuple(left.shape)} and {tuple(right.shape)} into {tuple(out.shape)}.")
    if not rows * depth * columns:
        return out.zero_() if total is None else out
    matrices = [out, *(side if 1 in side.stride() else side.contiguous() for side in (left, right))]
    strides = (ctypes.c_int64 * 6)(*(stride for matrix in matrices for stride in matrix.stride()))
    _call("product", matrices, strides, *map(ctypes.c_int64, (rows, depth, columns, total is not None)))
    return out


def _call_attention(name: str, tensors: list[Tensor], logsumexp: Tensor, cu_seqlens: Tensor, scale: float) -> None:
    tokens, heads, head_dim = shape = tensors[0].shape
    if not suits_attention(tensors[0]) or any(one.shape != shape for one in tensors) or logsumexp.shape != shape[:2]:
        raise ValueError(f"Attention cannot take tensors of {[tuple(one.shape) for one in tensors]}.")
    bounds = cu_seqlens.tolist()
    if bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, tokens):
        raise ValueError(f"The documents do not cover the {tokens} tokens.")
    sizes = map(ctypes.c_int64, (len(bounds) - 1, heads, head_dim))
    dense = [tensor.contiguous() for tensor in (*tensors, logsumexp)]  # Those that it writes are so already.
    _call(name, dense, (ctypes.c_int64 * len(bounds))(*bounds), *sizes, ctypes.c_float(scale))


def _call(name: str, tensors: list[Tensor], *arguments: object) -> None:
    if any(tensor.dtype != torch.float32 or not tensor.is_cpu for tensor in tensors):
        raise ValueError(f"{name} takes only fp32 on a CPU.")
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    getattr(_library(), name)(*addresses, *arguments, ctypes.c_int64(torch.get_num_threads()))


@functools.cache
def _library() -> ctypes.CDLL:
    from torch._inductor.codecache import CppCodeCache  # It takes seconds to import.

    # As one source, so that torch's headers are read once.
    sources = (Path(__file__).with_name(name).read_text("utf-8") for name in SOURCES)
    library: ctypes.CDLL = CppCodeCache.load("\n".join(sources))
    return library
