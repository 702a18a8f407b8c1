"""One source's rows: an index into its shards, built once, and read at any place in constant time.

It is three files. `.pieces` lists the pieces in the order of their rows, `.rows` holds where each row's pieces start,
and `.json` is the summary, which is written last.
"""

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from launcher.data.cache.shards import ERRORS_KEPT, TOKEN_BYTES, Shard
from launcher.data.sampling.packing import pack, shuffled_buckets
from launcher.data.sampling.pieces import PIECE, CuttingRules, Pieces, RecordFate, cut_records
from launcher.data.sampling.shuffle import MASK
from launcher.data.sources.records import DropReason
from launcher.data.tokenizers.encode import Tokens
from launcher.errors import LaunchError
from launcher.formats import ROW_INDEX
from launcher.storage import RecordFile, replacing

ROW_START = np.dtype("<u8")
OPEN_FILES = 64
FATE_OF_DROPPED = {
    DropReason.NOTHING_TO_LEARN: RecordFate.NOTHING_TO_LEARN,
    DropReason.NO_WEIGHT: RecordFate.NO_WEIGHT,
    DropReason.BY_TRANSFORM: RecordFate.SKIPPED_BY_TRANSFORM,
}


@dataclass(frozen=True)
class RowLayout:
    """Which records become rows, and how. A new field has to join `keys.row_key`."""

    cutting: CuttingRules
    packing: bool
    held_out_share: float = 0
    """The share of records, chosen by their hash, that is for evaluation."""
    is_held_out: bool = False
    """Whether these rows are that share, or the rest."""
    num_samples: int | None = None


class RowSummary(RecordFile):
    FORMAT = ROW_INDEX

    records: int
    rows: int
    pieces: int
    tokens: int
    hash: str
    """Of the records, whatever their order."""
    notes: dict[RecordFate, int]
    broken: int
    errors: list[str]
    shards: list[tuple[str, int]]
    """Each one's path from the summary's folder, and its size."""
    encoding_guesses: list[str] | None = None
    """A line for each file that was not read as Unicode. Version 1 may not say: None."""
    end_ids: tuple[int, ...] = ()
    """The tokens in which its chats' answers end. Empty if it has no chats."""


@dataclass
class _Census:
    """What a pass over the shards' records has met."""

    records: int = 0
    hash: int = 0
    fates: Counter[RecordFate] = field(default_factory=Counter)


def build_rows(prefix: Path, shards: list[Shard], layout: RowLayout, on_chunk: Callable[[], None]) -> None:
    """Write the index at `prefix`. The pieces are never all in memory."""
    lowest, highest = _hash_range(shards, layout)

    def chunks(census: _Census) -> Iterator[Pieces]:
        for number, shard in enumerate(shards):
            for records, offsets in shard.read_index():
                chosen = (records["hash"] >= lowest) & (records["hash"] <= highest)
                census.records += int(chosen.sum())
                census.hash += int(records["hash"][chosen].sum())
                pieces, fates = cut_records(records[chosen], offsets[chosen], number, layout.cutting)
                census.fates += fates
                yield pieces
                on_chunk()

    # The shuffle must know the number of pieces beforehand, so the records are cut twice.
    census = _Census()
    total = sum(len(chunk) for chunk in chunks(census))
    row_count = piece_count = token_count = 0
    with (
        tempfile.TemporaryFile(dir=prefix.parent) as scratch,
        replacing(prefix.with_suffix(".pieces")) as pieces_file,
        replacing(prefix.with_suffix(".rows")) as rows_file,
    ):
        rows_file.write(bytes(ROW_START.itemsize))
        for pieces in shuffled_buckets(chunks(_Census()), total, scratch):
            if layout.packing:
                pieces, pieces_per_row = pack(pieces, layout.cutting.max_length)
            else:
                pieces_per_row = [1] * len(pieces)
            pieces_file.write(pieces.tobytes())
            rows_file.write((piece_count + np.cumsum(pieces_per_row)).astype(ROW_START).tobytes())
            row_count += len(pieces_per_row)
            piece_count += len(pieces)
            token_count += int(pieces["count"].sum(dtype=np.uint64))
            on_chunk()

    summary = RowSummary(
        records=census.records,
        rows=row_count,
        pieces=piece_count,
        tokens=token_count,
        hash=f"{census.hash & MASK:016x}",
        notes=_all_fates(census, shards),
        broken=sum(shard.footer.broken for shard in shards),
        errors=[error for shard in shards for error in shard.footer.errors][:ERRORS_KEPT],
        shards=[(os.path.relpath(shard.path, prefix.parent), shard.path.stat().st_size) for shard in shards],
        encoding_guesses=[shard.footer.encoding_guess for shard in shards if shard.footer.encoding_guess],
        end_ids=tuple(sorted({id for shard in shards for id in shard.footer.end_ids})),
    )
    summary.write(prefix.with_suffix(".json"))


