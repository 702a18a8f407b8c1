"""From an encoder-decoder's pairs to the tensors that it takes. Short pairs share a row, so little is padding."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from launcher.data.sampling.mixture import IGNORED, Batch
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError
from launcher.pretrain.model.inputs import FIRST_ORDINARY_ID, Collator, MicroBatch
from launcher.pretrain.model.traits import Isolation

ATTENTION_COST = 0.5
"""Of one query and one key, as a share of a token's cost in the linear layers divided by the model's width."""


@dataclass(frozen=True)
class Pair:
    source: NDArray[np.int64]
    target: NDArray[np.int64]
    task: int


@dataclass(frozen=True, kw_only=True)
class PairBatch(MicroBatch):
    """`input_ids` and `position_ids` are the encoder's; `target_indices` count the decoder's positions."""

    source_pairs: Tensor
    """(rows, source length): which pair each position is of, counted from 1; 0 for padding."""
    decoder_input_ids: Tensor
    decoder_position_ids: Tensor
    target_pairs: Tensor
    """These three are (rows, target length)."""


@dataclass(frozen=True, kw_only=True)
class PairCollator(Collator):
    model: PreTrainedModel
    """It knows how its decoder's inputs follow from the targets."""
    target_length: int

    def collate(self, batch: Batch) -> PairBatch:
        pairs = pairs_of(batch)
        if self.isolation is not Isolation.MASKS or len(pairs) < 2:
            return self.lay_out([[pair] for pair in pairs])
        lengths = np.array([(len(pair.source), len(pair.target)) for pair in pairs])
        width = self.model.get_input_embeddings().embedding_dim
        rows = share_rows(lengths, (self.max_length, self.target_length), width)
        return self.lay_out([[pairs[index] for index in row] for row in rows])

    def lay_out(self, rows: list[list[Pair]]) -> PairBatch:
        pairs = [pair for row in rows for pair in row]
        decoder_inputs = iter(_decoder_inputs(self.model, [pair.target for pair in pairs]))
        sources = _side([[pair.source for pair in row] for row in rows])
        decoded = _side([[next(decoder_inputs) for _ in row] for row in rows])
        nothing = [np.empty(0, np.int64)]
        host = self._host_tensor
        return PairBatch(
            input_ids=host(sources.ids),
            position_ids=host(sources.positions),
            source_pairs=host(sources.pairs),
            decoder_input_ids=host(decoded.ids),
            decoder_position_ids=host(decoded.positions),
            target_pairs=host(decoded.pairs),
            cu_seqlens=torch.empty(0),
            target_indices=host(np.flatnonzero(decoded.pairs)),
            targets=host(np.concatenate([pair.target for pair in pairs] or nothing)),
            target_tasks=host(np.concatenate([np.full(len(pair.target), pair.task) for pair in pairs] or nothing)),
            task_tokens=sum((Counter({pair.task: len(pair.source) + len(pair.target)}) for pair in pairs), Counter()),
            attention_pairs=sum((len(pair.source) + len(pair.target)) ** 2 for pair in pairs),
        )


def _decoder_inputs(model: PreTrainedModel, targets: list[NDArray[np.int64]]) -> list[NDArray[np.int64]]:
    """By the model's own rule where it has one: mBART begins with the target's last token."""
    if not targets:
        return []
    labels = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(target) for target in targets], True, IGNORED)
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
    else:
        shifted = labels.roll(1, 1)  # (targets, longest)
        shifted[:, 0] = start_token(model)
    return [row[: len(target)] for row, target in zip(shifted.numpy(), targets, strict=True)]


def language_settings(model: PreTrainedModel, tokenizer: Tokenizer) -> dict[str, int]:
    """The generation settings with which the decoder begins as in training, where a target has its language's tag."""
    if not model.config.is_encoder_decoder:
        return {}
    (framing,) = tokenizer.encode_side([""], is_target=True)
    tags = [token for token in framing if token in tokenizer.marks and token not in (tokenizer.bos, tokenizer.eos)]
    if not tags:
        return {}
    settings = {"decoder_start_token_id": int(_decoder_inputs(model, [np.array(framing, np.int64)])[0][0])}
    if framing[0] in tags:  # mBART-50, M2M100 and NLLB. The first mBART has it at the end.
        settings["forced_bos_token_id"] = framing[0]
    return settings


def start_token(model: PreTrainedModel) -> int:
    token = getattr(model.config, "decoder_start_token_id", None)
    if not isinstance(token, int):
        raise InputError(f"This {model.config.model_type} has no decoder_start_token_id.", "Set it in its config.")
    return token


def pairs_of(batch: Batch) -> list[Pair]:
    """Each row is one document, whose first target is that of its source's last position."""
    pairs = []
    bounds = np.cumsum([0, *batch.row_lengths])
    for start, end, task in zip(bounds, bounds[1:], batch.row_tasks, strict=False):
        last = start + int(np.argmax(batch.targets[start:end] != IGNORED))
        pairs.append(Pair(batch.inputs[start : last + 1], batch.targets[last:end], task))
    return pairs


def share_rows(lengths: NDArray[np.int64], limits: tuple[int, int], width: int) -> list[list[int]]:
    """The pairs of each row, by their indices in `lengths`, which is (pairs, 2): of sources and targets.

    Fewer rows need less padding, but attention's work grows with the square of a row. Several numbers are tried.
    """
    shares = lengths / lengths.sum(0)
    longest_first = np.argsort(-shares.max(1), kind="stable")
    best_cost, best = np.inf, []
    count = len(lengths)
    while count:
        rows: list[list[int]] = [[] for _ in range(count)]
        loads = np.zeros((count, 2))
        for index in longest_first:
            row = int((loads + shares[index]).max(1).argmin())
            rows[row].append(int(index))
            loads[row] += shares[index]
        source, target = np.max([lengths[row].sum(0) for row in rows], 0)
        cost = count * (source + target) * (width + ATTENTION_COST * (source + target))
        if source > limits[0] or target > limits[1]:
            break
        if cost < best_cost:
            best_cost, best = cost, rows
        count = count * 3 // 4
    return best


@dataclass(frozen=True)
class _Side:
    """Each is (rows, length)."""

    ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    pairs: NDArray[np.int64]


def _side(rows: list[list[NDArray[np.int64]]]) -> _Side:
    """A rank with no rows still takes part, on one position of padding."""
    shape = max(1, len(rows)), max([1, *(sum(map(len, row)) for row in rows)])
    side = _Side(np.full(shape, FIRST_ORDINARY_ID, np.int64), np.zeros(shape, np.int64), np.zeros(shape, np.int64))
    for number, row in enumerate(rows):
        start = 0
        for pair, ids in enumerate(row, 1):
            place = number, slice(start, start + len(ids))
            side.ids[place], side.positions[place], side.pairs[place] = ids, np.arange(len(ids)), pair
            start += len(ids)
    return side
