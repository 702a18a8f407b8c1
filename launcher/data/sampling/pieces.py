"""Fitting records to the row length. A piece is a stretch of one record that attention sees as a document."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from launcher.data.sampling.shuffle import mix, mix_numbers, positions_within
from launcher.strenum import StrEnum

PIECE = np.dtype(
    [
        ("key", "<u8"),  # Its place in the shuffle.
        ("offset", "<u8"),  # Of its first token, in its shard.
        ("shard", "<u4"),
        ("count", "<u4"),  # Positions. They take count + 1 tokens, since each one's target is the next token.
        ("prompt", "<u4"),  # Positions before the first that has a target.
        ("hole_at", "<u4"),
        ("hole", "<u4"),  # Tokens left out after the first `hole_at`: the middle of a compacted prompt.
    ]
)
Pieces = NDArray[np.void]
"""[pieces] of PIECE."""
# do_compact takes on a prompt of at least this length, and only if more than this share of it can stay.
COMPACT_FROM, COMPACT_KEEPS = 127, 0.8


class RecordFate(StrEnum):
    """What became of a record that is not in the rows as it stood. The texts are stored, and shown in reports."""

    PROMPT_FILLS_ROW = "dropped: the prompt fills the row"
    TOO_LONG = "dropped: longer than a row"
    NOTHING_TO_LEARN = "dropped: no text to learn"
    NO_WEIGHT = "dropped: its weight is 0"
    SKIPPED_BY_TRANSFORM = "dropped: skipped by the transform"
    CUT = "cut to one row"
    SOURCE_CUT = "with the source cut to max_length"
    TARGET_CUT = "with the target cut to max_target_length"
    COMPACTED = "prompt compacted"
    SEGMENTED = "split into pieces"
    NOT_CHOSEN = "held out, or beyond num_samples"
    FURTHER_EXAMPLE = "further records made of conversations, whose answers need contexts of their own"
    OUT_OF_REACH = "more answers of long conversations left out: their context fills the row"

    @property
    def loses_targets(self) -> bool:
        """Whether a record that was meant for training is lost, or its end."""
        return self.is_for_length or self in (RecordFate.NOTHING_TO_LEARN, RecordFate.SKIPPED_BY_TRANSFORM)

    @property
    def is_for_length(self) -> bool:
        """Whether a longer row would have saved it."""
        is_cut = self in (RecordFate.CUT, RecordFate.SOURCE_CUT, RecordFate.TARGET_CUT)
        return is_cut or self in (RecordFate.PROMPT_FILLS_ROW, RecordFate.TOO_LONG, RecordFate.OUT_OF_REACH)


@dataclass(frozen=True)
class PairRules:
    target_length: int
    closing: int
    """The special tokens at a source's end."""


@dataclass(frozen=True)
class CuttingRules:
    """A new field has to join `cache.keys.row_key`."""

    max_length: int
    seed: int
    oversize_rule: Literal["segment", "head", "drop"] = "segment"
    do_compact: bool = False
    pairs: PairRules | None = None

    @property
    def reach(self) -> int:
        """Tokens of a record with a prompt. If it has more, neither they nor their number change what is trained."""
        # A compacted prompt is shorter than a row, and loses less than the share that it need not keep.
        compacted = math.ceil((1 - COMPACT_KEEPS) * self.max_length) if self.do_compact else 0
        return self.max_length + compacted + 1


def cut_records(
    records: NDArray[np.void], offsets: NDArray[np.int64], shard: int, rules: CuttingRules
) -> tuple[Pieces, Counter[RecordFate]]:
    """The pieces of some of a shard's records, none longer than a row; and how many records met each fate.

    `records` is [records] of the shard's index, and `offsets` [records] says where each one's tokens start.
    """
    if rules.pairs:
        return _cut_pairs(records, offsets, shard, rules, rules.pairs)
    limit = rules.max_length
    # Until the pieces are made, every array is [records].
    count = records["length"].astype(np.int64) - 1
    prompt = records["prompt"].astype(np.int64)
    oversize = count > limit
    no_room = oversize & (prompt >= limit - 2)

    answer = count - 1 - prompt
    room_for_prompt = limit - 1 - answer
    compactable = (prompt >= COMPACT_FROM) & (room_for_prompt > COMPACT_KEEPS * (prompt + 1))
    compacted = oversize & ~no_room & rules.do_compact & compactable
    hole_at = np.where(compacted, room_for_prompt // 2, 0)
    hole = np.where(compacted, prompt + 1 - 2 * hole_at, 0)

    still_oversize = oversize & ~no_room & ~compacted
    dropped = still_oversize & (rules.oversize_rule == "drop")
    segmented = still_oversize & (prompt == 0) & (rules.oversize_rule == "segment")
    cut = still_oversize & ~dropped & ~segmented
    fates = {
        RecordFate.PROMPT_FILLS_ROW: no_room,
        RecordFate.TOO_LONG: dropped,
        RecordFate.CUT: cut,
        RecordFate.COMPACTED: compacted,
        RecordFate.SEGMENTED: segmented,
    }

    pieces_per_record = np.where(segmented, -(-count // limit), 1)
    pieces_per_record[no_room | dropped] = 0
    record = np.repeat(np.arange(len(records)), pieces_per_record)  # [pieces]: whose piece it is,
    number = positions_within(pieces_per_record)  # [pieces]: and which of them.
    pieces = np.empty(len(record), PIECE)
    pieces["key"] = _keys(records["hash"][record], number.astype(np.uint64), rules.seed)
    pieces["offset"] = offsets[record] + number * limit
    pieces["shard"] = shard
    pieces["count"] = np.minimum((count - hole)[record] - number * limit, limit)
    pieces["prompt"] = (prompt - hole)[record]
    pieces["hole_at"] = hole_at[record]
    pieces["hole"] = hole[record]
    return pieces, Counter({fate: int(met.sum()) for fate, met in fates.items()})


def _keys(hashes: NDArray[np.uint64], numbers: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    return mix(mix(hashes ^ np.uint64(mix_numbers(seed))) + numbers)


def _cut_pairs(
    records: NDArray[np.void], offsets: NDArray[np.int64], shard: int, rules: CuttingRules, pairs: PairRules
) -> tuple[Pieces, Counter[RecordFate]]:
    """A source loses its end, or under do_compact its middle. A target that is cut has no end token to learn."""
    source = records["prompt"].astype(np.int64) + 1  # [records], as all are.
    target = records["length"] - source
    hole = np.maximum(source - rules.max_length, 0)
    is_kept = ((hole == 0) & (target <= pairs.target_length)) | (rules.oversize_rule != "drop")
    pieces = np.empty(len(records), PIECE)
    pieces["key"] = _keys(records["hash"], np.zeros(len(records), np.uint64), rules.seed)
    pieces["offset"] = offsets
    pieces["shard"] = shard
    pieces["count"] = source - hole + np.minimum(target, pairs.target_length) - 1
    pieces["prompt"] = source - hole - 1
    pieces["hole_at"] = rules.max_length // 2 if rules.do_compact else rules.max_length - pairs.closing
    pieces["hole"] = hole
    fates = {
        RecordFate.TOO_LONG: ~is_kept,
        RecordFate.SOURCE_CUT: is_kept & (hole > 0),
        RecordFate.TARGET_CUT: is_kept & (target > pairs.target_length),
    }
    return pieces[is_kept], Counter({fate: int(met.sum()) for fate, met in fates.items()})
