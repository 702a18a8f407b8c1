"""A shard of the token cache: its tokens, an index of its records, a list of the conversations that lost answers,
checksums, a JSON footer and that one's length.
"""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from launcher.data.cache.blocks import BlockFile, BlockWriter, table_bytes
from launcher.data.documents import NO_FAMILY, Encoded, LeftOut
from launcher.data.sampling.shuffle import mix, positions_within
from launcher.data.sources.records import DropReason, NumberedRecord
from launcher.data.tokenizers.encode import NO_LOSS, Tokens
from launcher.formats import TOKEN_SHARD
from launcher.retry import retrying
from launcher.shared_fs import open_fresh
from launcher.storage import Record, parse_json, versioned

# `prompt` counts the tokens between the first, which is never predicted, and the first that bears loss.
RECORD = np.dtype([("length", "<u4"), ("prompt", "<u4"), ("hash", "<u8")])
RecordIndex = NDArray[np.void]
"""[records] of RECORD."""
# The fields of `documents.LeftOut`. The hash has the top that its conversation's records have.
LEFT_OUT = np.dtype([("hash", "<u8"), ("answers", "<u4"), ("longest", "<u4")])
TOKEN_BYTES = 4
FOOTER_LENGTH_BYTES = 8
INDEX_CHUNK_RECORDS = 2**15
ERRORS_KEPT = 3
LONGEST_FOOTER_BYTES = 2**20
SCAN_TOKENS = 2**22
OWN_HASH_BITS = np.uint64(32)


class ShardFooter(Record):
    tokens: int
    records: int
    items: int
    """The records that were read for this shard, the broken and dropped ones too. The next shard starts after them."""
    broken: int
    errors: list[str]
    """Where the first few broken records are, and why."""
    dropped: dict[DropReason, int]
    last: bool
    """Whether its part of the file ends here."""
    encoding_guess: str | None = None
    """What to tell the user of the file's encoding, in its first shard; else empty. Version 1 may not say: None."""
    end_ids: tuple[int, ...] = ()
    """The tokens in which its chats' answers end. Empty if it has no chats."""
    highest_id: int | None = None
    """Version 1 does not say."""
    has_checksums: bool = False
    abridged: int = 0
    """The conversations that have answers left out."""
    next_needs_reach: bool = False
    """Whether the part's later shards are each for one length of row."""

    @property
    def payload_bytes(self) -> int:
        return self.tokens * TOKEN_BYTES + self.records * RECORD.itemsize + self.abridged * LEFT_OUT.itemsize

    @property
    def usable(self) -> int:
        """Of the `items`. There are more `records` if a conversation became several."""
        return self.items - self.broken - sum(self.dropped.values())


@dataclass
class Tally:
    """What has become of the records that were read for a shard so far."""

    read: int = 0
    broken: int = 0
    errors: list[str] = field(default_factory=list)
    dropped: Counter[DropReason] = field(default_factory=Counter)
    reached_end: bool = False
    needs_reach: bool = False
    """Whether the part has come to a long conversation, here or in an earlier shard."""
    put_off: NumberedRecord | None = None
    """The first such conversation, which ends this shard and opens the next."""


def _hashes(tokens: Tokens, lengths: NDArray[np.int64]) -> NDArray[np.uint64]:
    """[records], of records that stand end to end."""
    # A sum does not see the order of its terms, so each token is hashed with its position.
    placed = positions_within(lengths).astype(np.uint64) << np.uint64(32) | tokens
    return mix(np.add.reduceat(mix(placed), np.cumsum(lengths) - lengths))


class ShardWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._blocks = BlockWriter(file)
        self.tokens = 0
        self.records = 0
        self.tally = Tally()
        self._index: list[RecordIndex] = []
        self._left_out: list[LeftOut] = []
        self._end_ids: set[int] = set()
        self._highest_id = 0

    def add(self, encoded: Encoded) -> None:
        """Append each document as a record. One with no target is dropped."""
        tokens, lengths, families = encoded.tokens, encoded.lengths, encoded.families
        starts = np.cumsum(lengths) - lengths
        targets = np.append(np.flatnonzero(tokens < NO_LOSS), len(tokens))  # The end closes the last record's search.
        first_target = targets[np.searchsorted(targets, starts)] - starts  # [records]
        has_target = first_target < lengths
        if not has_target.all():
            self.tally.dropped[DropReason.NOTHING_TO_LEARN] += int((~has_target).sum())
            tokens = tokens[np.repeat(has_target, lengths)]
            lengths = lengths[has_target]
            families = families[has_target]
            first_target = first_target[has_target]

        index = np.empty(len(lengths), RECORD)
        index["length"] = lengths
        index["prompt"] = first_target - 1
        hashes = _hashes(tokens, lengths)
        # Records are held out by the top of their hash. A family shares that, so no part of it leaks into training.
        shared = mix(families) << OWN_HASH_BITS | hashes >> OWN_HASH_BITS
        index["hash"] = np.where(families == NO_FAMILY, hashes, shared)

        self._blocks.write(tokens.astype("<u4", copy=False).data)
        self._index.append(index)
        self.tokens += len(tokens)
        self.records += len(index)
        self._left_out += encoded.left_out
        self._end_ids |= encoded.end_ids
        self._highest_id = int((tokens & ~NO_LOSS).max(initial=self._highest_id))

    def finish(self, encoding_guess: str) -> ShardFooter:
        """Write the index and the footer."""
        footer = ShardFooter(
            tokens=self.tokens,
            records=self.records,
            items=self.tally.read,
            broken=self.tally.broken,
            errors=self.tally.errors,
            dropped=self.tally.dropped,
            last=self.tally.reached_end,
            encoding_guess=encoding_guess,
            end_ids=tuple(sorted(self._end_ids)),
            highest_id=self._highest_id,
            has_checksums=True,
            abridged=len(self._left_out),
            next_needs_reach=self.tally.needs_reach,
        )
        text = json.dumps(versioned(footer.to_json(), TOKEN_SHARD)).encode()
        for index in self._index:
            self._blocks.write(index.tobytes())
        left_out = np.array([(one.family, one.answers, one.longest) for one in self._left_out], LEFT_OUT)
        left_out["hash"] = mix(left_out["hash"]) << OWN_HASH_BITS
        self._blocks.write(left_out.tobytes())
        self._blocks.finish()
        self.file.write(text + len(text).to_bytes(FOOTER_LENGTH_BYTES, "little"))
        return footer


