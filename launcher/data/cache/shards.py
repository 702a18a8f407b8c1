"""The token cache's one kind of file: tokens, an index of records, a JSON footer, and the footer's length."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from launcher.data.sampling.shuffle import mix, positions_within
from launcher.data.tokenizers.encode import NO_LOSS, Tokens
from launcher.storage import FORMAT, Json

# `prompt` counts the tokens between the first, which is never predicted, and the first that bears loss.
RECORD = np.dtype([("length", "<u4"), ("prompt", "<u4"), ("hash", "<u8")])
TOKEN_BYTES = 4
FOOTER_LENGTH_BYTES = 8


class ShardWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.tokens, self.records = file, 0, 0
        self._index: list[NDArray[np.void]] = []

    def add(self, tokens: Tokens, lengths: NDArray[np.int64]) -> int:
        """Returns how many records were left out, since none of their tokens bears loss."""
        starts, total = np.cumsum(lengths) - lengths, len(lengths)
        targets = np.append(np.flatnonzero(tokens < NO_LOSS), len(tokens))
        first_target = targets[np.searchsorted(targets, starts)] - starts
        if not (kept := first_target < lengths).all():
            tokens, lengths, first_target = (
                tokens[np.repeat(kept, lengths)],
                lengths[kept],
                first_target[kept],
            )
            starts = np.cumsum(lengths) - lengths
        index = np.empty(len(lengths), RECORD)
        index["length"], index["prompt"] = lengths, first_target - 1
        placed = positions_within(lengths).astype(np.uint64) << np.uint64(32) | tokens
        index["hash"] = mix(np.add.reduceat(mix(placed), starts))
        self.file.write(tokens.astype("<u4", copy=False).data)
        self._index.append(index)
        self.tokens, self.records = self.tokens + len(tokens), self.records + len(index)
        return total - len(index)

    def finish(self, footer: Json) -> Json:
        footer = {"format": FORMAT, "tokens": self.tokens, "records": self.records, **footer}
        text = json.dumps(footer).encode()
        self.file.writelines(index.tobytes() for index in self._index)
        self.file.write(text + len(text).to_bytes(FOOTER_LENGTH_BYTES, "little"))
        return footer


def read_footer(path: Path) -> Json | None:
    """None for a shard that is missing or cut short, which is then simply made again."""
    try:
        with path.open("rb") as file:
            end = file.seek(-FOOTER_LENGTH_BYTES, os.SEEK_END)
            start = file.seek(end - int.from_bytes(file.read(), "little"))
            footer: Json = json.loads(file.read(end - start))
    except (OSError, ValueError, OverflowError):
        return None
    return footer if start == footer["tokens"] * TOKEN_BYTES + footer["records"] * RECORD.itemsize else None


def read_index(path: Path, footer: Json, chunk: int = 2**15) -> Iterator[tuple[NDArray[np.void], NDArray[np.int64]]]:
    """The shard's records, some at a time, with the offset of each one's first token."""
    offset = 0
    with path.open("rb") as file:
        file.seek(footer["tokens"] * TOKEN_BYTES)
        for first in range(0, footer["records"], chunk):
            index = np.fromfile(file, RECORD, min(chunk, footer["records"] - first))
            ends = offset + np.cumsum(index["length"], dtype=np.int64)
            yield index, ends - index["length"]
            offset = int(ends[-1])
