"""One source's rows: an index into its shards, built once, and read at any place in constant time.

It is three files. `.pieces` lists the pieces in the order of their rows, `.rows` holds where each row's pieces start,
and `.json` is the summary, which is written last.
"""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from launcher.data.cache.blocks import BlockFile, BlockWriter, CacheError, table_bytes
from launcher.data.cache.shards import ERRORS_KEPT, Shard, read_tokens
from launcher.data.sampling.packing import pack, shuffled_buckets
from launcher.data.sampling.pieces import PIECE, CuttingRules, Pieces, RecordFate, cut_records
from launcher.data.sampling.shuffle import MASK
from launcher.data.sources.records import DropReason
from launcher.data.tokenizers.encode import Tokens
from launcher.formats import ROW_INDEX
from launcher.retry import retrying
from launcher.shared_fs import fresh_stat
from launcher.storage import RecordFile, replacing

ROW_START = np.dtype("<u8")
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
    checked_bytes: list[int | None] | None = None
    """How much of each shard its checksums cover. None in version 1, whose own files have none either."""

    @classmethod
    def of_plain_rows(
        cls, hash: str, rows: int, tokens: int, end_ids: tuple[int, ...] = (), records: int = 0
    ) -> "RowSummary":
        """For rows that are not in the cache."""
        sizes = {"records": records, "rows": rows, "pieces": rows, "tokens": tokens, "broken": 0}
        return cls.model_validate(sizes | {"hash": hash, "notes": {}, "errors": [], "shards": [], "end_ids": end_ids})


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
            left_out = shard.read_left_out()
            answers = left_out["answers"][(left_out["hash"] >= lowest) & (left_out["hash"] <= highest)]
            census.fates += Counter({RecordFate.OUT_OF_REACH: int(answers.sum())})

    # The shuffle must know the number of pieces beforehand, so the records are cut twice.
    census = _Census()
    total = sum(len(chunk) for chunk in chunks(census))
    row_count = piece_count = token_count = 0
    with (
        tempfile.TemporaryFile(dir=prefix.parent) as scratch,
        replacing(prefix.with_suffix(".pieces")) as raw_pieces_file,
        replacing(prefix.with_suffix(".rows")) as raw_rows_file,
    ):
        pieces_file, rows_file = BlockWriter(raw_pieces_file), BlockWriter(raw_rows_file)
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
        pieces_file.finish()
        rows_file.finish()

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
        checked_bytes=[shard.checked_bytes for shard in shards],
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
    for path, size in _index_sizes(prefix, summary).items():
        sizes[path] = size if summary.checked_bytes is None else size + table_bytes(size)
    try:
        is_whole = retrying(lambda: all(_has_size(*expected) for expected in sizes.items()), f"read {prefix.parent}")
    except OSError:
        return None
    return summary if is_whole else None


def _has_size(path: Path, size: int) -> bool:
    with contextlib.suppress(FileNotFoundError):
        if path.stat().st_size == size:
            return True
    return fresh_stat(path).st_size == size


def _index_sizes(prefix: Path, summary: RowSummary) -> dict[Path, int]:
    """Of `.pieces` and `.rows`, without their checksums."""
    return {
        prefix.with_suffix(".pieces"): summary.pieces * PIECE.itemsize,
        prefix.with_suffix(".rows"): (summary.rows + 1) * ROW_START.itemsize,
    }


def suspicion_mark(prefix: Path) -> Path:
    """While this exists, the rows are not used before all of their files have been checked."""
    return prefix.with_suffix(".suspect")


class SourceRows:
    def __init__(self, name: str, prefix: Path, summary: RowSummary) -> None:
        self.name = name
        self.summary = summary
        self.rows = summary.rows
        self.tokens = summary.tokens
        self.prefix = prefix
        is_checked = summary.checked_bytes is not None
        self._shards = [
            BlockFile(prefix.parent / shard, size)
            for (shard, _), size in zip(
                summary.shards, summary.checked_bytes or [None] * len(summary.shards), strict=True
            )
        ]
        self._pieces, self._row_starts = (
            BlockFile(path, size if is_checked else None) for path, size in _index_sizes(prefix, summary).items()
        )

    def shards(self) -> list[Shard]:
        return [shard for file in self._shards if (shard := Shard.open(file.path))]

    def highest_id(self) -> int:
        return max(shard.highest_id() for shard in self.shards())

    def longest(self) -> int:
        """The positions that its longest record would take. This reads the index of every shard."""
        indexes = (records for shard in self.shards() for records, _ in shard.read_index())
        return max((int(records["length"].max()) for records in indexes), default=1) - 1

    def longest_left_out(self) -> int:
        """An estimate of the same for the answers that were never tokenised. 0 if there are none."""
        return max((int(shard.read_left_out()["longest"].max(initial=0)) for shard in self.shards()), default=0)

    def damaged_files(self, on_chunk: Callable[[], None] = lambda: None) -> Iterator[Path]:
        """Reads every byte. A file that is gone counts too."""
        for file in (self._pieces, self._row_starts):
            if not file.path.exists() or file.is_damaged(on_chunk):
                yield file.path
        for file in self._shards:
            shard = Shard.open(file.path)
            if not shard or shard.is_damaged(on_chunk):
                yield file.path

    def read(self, row: int) -> list[Tokens]:
        """As `Rows.read` says."""
        try:
            return self._read(row)
        except CacheError as error:
            if error.path:
                with contextlib.suppress(OSError):
                    suspicion_mark(self.prefix).touch()
            raise

    def _read(self, row: int) -> list[Tokens]:
        bounds = self._row_starts.read(row * ROW_START.itemsize, 2 * ROW_START.itemsize)
        first, end = np.frombuffer(bounds, ROW_START).tolist()
        pieces = self._pieces.read(first * PIECE.itemsize, (end - first) * PIECE.itemsize)
        documents = []
        for _key, offset, shard, count, _prompt, hole_at, hole in np.frombuffer(pieces, PIECE).tolist():
            tokens = read_tokens(self._shards[shard], offset, count + 1 + hole)
            documents.append(np.delete(tokens, slice(hole_at, hole_at + hole)) if hole else tokens)
        return documents
