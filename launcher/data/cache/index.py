"""One source's rows: an index into its shards, built once, and read at any place in constant time."""

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.data.cache.shards import TOKEN_BYTES, read_index
from launcher.data.sampling.packing import pack, shuffled_buckets
from launcher.data.sampling.pieces import PIECE, Cutting, Pieces, cut_records
from launcher.data.sampling.shuffle import MASK
from launcher.data.tokenizers.encode import Tokens
from launcher.errors import LaunchError
from launcher.storage import Json, read_json, replacing, write_json

Shards = list[tuple[Path, Json]]
OPEN_FILES = 64


@dataclass(frozen=True)
class Layout:
    """Which records become rows, and how."""

    cutting: Cutting
    packing: bool
    held_out: float = 0
    """The share of records, chosen by their hash, that is for evaluation."""
    is_held_out: bool = False
    num_samples: int | None = None


def build_rows(prefix: Path, shards: Shards, layout: Layout, alive: Callable[[], None]) -> None:
    low, high = _hash_range(shards, layout)

    def chunks(notes: Counter[str], totals: Counter[str]) -> Iterator[Pieces]:
        for number, (path, footer) in enumerate(shards):
            for records, offsets in read_index(path, footer):
                chosen = (records["hash"] >= low) & (records["hash"] <= high)
                totals.update(records=int(chosen.sum()), hash=int(records["hash"][chosen].sum()))
                yield cut_records(records[chosen], offsets[chosen], number, layout.cutting, notes)
                alive()

    notes: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    total = sum(map(len, chunks(notes, totals)))
    with (
        tempfile.TemporaryFile(dir=prefix.parent) as scratch,
        replacing(prefix.with_suffix(".pieces")) as pieces_file,
        replacing(prefix.with_suffix(".rows")) as rows_file,
    ):
        rows_file.write(bytes(8))
        for bucket in shuffled_buckets(chunks(Counter(), Counter()), total, scratch):
            pieces, sizes = pack(bucket, layout.cutting.max_length) if layout.packing else (bucket, [1] * len(bucket))
            pieces_file.write(pieces.tobytes())
            rows_file.write((totals["pieces"] + np.cumsum(sizes)).astype("<u8").tobytes())
            totals.update(pieces=len(pieces), rows=len(sizes), tokens=int(pieces["count"].sum(dtype=np.uint64)))
            alive()
    for _, footer in shards:
        notes += Counter({f"dropped: {reason}": count for reason, count in footer["dropped"].items()})
    if left_out := sum(footer["records"] for _, footer in shards) - totals["records"]:
        notes["held out, or beyond num_samples"] = left_out
    summary = {name: totals[name] for name in ("records", "rows", "pieces", "tokens")} | {
        "hash": f"{totals['hash'] & MASK:016x}",
        "notes": notes,
        "broken": sum(footer["broken"] for _, footer in shards),
        "errors": [error for _, footer in shards for error in footer["errors"]][:3],
        "shards": [[os.path.relpath(path, prefix.parent), path.stat().st_size] for path, _ in shards],
    }
    write_json(prefix.with_suffix(".json"), summary)


def _hash_range(shards: Shards, layout: Layout) -> tuple[int, int]:
    boundary = int(layout.held_out * MASK)
    if layout.is_held_out:
        return 0, boundary - 1
    smallest = np.empty(0, np.uint64)
    if layout.num_samples:
        for records, _ in (chunk for path, footer in shards for chunk in read_index(path, footer)):
            hashes = records["hash"]
            smallest = np.sort(np.append(smallest, hashes[hashes >= boundary]))[: layout.num_samples]
    return boundary, int(smallest[-1]) if len(smallest) else MASK


def whole_summary(prefix: Path) -> Json | None:
    """The summary of the rows at `prefix`, unless they or a shard that they need have been removed or cut."""
    summary = read_json(prefix.with_suffix(".json"))
    if not summary:
        return None
    sizes = {prefix.parent / name: size for name, size in summary["shards"]} | {
        prefix.with_suffix(".pieces"): summary["pieces"] * PIECE.itemsize,
        prefix.with_suffix(".rows"): (summary["rows"] + 1) * 8,
    }
    try:
        return summary if all(path.stat().st_size == size for path, size in sizes.items()) else None
    except OSError:
        return None


class SourceRows:
    """Reads with pread: unlike a mapping it adds nothing to the process's memory, and fails with an error."""

    def __init__(self, name: str, prefix: Path, summary: Json) -> None:
        self.name, self.summary = name, summary
        self.rows: int = summary["rows"]
        self.tokens: int = summary["tokens"]
        self._shards = [prefix.parent / shard for shard, _ in summary["shards"]]
        self._pieces, self._rows = prefix.with_suffix(".pieces"), prefix.with_suffix(".rows")
        self._open: dict[Path, _File] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return SourceRows, (self.name, self._rows.with_suffix(""), self.summary)

    def read(self, row: int) -> list[Tokens]:
        """The tokens of each piece: its inputs, and one more as the last target."""
        first, end = np.frombuffer(self._read(self._rows, row * 8, 16), "<u8").tolist()
        pieces = np.frombuffer(self._read(self._pieces, first * PIECE.itemsize, (end - first) * PIECE.itemsize), PIECE)
        documents = []
        for _, offset, shard, count, _, hole_at, hole in pieces.tolist():
            raw = self._read(self._shards[shard], offset * TOKEN_BYTES, (count + 1 + hole) * TOKEN_BYTES)
            tokens = np.frombuffer(raw, "<u4")
            documents.append(np.delete(tokens, slice(hole_at, hole_at + hole)) if hole else tokens)
        return documents

    def _read(self, path: Path, offset: int, size: int) -> bytes:
        try:
            if not (file := self._open.get(path)):
                with self._lock:
                    if len(self._open) >= OPEN_FILES:
                        del self._open[next(iter(self._open))]
                    file = self._open[path] = _File(os.open(path, os.O_RDONLY))
            raw = os.pread(file.descriptor, size, offset)
        except FileNotFoundError:
            raw = b""
        if len(raw) != size:
            raise LaunchError(f"The token cache's {path} was removed or cut.", "Launch again; it will be rebuilt.")
        return raw


@dataclass
class _File:
    """Closed only once no thread is reading from it."""

    descriptor: int

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)
