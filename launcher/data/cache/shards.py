"""A shard of the token cache: its tokens, an index of its records, a JSON footer, and the footer's length."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from launcher.data.documents import NO_FAMILY, Encoded
from launcher.data.sampling.shuffle import mix, positions_within
from launcher.data.sources.records import DropReason
from launcher.data.tokenizers.encode import NO_LOSS
from launcher.formats import TOKEN_SHARD
from launcher.storage import Record

# `prompt` counts the tokens between the first, which is never predicted, and the first that bears loss.
RECORD = np.dtype([("length", "<u4"), ("prompt", "<u4"), ("hash", "<u8")])
RecordIndex = NDArray[np.void]
"""[records] of RECORD."""
TOKEN_BYTES = 4
FOOTER_LENGTH_BYTES = 8
INDEX_CHUNK_RECORDS = 2**15
ERRORS_KEPT = 3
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


class ShardWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.tokens = 0
        self.records = 0
        self.tally = Tally()
        self._index: list[RecordIndex] = []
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
            starts = np.cumsum(lengths) - lengths

        index = np.empty(len(lengths), RECORD)
        index["length"] = lengths
        index["prompt"] = first_target - 1
        # A sum does not see the order of its terms, so each token is hashed with its position.
        placed = positions_within(lengths).astype(np.uint64) << np.uint64(32) | tokens
        hashes = mix(np.add.reduceat(mix(placed), starts))
        # Records are held out by the top of their hash. A family shares that, so no part of it leaks into training.
        shared = mix(families) << OWN_HASH_BITS | hashes >> OWN_HASH_BITS
        index["hash"] = np.where(families == NO_FAMILY, hashes, shared)

        self.file.write(tokens.astype("<u4", copy=False).data)
        self._index.append(index)
        self.tokens += len(tokens)
        self.records += len(index)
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
        )
        text = json.dumps({"format": TOKEN_SHARD.version, **footer.to_json()}).encode()
        self.file.writelines(index.tobytes() for index in self._index)
        self.file.write(text + len(text).to_bytes(FOOTER_LENGTH_BYTES, "little"))
        return footer


@dataclass(frozen=True)
class Shard:
    path: Path
    footer: ShardFooter

    @classmethod
    def open(cls, path: Path) -> "Shard | None":
        """None for a shard that is missing or cut short, which is then simply made again."""
        try:
            with path.open("rb") as file:
                footer_end = file.seek(-FOOTER_LENGTH_BYTES, os.SEEK_END)
                footer_start = file.seek(footer_end - int.from_bytes(file.read(), "little"))
                content = json.loads(file.read(footer_end - footer_start))
        except (OSError, ValueError, OverflowError):
            return None
        if not isinstance(content, dict):
            return None
        TOKEN_SHARD.check(content.pop("format", 1), path)
        try:
            footer = ShardFooter.model_validate(content)
        except ValidationError:
            return None
        is_whole = footer_start == footer.tokens * TOKEN_BYTES + footer.records * RECORD.itemsize
        return cls(path, footer) if is_whole else None

    def highest_id(self) -> int:
        if self.footer.highest_id is not None:
            return self.footer.highest_id
        with self.path.open("rb") as file:
            counts = (
                min(SCAN_TOKENS, self.footer.tokens - start) for start in range(0, self.footer.tokens, SCAN_TOKENS)
            )
            return max((int((np.fromfile(file, "<u4", count) & ~NO_LOSS).max()) for count in counts), default=0)

    def read_index(self) -> Iterator[tuple[RecordIndex, NDArray[np.int64]]]:
        """Its records, some at a time, with the offset of each one's first token; both [records]."""
        offset = 0
        with self.path.open("rb") as file:
            file.seek(self.footer.tokens * TOKEN_BYTES)
            for first in range(0, self.footer.records, INDEX_CHUNK_RECORDS):
                index = np.fromfile(file, RECORD, min(INDEX_CHUNK_RECORDS, self.footer.records - first))
                ends = offset + np.cumsum(index["length"], dtype=np.int64)
                yield index, ends - index["length"]
                offset = int(ends[-1])
