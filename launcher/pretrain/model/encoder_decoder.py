"""Running an encoder-decoder on a batch of pairs, of which several may share a row."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.pairs import PairBatch
from launcher.pretrain.model.traits import Isolation

PACKABLE = ("t5", "mt5", "umt5", "bart", "mbart", "marian", "pegasus", "m2m_100", "plbart", "mvp")
"""Their attention is whole and takes any mask. A model with windows, as LongT5 has, counts from the row's start."""


def pair_logits(model: PreTrainedModel, batch: PairBatch, isolation: Isolation, context: DistributedContext) -> Tensor:
    """(rows * target length, vocab)."""
    to_device = context.to_device
    input_ids, sources, targets = map(to_device, (batch.input_ids, batch.source_pairs, batch.target_pairs))
    decoder = {"decoder_input_ids": to_device(batch.decoder_input_ids), "use_cache": False}
    if isolation is not Isolation.MASKS:
        seen = sources > 0
        seen[:, 0] = True  # For a row that is all padding.
        logits: Tensor = model(input_ids=input_ids, attention_mask=seen.long(), **decoder).logits
        return logits.flatten(0, 1)

    dtype = model.get_input_embeddings().weight.dtype
    is_earlier = torch.ones(targets.shape[1], targets.shape[1], dtype=torch.bool, device=targets.device).tril()
    # The two stacks are called apart, since the model would use one mask for the encoder and for attention to it.
    with _positions(model.get_encoder(), to_device(batch.position_ids)):
        encoded = model.get_encoder()(input_ids=input_ids, attention_mask=_mask(_same_pair(sources, sources), dtype))
    with _positions(model.get_decoder(), to_device(batch.decoder_position_ids)):
        logits = model(
            encoder_outputs=encoded,
            attention_mask=_mask(_same_pair(targets, sources), dtype),
            decoder_attention_mask=_mask(_same_pair(targets, targets) & is_earlier, dtype),
            **decoder,
        ).logits
    return logits.flatten(0, 1)


def pair_hidden(model: PreTrainedModel, batch: PairBatch, isolation: Isolation, context: DistributedContext) -> Tensor:
    """(rows * target length, width): what the head would get, which T5 has scaled. It is given no position."""
    hidden: list[Tensor] = []

    def take(_head: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        hidden.append(args[0])
        return (args[0][:, :0],)

    with model.get_output_embeddings().register_forward_pre_hook(take):
        pair_logits(model, batch, isolation, context)
    return hidden[0].flatten(0, 1)


def _same_pair(queries: Tensor, keys: Tensor) -> Tensor:
    """(rows, queries, keys). Padding sees everything, since a query with no key gives NaN."""
    return (queries[:, :, None] == keys[:, None, :]) | (queries[:, :, None] == 0)


def _mask(is_seen: Tensor, dtype: torch.dtype) -> Tensor:
    """(rows, 1, queries, keys), to be added to the scores."""
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)[:, None]


@contextlib.contextmanager
def _positions(stack: nn.Module, position_ids: Tensor) -> Iterator[None]:
    """BART and its like embed a row's positions from 0 on. Each token takes that of its place in its own pair."""

    def reorder(_module: nn.Module, _args: object, embedded: Tensor) -> Tensor:
        return nn.functional.embedding(position_ids, embedded if embedded.ndim == 2 else embedded[0])

    table = getattr(stack, "embed_positions", None)  # T5's positions are relative, and need nothing.
    with table.register_forward_hook(reorder) if table is not None else contextlib.nullcontext():
        yield
