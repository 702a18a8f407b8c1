"""Attention on a GPU. Queries and outputs are (tokens, heads, head_dim); keys and values may have fewer heads."""

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

FLEX_TILE = 128
"""Tokens. FlexAttention skips the squares of this size in which no query sees any key."""


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    max_length: int,
    *,
    scale: float,
    dropout: float,
    window: int | None,
) -> Tensor:
    """The operator behind torch's `varlen_attn`, which itself takes no dropout, nor in 2.11 fewer key heads."""
    outputs: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=cu_seqlens,
        cum_seq_k=cu_seqlens,
        max_q=max_length,
        max_k=max_length,
        dropout_p=dropout,
        is_causal=not window,  # A window with no keys after the query is causal too.
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else -1,
        window_size_right=0,
    )
    return outputs[0]


def full_row_attention(query: Tensor, key: Tensor, value: Tensor, length: int, *, scale: float) -> Tensor:
    """For documents that all have `length` tokens. SDPA can then use cuDNN's kernel, which is the fastest on Hopper."""
    q, k, v = (tensor.unflatten(0, (-1, length)).transpose(1, 2) for tensor in (query, key, value))
    output = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1)


def softcap_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, *, scale: float, window: int | None, softcap: float
) -> Tensor:
    """By FlexAttention, which is one kernel only within compiled code."""
    positions = torch.arange(len(query), dtype=torch.int32, device=query.device)
    first_keys = cu_seqlens[torch.searchsorted(cu_seqlens, positions, right=True) - 1]  # (tokens,), never falling
    if window:
        first_keys = torch.maximum(first_keys, positions - (window - 1))

    def sees(_batch: Tensor, _head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        return (key_index <= query_index) & (key_index >= first_keys[query_index])

    def capped(score: Tensor, _batch: Tensor, _head: Tensor, _query_index: Tensor, _key_index: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap

    # Each tile of queries sees a run of tiles of keys, which ends at its own.
    first_tiles = first_keys[::FLEX_TILE] // FLEX_TILE  # (tiles,)
    tiles = torch.arange(len(first_tiles), dtype=torch.int32, device=query.device)
    counts = tiles - first_tiles + 1  # (tiles,)
    seen_tiles = (first_tiles[:, None] + tiles) % len(tiles)  # (tiles, tiles): the first `counts` of a row hold.
    mask = BlockMask.from_kv_blocks(
        counts[None, None], seen_tiles[None, None], BLOCK_SIZE=FLEX_TILE, mask_mod=sees, seq_lengths=(len(query),) * 2
    )
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output: Tensor = flex_attention(q, k, v, capped, mask, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)
