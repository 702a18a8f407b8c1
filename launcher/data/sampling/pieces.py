"""Fitting records to the row length. A piece is a stretch of one record that attention sees as a document."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from launcher.data.sampling.shuffle import mix, mix_numbers, positions_within

# `count` positions take count + 1 tokens, since each position's target is the next token.
# `hole` tokens are left out after the first `hole_at`: the middle of a compacted prompt.
PIECE = np.dtype(
    [
        ("key", "<u8"),
        ("offset", "<u8"),
        ("shard", "<u4"),
        ("count", "<u4"),
        ("prompt", "<u4"),
        ("hole_at", "<u4"),
        ("hole", "<u4"),
    ]
)
Pieces = NDArray[np.void]
COMPACT_FROM, COMPACT_KEEPS = 127, 0.8


@dataclass(frozen=True)
class Cutting:
    max_length: int
    seed: int
    oversize_rule: str = "segment"
    do_compact: bool = False


def cut_records(
    records: NDArray[np.void], offsets: NDArray[np.int64], shard: int, rules: Cutting, notes: Counter[str]
) -> Pieces:
    """`notes` counts what is cut or dropped, and why."""
    limit = rules.max_length
    count, prompt = records["length"].astype(np.int64) - 1, records["prompt"].astype(np.int64)
    oversize = count > limit
    no_room = oversize & (prompt >= limit - 2)

    room = limit - 1 - (count - 1 - prompt)
    compacted = (
        oversize & ~no_room & rules.do_compact & (prompt >= COMPACT_FROM) & (room > COMPACT_KEEPS * (prompt + 1))
    )
    hole_at = np.where(compacted, room // 2, 0)
    hole = np.where(compacted, prompt + 1 - 2 * hole_at, 0)
    oversize &= ~no_room & ~compacted
    dropped = oversize & (rules.oversize_rule == "drop")
    segmented = oversize & (prompt == 0) & (rules.oversize_rule == "segment")
    cut = oversize & ~dropped & ~segmented
    reasons = {
        "dropped: the prompt fills the row": no_room,
        "dropped: longer than a row": dropped,
        "cut to one row": cut,
        "prompt compacted": compacted,
        "split into pieces": segmented,
    }
    notes += Counter({reason: int(chosen.sum()) for reason, chosen in reasons.items()})

    repeats = np.where(segmented, -(-count // limit), ~(no_room | dropped))
    record, number = np.repeat(np.arange(len(records)), repeats), positions_within(repeats)
    pieces = np.empty(len(record), PIECE)
    pieces["key"] = mix(mix(records["hash"][record] ^ np.uint64(mix_numbers(rules.seed))) + number.astype(np.uint64))
    pieces["offset"], pieces["shard"] = offsets[record] + number * limit, shard
    pieces["count"] = np.minimum((count - hole)[record] - number * limit, limit)
    pieces["prompt"], pieces["hole_at"], pieces["hole"] = (
        (prompt - hole)[record],
        hole_at[record],
        hole[record],
    )
    return pieces