def _hash_range(shards: list[Shard], layout: RowLayout) -> tuple[int, int]:
    """The lowest and highest hash of the records to take. By hash, so that their order and files do not matter."""
    boundary = int(layout.held_out_share * MASK)
    if layout.is_held_out:
        return 0, boundary - 1
    smallest = np.empty(0, np.uint64)
    if layout.num_samples:
        for shard in shards:
            for records, _ in shard.read_index():
                hashes = records["hash"]
                smallest = np.sort(np.append(smallest, hashes[hashes >= boundary]))[: layout.num_samples]
    return boundary, int(smallest[-1]) if len(smallest) else MASK


def _all_fates(census: _Census, shards: list[Shard]) -> Counter[RecordFate]:
    fates = census.fates.copy()
    for shard in shards:
        for reason, count in shard.footer.dropped.items():
            fates[FATE_OF_DROPPED[reason]] += count
    not_chosen = sum(shard.footer.records for shard in shards) - census.records
    if not_chosen:
        fates[RecordFate.NOT_CHOSEN] = not_chosen
    further = sum(shard.footer.records - shard.footer.usable for shard in shards)
    if further:
        fates[RecordFate.FURTHER_EXAMPLE] = further
    return fates


def whole_summary(prefix: Path) -> RowSummary | None:
    """The summary of the rows at `prefix`, unless they or a shard that they need have been removed or cut."""
    summary = RowSummary.read(prefix.with_suffix(".json"))
    if summary is None:
        return None
    sizes = {prefix.parent / name: size for name, size in summary.shards}
    sizes[prefix.with_suffix(".pieces")] = summary.pieces * PIECE.itemsize
    sizes[prefix.with_suffix(".rows")] = (summary.rows + 1) * ROW_START.itemsize
    try:
        return summary if all(path.stat().st_size == size for path, size in sizes.items()) else None
    except OSError:
        return None


class SourceRows:
    """Reads with pread: unlike a mapping it adds nothing to the process's memory, and fails with an error."""

    def __init__(self, name: str, prefix: Path, summary: RowSummary) -> None:
        self.name = name
        self.summary = summary
        self.rows = summary.rows
        self.tokens = summary.tokens
        self._prefix = prefix
        self._shard_paths = [prefix.parent / shard for shard, _ in summary.shards]
        self._pieces_path = prefix.with_suffix(".pieces")
        self._rows_path = prefix.with_suffix(".rows")
        self._open: dict[Path, _OpenFile] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        # Descriptors and a lock mean nothing in another process.
        return SourceRows, (self.name, self._prefix, self.summary)

    def shards(self) -> list[Shard]:
        return [shard for path in self._shard_paths if (shard := Shard.open(path))]

    def longest(self) -> int:
        """The positions that its longest record would take. This reads the index of every shard."""
        indexes = (records for shard in self.shards() for records, _ in shard.read_index())
        return max((int(records["length"].max()) for records in indexes), default=1) - 1

    def read(self, row: int) -> list[Tokens]:
        """The tokens of each piece, [count + 1]: its inputs, and one more as the last target. Safe in any thread."""
        bounds = self._read(self._rows_path, row * ROW_START.itemsize, 2 * ROW_START.itemsize)
        first, end = np.frombuffer(bounds, ROW_START).tolist()
        pieces = self._read(self._pieces_path, first * PIECE.itemsize, (end - first) * PIECE.itemsize)
        documents = []
        for _key, offset, shard, count, _prompt, hole_at, hole in np.frombuffer(pieces, PIECE).tolist():
            raw = self._read(self._shard_paths[shard], offset * TOKEN_BYTES, (count + 1 + hole) * TOKEN_BYTES)
            tokens = np.frombuffer(raw, "<u4")
            documents.append(np.delete(tokens, slice(hole_at, hole_at + hole)) if hole else tokens)
        return documents

    def _read(self, path: Path, offset: int, size: int) -> bytes:
        try:
            file = self._open.get(path) or self._open_file(path)
            raw = os.pread(file.descriptor, size, offset)
        except FileNotFoundError:
            raw = b""
        if len(raw) != size:
            raise LaunchError(f"The token cache's {path} was removed or cut.", "Launch again; it will be rebuilt.")
        return raw

    def _open_file(self, path: Path) -> "_OpenFile":
        with self._lock:
            if len(self._open) >= OPEN_FILES:
                oldest = next(iter(self._open))
                del self._open[oldest]
            file = _OpenFile(os.open(path, os.O_RDONLY))
            self._open[path] = file
            return file


@dataclass
class _OpenFile:
    """Closed only once no thread is reading from it."""

    descriptor: int

    # `os` may be gone by the time that the interpreter's exit calls this.
    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)
