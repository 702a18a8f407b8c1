"""Putting pieces into rows, in an order that depends on their content and the seed alone."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

from launcher.data.sampling.pieces import PIECE, Pieces
from launcher.data.sampling.shuffle import mix, positions_within

SMALLEST_BUCKET = 2**15
# A row is filled from a window of at least this many pieces, which would fill at least this many rows.
WINDOW_PIECES, WINDOW_ROWS = 96, 3
# Plain text is split only to close a gap larger than this share of the row.
TOLERATED_GAP = 0.02


class _Span(NamedTuple):
    """A piece, or the part of one that goes into a row."""

    length: int
    piece: int
    """The piece's index."""
    skipped: int
    """How many of the piece's positions come before these."""


def shuffled_buckets(chunks: Iterable[Pieces], total: int, scratch: IO[bytes]) -> Iterator[Pieces]:
    """All the pieces in a random order, a bucket at a time.

    It is an external sort by key, so that memory grows only with the root of the `total` number of pieces.
    """
    bucket_size = max(SMALLEST_BUCKET, 32 * math.isqrt(total))
    buckets = max(1, -(-total // bucket_size))
    lowest_keys = np.array([bucket * 2**64 // buckets for bucket in range(buckets)], np.uint64)
    # For each sorted run, [buckets + 1]: where in `scratch` its pieces of each bucket start, and where it ends.
    run_bounds = []
    written = 0
    for run in _regroup(chunks, bucket_size):
        run = run[np.argsort(run["key"])]
        run_bounds.append(written + np.append(np.searchsorted(run["key"], lowest_keys), len(run)))
        scratch.write(run.tobytes())
        written += len(run)
    for bucket in range(buckets):
        parts = []
        for bounds in run_bounds:
            scratch.seek(int(bounds[bucket]) * PIECE.itemsize)
            parts.append(scratch.read(int(bounds[bucket + 1] - bounds[bucket]) * PIECE.itemsize))
        pieces = np.frombuffer(b"".join(parts), PIECE)
        pieces = pieces[np.argsort(pieces["key"])]
        # Equal records have equal keys, and would otherwise all land in one row.
        _, copies = np.unique(pieces["key"], return_counts=True)
        copy_number = positions_within(copies).astype(np.uint64)  # [pieces]
        yield pieces[np.argsort(mix(pieces["key"] + copy_number))]


def _regroup(chunks: Iterable[Pieces], size: int) -> Iterator[Pieces]:
    """The chunks, joined into runs of at least `size` pieces; the last may be shorter."""
    held: list[Pieces] = []
    count = 0
    for chunk in chunks:
        held.append(chunk)
        count += len(chunk)
        if count >= size:
            yield np.concatenate(held)
            held = []
            count = 0
    if held:
        yield np.concatenate(held)


def pack(pieces: Pieces, max_length: int) -> tuple[Pieces, list[int]]:
    """The pieces in the order of their rows, and how many each row has. One with no prompt may be split in two."""
    is_splittable = (pieces["prompt"] == 0).tolist()
    rows = list(_fill_rows(pieces["count"].tolist(), is_splittable, max_length))
    fields = itertools.chain.from_iterable(span for row in rows for span in row)
    lengths, indices, skipped = np.fromiter(fields, np.int64).reshape(-1, len(_Span._fields)).T  # Each is [spans].
    packed = pieces[indices]
    packed["count"] = lengths
    packed["offset"] += skipped.astype(np.uint64)
    return packed, [len(row) for row in rows]


def _fill_rows(lengths: list[int], is_splittable: list[bool], max_length: int) -> Iterator[list[_Span]]:
    """Each row starts with the piece that has waited longest, and is filled from a window of those behind it."""
    upcoming = (_Span(length, piece, 0) for piece, length in enumerate(lengths))
    window: list[_Span] = []
    window_tokens = 0
    while True:
        while len(window) < WINDOW_PIECES or window_tokens < WINDOW_ROWS * max_length:
            span = next(upcoming, None)
            if span is None:
                break
            if span.length == max_length:
                yield [span]
            else:
                window.append(span)
                window_tokens += span.length
        if not window:
            return
        row = [window.pop(0)]
        row += [window.pop(at) for at in _best_fill(window, max_length - row[0].length)]
        gap = max_length - sum(span.length for span in row)
        if gap > TOLERATED_GAP * max_length:
            choices = [at for at, span in enumerate(window) if is_splittable[span.piece] and span.length > gap]
            if choices:
                # The longest, whose two halves keep the most context.
                at = max(choices, key=lambda at: window[at].length)
                whole = window[at]
                row.append(_Span(gap, whole.piece, whole.skipped))
                window[at] = _Span(whole.length - gap, whole.piece, whole.skipped + gap)
                gap = 0
        window_tokens -= max_length - gap
        yield row


def _best_fill(window: list[_Span], gap: int) -> list[int]:
    """The places, last first, of the earliest spans whose sum comes closest to `gap`: a subset sum on bits."""
    # Bit n of reachable[k] is set if some of the first k spans add up to n.
    reachable = [1]
    up_to_gap = (2 << gap) - 1
    for span in window:
        sums = reachable[-1]
        if sums >> gap:
            break
        reachable.append((sums | sums << span.length) & up_to_gap)
    total = reachable[-1].bit_length() - 1
    chosen = []
    for at in reversed(range(len(reachable) - 1)):
        if not (reachable[at] >> total) & 1:  # The spans before this one cannot make the total.
            chosen.append(at)
            total -= window[at].length
    return chosen
