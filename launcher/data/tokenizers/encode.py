"""Stretches of text and ids to tokens. The top bit of a token marks it as one that is read but not predicted."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from launcher.data.tokenizers.base import Ids, Tokenizer

NO_LOSS = np.uint32(2**31)
Tokens = NDArray[np.uint32]
"""[tokens]: ids, with NO_LOSS set on those that are no target."""
Segment = tuple[str | Ids, bool]
"""A stretch of a document, as text or as ids; and whether it bears loss."""
Document = list[Segment]


def encode_documents(
    documents: Sequence[Document], tokenizer: Tokenizer, loss_on_all: bool = False
) -> tuple[Tokens, NDArray[np.int64]]:
    """The tokens of all documents end to end, [tokens], and each one's length, [documents]."""
    segments = [segment for document in documents for segment in document]
    # One call for all the texts, which a fast tokenizer shares among its threads.
    encoded = iter(tokenizer.encode([content for content, _ in segments if isinstance(content, str)]))
    ids = [next(encoded) if isinstance(content, str) else content for content, _ in segments]
    if tokenizer.adds_space:
        _join_texts(segments, ids, tokenizer)
    segment_lengths = np.fromiter(map(len, ids), np.int64, len(ids))  # [segments]
    tokens = np.concatenate(ids, dtype=np.uint32, casting="unsafe")
    if not loss_on_all:
        marks = np.array([0 if bears_loss else NO_LOSS for _, bears_loss in segments], np.uint32)  # [segments]
        tokens |= np.repeat(marks, segment_lengths)
    first_segments = np.cumsum([0, *map(len, documents)])[:-1]  # [documents]
    lengths = np.add.reduceat(segment_lengths, first_segments)
    # Nothing predicts a document's first token. Marking them all alike keeps equal records equal.
    starts = np.cumsum(lengths) - lengths
    tokens[starts[lengths > 0]] |= NO_LOSS
    return tokens, lengths


def _join_texts(segments: list[Segment], ids: list[Ids], tokenizer: Tokenizer) -> None:
    """Encodes anew each text that follows another, without the space that the tokenizer has put before it.

    Every document begins with a segment of ids, if only an empty one, so two texts in a row are of one document.
    """
    texts = [content if isinstance(content, str) else "" for content, _ in segments]
    places = [place for place in range(1, len(texts)) if texts[place] and texts[place - 1]]
    joined = tokenizer.encode([texts[place - 1] + texts[place] for place in places])
    alone = [list(ids[place - 1]) for place in places]
    for place, before, both in zip(places, alone, joined, strict=True):
        if list(both[: len(before)]) == before:
            ids[place] = both[len(before) :]
        else:  # A token spans the two. The first keeps its own tokens, since inference gives it alone.
            ids[place] = tokenizer.encode_continuation(texts[place])
