"""Attention document by document, in torch's ordinary operators. Every faster kernel is checked against it.

Unless a comment says otherwise, queries, keys, values and outputs are (tokens, heads, head_dim).
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


def batches_of_equal_length(cu_seqlens: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Neighbouring documents of one length can share a call of a kernel. Yields views of `tensors` for each call.

    (tokens, heads, ...) becomes (documents, heads, length, ...).
    """
    lengths = cu_seqlens.diff().tolist()
    shapes = [(len(list(documents)), length) for length, documents in itertools.groupby(lengths)]
    pieces = [tensor.split([documents * length for documents, length in shapes]) for tensor in tensors]
    for shape, *views in zip(shapes, *pieces, strict=True):
        yield [view.unflatten(0, shape).transpose(1, 2) for view in views]


def concatenate(batches: Sequence[Tensor]) -> Tensor:
    """The way back: several (documents, heads, length, ...) become one (tokens, heads, ...)."""
    flat = [batch.transpose(1, 2).flatten(0, 1) for batch in batches]
    return torch.cat(flat) if len(flat) > 1 else flat[0].contiguous()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention_by_document(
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
    for q, k, v in batches_of_equal_length(cu_seqlens, query, key, value):  # (documents, heads, length, dim)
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
    return concatenate(outputs)


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    """(queries, keys): True where the query sees the key."""
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - (window or length))
