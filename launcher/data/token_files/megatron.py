"""Megatron's .idx: where each document starts in the .bin beside it. Only the part that a row needs is read.

After the header come three arrays: each sequence's length in tokens, each one's offset in bytes, and the sequence with
which each document starts, followed by the number of sequences.
"""

import bisect
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.cache.blocks import BlockFile
from launcher.errors import InputError

SIGNATURE = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
"""The signature, the version, the ids' type, the number of sequences, and the length of the third array."""
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LENGTH, NUMBER = np.dtype("<i4"), np.dtype("<i8")
# At the start, so many stretches of so many sequences are checked; the others when they are read.
STRETCHES, STRETCH = 16, 2**12
MAKE_AGAIN = "Copy both files again, or make them again with a current preprocess_data.py."


class MegatronIndex:
    def __init__(self, path: str, tokens_path: str, tokens_bytes: int) -> None:
        """Raises InputError, as reading does for what only shows then."""
        self.path = path
        self._file = BlockFile(Path(path).absolute(), None)
        size = os.path.getsize(path)
        header = self._file.read(0, min(size, HEADER.size)).ljust(HEADER.size, b"\0")
        signature, version, type_code, self._sequences, bounds = HEADER.unpack(header)
        if signature != SIGNATURE or version != 1:
            hint = f"Make it with Megatron's mmap format; or remove it, to read {tokens_path} as one stream of ids."
            raise InputError(f"{path} is not an index of Megatron's, version 1.", hint)
        if type_code not in TYPES:
            raise InputError(f"{path} says that its tokens are not integers.", MAKE_AGAIN)
        self.dtype: np.dtype[Any] = np.dtype(TYPES[type_code])
        self.documents: int = bounds - 1
        self._offsets_at = HEADER.size + self._sequences * LENGTH.itemsize
        self._bounds_at = self._offsets_at + self._sequences * NUMBER.itemsize
        expected = self._bounds_at + bounds * NUMBER.itemsize
        if size == expected + self._sequences != expected:
            raise InputError(f"{path} is of a multimodal dataset, and only text is trained.", "Index the text alone.")
        if size != expected or not bounds:
            raise InputError(f"{path} has {size:,} bytes, but its header needs {expected:,}.", MAKE_AGAIN)

        end = 0
        if self._sequences:
            last = max(0, self._sequences - STRETCH)
            for first in sorted({last * number // (STRETCHES - 1) for number in range(STRETCHES)}):
                end = int(self._offsets(first, min(self._sequences, first + STRETCH))[-1])
        if end != tokens_bytes:
            raise InputError(f"{tokens_path} has {tokens_bytes:,} bytes, but {path} lists {end:,}.", MAKE_AGAIN)
        self._tokens_bytes = tokens_bytes

    def document_starts(self, first: int, end: int) -> list[int]:
        """Those from token `first` to before `end`."""
        size, documents = self.dtype.itemsize, range(self.documents)
        lowest = bisect.bisect_left(documents, first * size, key=self._start_of)
        beyond = bisect.bisect_left(documents, end * size, lowest, key=self._start_of)
        if lowest == beyond:
            return []
        sequences = self._bounds(lowest, beyond)
        offsets = self._offsets(int(sequences[0]), min(self._sequences, int(sequences[-1]) + 1))
        starts = np.unique(offsets[sequences - sequences[0]]) // size  # An empty document starts where the next does.
        return [start for start in starts.tolist() if first <= start < end]

    def _start_of(self, document: int) -> int:
        """In bytes."""
        sequence = int(self._bounds(document, document + 1)[0])
        if sequence == self._sequences:
            return self._tokens_bytes
        return int(self._read(self._offsets_at, NUMBER, sequence, sequence + 1)[0])

    def _bounds(self, first: int, end: int) -> NDArray[np.int64]:
        bounds = self._read(self._bounds_at, NUMBER, first, end)
        if bounds[0] < 0 or bounds[-1] > self._sequences or (np.diff(bounds) < 0).any():
            raise InputError(f"{self.path} is damaged near document {first:,}.", MAKE_AGAIN)
        return bounds

    def _offsets(self, first: int, end: int) -> NDArray[np.int64]:
        """[end - first + 1]: the byte at which each of those sequences starts, and that at which the last ends."""
        stored = self._read(self._offsets_at, NUMBER, first, min(self._sequences, end + 1))
        lengths = self._read(HEADER.size, LENGTH, first, end)
        summed = np.cumsum(np.append(stored[0] if first else 0, lengths * self.dtype.itemsize))
        is_wrong = np.append(stored != summed[: len(stored)], False)
        is_wrong[: len(lengths)] |= lengths < 0
        if is_wrong.any() or stored[0] < 0:
            raise InputError(
                f"{self.path} is damaged: the offset of sequence {first + int(is_wrong.argmax()):,} is not the sum of "
                "the lengths before it.",
                f"Some writers overflowed beyond 2 GiB. {MAKE_AGAIN}",
            )
        return summed

    def _read(self, at: int, dtype: np.dtype[Any], first: int, end: int) -> NDArray[np.int64]:
        content = self._file.read(at + first * dtype.itemsize, (end - first) * dtype.itemsize)
        return np.frombuffer(content, dtype).astype(np.int64)
