"""Examples to tokens. The top bit of a token marks it as one that is read but not predicted."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from launcher.data.sources.examples import Example, PromptAndAnswer
from launcher.data.sources.records import BrokenRecord
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.chat import Segment, chat_prompt_ids, chat_segments, opening_segments

NO_LOSS = np.uint32(2**31)
Tokens = NDArray[np.uint32]
"""[tokens]: ids, with NO_LOSS set on those that are no target."""


def to_segments(example: Example, tokenizer: Tokenizer) -> list[Segment] | BrokenRecord:
    """The example from its first token to its last, as stretches that bear loss or do not."""
    if not isinstance(example, PromptAndAnswer):
        return chat_segments(example, tokenizer)
    segments = opening_segments(tokenizer)
    if example.prompt:
        segments.append((example.prompt, False))
    segments.append((example.answer, True))
    segments.append(([tokenizer.eos], True))
    return segments


def encode_records(
    records: Sequence[list[Segment]], tokenizer: Tokenizer, loss_on_all: bool = False
) -> tuple[Tokens, NDArray[np.int64]]:
    """The tokens of all records end to end, [tokens], and each record's length, [records]."""
    segments = [segment for record in records for segment in record]
    # One call for all the texts, which a fast tokenizer shares among its threads.
    encoded = iter(tokenizer.encode([content for content, _ in segments if isinstance(content, str)]))
    ids = [next(encoded) if isinstance(content, str) else content for content, _ in segments]
    segment_lengths = np.fromiter(map(len, ids), np.int64, len(ids))  # [segments]
    tokens = np.concatenate(ids, dtype=np.uint32, casting="unsafe")
    if not loss_on_all:
        marks = np.array([0 if bears_loss else NO_LOSS for _, bears_loss in segments], np.uint32)  # [segments]
        tokens |= np.repeat(marks, segment_lengths)
    first_segments = np.cumsum([0, *map(len, records)])[:-1]  # [records]
    lengths = np.add.reduceat(segment_lengths, first_segments)
    # Nothing predicts a record's first token. Marking them all alike keeps equal records equal.
    starts = np.cumsum(lengths) - lengths
    tokens[starts[lengths > 0]] |= NO_LOSS
    return tokens, lengths


def encode_prompt(prompt: str, tokenizer: Tokenizer, chat: bool = False) -> list[int]:
    """The ids that training would put before the answer to `prompt`. Never empty, since a model needs an input."""
    ids = chat_prompt_ids(prompt, tokenizer) if chat else tokenizer.encode_start(prompt)
    return ids or [tokenizer.eos]