@dataclass(frozen=True)
class Shard:
    path: Path
    footer: ShardFooter

    @classmethod
    def open(cls, path: Path) -> "Shard | None":
        """None for a shard that is missing, cut short or has a damaged footer, which is then simply made again."""
        try:
            footer_start, text = retrying(lambda: _read_footer(path), f"read {path}")
        except OSError:
            return None
        try:
            footer = ShardFooter.model_validate(parse_json(text, TOKEN_SHARD, path))
        except ValidationError:
            return None
        table = table_bytes(footer.payload_bytes) if footer.has_checksums else 0
        return cls(path, footer) if footer_start == footer.payload_bytes + table else None

    @property
    def checked_bytes(self) -> int | None:
        return self.footer.payload_bytes if self.footer.has_checksums else None

    def highest_id(self) -> int:
        if self.footer.highest_id is not None:
            return self.footer.highest_id
        file = BlockFile(self.path, self.checked_bytes)
        starts = range(0, self.footer.tokens, SCAN_TOKENS)
        chunks = (read_tokens(file, start, min(SCAN_TOKENS, self.footer.tokens - start)) for start in starts)
        return max((int((chunk & ~NO_LOSS).max()) for chunk in chunks), default=0)

    def read_index(self) -> Iterator[tuple[RecordIndex, NDArray[np.int64]]]:
        """Its records, some at a time, with the offset of each one's first token; both [records]."""
        offset = 0
        file = BlockFile(self.path, self.checked_bytes)
        for first in range(0, self.footer.records, INDEX_CHUNK_RECORDS):
            count = min(INDEX_CHUNK_RECORDS, self.footer.records - first)
            start = self.footer.tokens * TOKEN_BYTES + first * RECORD.itemsize
            index = np.frombuffer(file.read(start, count * RECORD.itemsize), RECORD)
            ends = offset + np.cumsum(index["length"], dtype=np.int64)
            yield index, ends - index["length"]
            offset = int(ends[-1])
        file.close()

    def read_left_out(self) -> NDArray[np.void]:
        """[abridged] of LEFT_OUT."""
        size = self.footer.abridged * LEFT_OUT.itemsize
        if not size:
            return np.empty(0, LEFT_OUT)
        with contextlib.closing(BlockFile(self.path, self.checked_bytes)) as file:
            return np.frombuffer(file.read(self.footer.payload_bytes - size, size), LEFT_OUT)

    def is_damaged(self, on_chunk: Callable[[], None] = lambda: None) -> bool:
        """Reads all of it. One of version 1 has no checksums, but the hash of each record serves as well."""
        file = BlockFile(self.path, self.checked_bytes)
        if self.footer.has_checksums:
            return file.is_damaged(on_chunk)
        for index, offsets in self.read_index():
            if offsets[-1] + index["length"][-1] > self.footer.tokens or not index["length"].all():
                return True
            for some in np.split(np.arange(len(index)), np.flatnonzero(np.diff(offsets // SCAN_TOKENS)) + 1):
                lengths = index["length"][some].astype(np.int64)
                tokens = read_tokens(file, int(offsets[some[0]]), int(lengths.sum()))
                if (_hashes(tokens, lengths) != index["hash"][some]).any():
                    return True
                on_chunk()
        return False


def read_tokens(file: BlockFile, first: int, count: int) -> Tokens:
    return np.frombuffer(file.read(first * TOKEN_BYTES, count * TOKEN_BYTES), "<u4")


def _read_footer(path: Path) -> tuple[int, bytes]:
    """Where it starts, and its text."""
    with open_fresh(path) as file:
        footer_end = file.seek(max(0, os.fstat(file.fileno()).st_size - FOOTER_LENGTH_BYTES))
        length = min(int.from_bytes(file.read(), "little"), footer_end, LONGEST_FOOTER_BYTES)
        return file.seek(footer_end - length), file.read(length)
