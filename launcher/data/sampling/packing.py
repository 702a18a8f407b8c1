"""Putting pieces into rows, in an order that depends on their content and the seed alone."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from launcher.data.sampling.pieces import PIECE, Pieces
from launcher.data.sampling.shuffle import mix, positions_within

SMALLEST_BUCKET = 2**15
WINDOW_PIECES, WINDOW_ROWS = 96, 3
# Plain text is split only to close a gap larger than this share of the row.
TOLERATED_GAP = 0.02

Span = tuple[int, int, int]
"""A count of positions, the index of their piece, and how many of its positions come before them."""


def shuffled_buckets(chunks: Iterable[Pieces], total: int, scratch: IO[bytes]) -> Iterator[Pieces]:
    """An external sort by key, so that memory grows only with the root of the `total` number of pieces."""
    size = max(SMALLEST_BUCKET, 32 * math.isqrt(total))
    buckets = max(1, -(-total // size))
    edges = np.array([bucket * 2**64 // buckets for bucket in range(buckets)], np.uint64)
    runs, written = [], 0
    for run in _regroup(chunks, size):
        run = run[np.argsort(run["key"])]
        runs.append(written + np.append(np.searchsorted(run["key"], edges), len(run)))
        scratch.write(run.tobytes())
        written += len(run)
    for bucket in range(buckets):
        parts = []
        for bounds in runs:
            scratch.seek(int(bounds[bucket]) * PIECE.itemsize)
            parts.append(scratch.read(int(bounds[bucket + 1] - bounds[bucket]) * PIECE.itemsize))
        pieces = np.frombuffer(b"".join(parts), PIECE)
        pieces = pieces[np.argsort(pieces["key"])]
        # Equal records have equal keys, and would otherwise all land in one row.
        copy_number = positions_within(np.unique(pieces["key"], return_counts=True)[1])
        yield pieces[np.argsort(mix(pieces["key"] + copy_number.astype(np.uint64)))]


def _regroup(chunks: Iterable[Pieces], size: int) -> Iterator[Pieces]:
    held, count = [], 0
    for chunk in chunks:
        held.append(chunk)
        if (count := count + len(chunk)) >= size:
            yield np.concatenate(held)
            held, count = [], 0
    if held:
        yield np.concatenate(held)


def pack(pieces: Pieces, max_length: int) -> tuple[Pieces, list[int]]:
    """The pieces in the order of their rows, and how many each row has."""
    rows = list(_fill_rows(pieces["count"].tolist(), (pieces["prompt"] == 0).tolist(), max_length))
    count, index, skipped = np.array(list(itertools.chain.from_iterable(rows)), np.int64).reshape(-1, 3).T
    packed = pieces[index]
    packed["count"] = count
    packed["offset"] += skipped.astype(np.uint64)
    return packed, list(map(len, rows))


def _fill_rows(counts: list[int], splittable: list[bool], max_length: int) -> Iterator[list[Span]]:
    """Each row starts with the piece that has waited longest, and is filled from a window of those behind it."""
    upcoming = ((count, index, 0) for index, count in enumerate(counts))
    window: list[Span] = []
    held = 0
    while True:
        while (len(window) < WINDOW_PIECES or held < WINDOW_ROWS * max_length) and (span := next(upcoming, None)):
            if span[0] == max_length:
                yield [span]
            else:
                window.append(span)
                held += span[0]
        if not window:
            return
        row = [window.pop(0)]
        row += [window.pop(at) for at in _best_fill(window, max_length - row[0][0])]
        gap = max_length - sum(span[0] for span in row)
        if gap > TOLERATED_GAP * max_length:
            # The longest, whose two halves keep the most context.
            choices = [at for at, span in enumerate(window) if splittable[span[1]] and span[0] > gap]
            if choices:
                at = max(choices, key=lambda at: window[at][0])
                count, index, skipped = window[at]
                row.append((gap, index, skipped))
                window[at], gap = (count - gap, index, skipped + gap), 0
        held -= max_length - gap
        yield row


def _best_fill(window: list[Span], gap: int) -> list[int]:
    """The places, last first, of the earliest spans whose sum comes closest to `gap`: a subset sum on bits."""
    fits, reachable = (2 << gap) - 1, [1]
    for count, _, _ in window:
        if reachable[-1] >> gap:
            break
        reachable.append((reachable[-1] | reachable[-1] << count) & fits)
    total, chosen = reachable[-1].bit_length() - 1, []
    for at in reversed(range(len(reachable) - 1)):
        if not reachable[at] >> total & 1:
            chosen.append(at)
            total -= window[at][0]
    return chosen
