"""Rows from token files: each is the next max_length + 1 ids of a file, cut where documents start.

Only a sample of the files is read at the start, so that takes the same time whatever their size.
"""

import bisect
import hashlib
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.config.dataset import DataSource, SourceOptions
from launcher.config.training import TokenType
from launcher.data.cache.blocks import CacheError
from launcher.data.cache.index import RowSummary
from launcher.data.config import DataConfig
from launcher.data.sources.files import find_files
from launcher.data.token_files.formats import TokenFile, open_token_file
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.encode import NO_LOSS, Tokens
from launcher.errors import FailureKind, InputError
from launcher.storage import Record

Ids = NDArray[np.integer[Any]]
# What is sampled is in the checkpoints' fingerprints, so these stay as they are.
SAMPLE_BLOCKS, FEWEST_BLOCKS_PER_FILE, BLOCK_IDS = 256, 3, 2**13
IDS_TO_TELL_WIDTH = 32


class TokenFileRequest(Record):
    """Checkpoints store this."""

    name: str
    path: str
    token_dtype: TokenType | None
    is_validation_split: bool
    held_out_share: float
    """Of the rows, from the end of the last file."""
    is_held_out: bool
    """Whether these rows are that share, or the rest."""


class TokenFileRows:
    def __init__(self, request: TokenFileRequest, config: DataConfig, tokenizer: Tokenizer) -> None:
        """Raises InputError."""
        if config.target_length:
            hint = "Name the pairs' text in a table or in JSON Lines."
            raise InputError(f"{request.path} holds token ids, and an encoder-decoder needs sources and targets.", hint)
        self.request = request
        self.name = request.name
        self._length = config.max_length
        self._vocabulary = config.vocabulary or tokenizer.size
        options = SourceOptions.from_values({"path": request.path, "token_dtype": request.token_dtype})
        found = find_files(DataSource(request.name, request.name, options))
        paths = found.evaluation if request.is_validation_split else found.train
        files = [open_token_file(path, request.token_dtype, self._vocabulary) for path in paths]
        self.files = [file for file in files if file.count > 1]
        if not self.files:
            raise InputError(f"{paths[0]} has no tokens to train on.", "Is it the right file?")

        sample = _Sample(tokenizer)
        for file in self.files:
            self._add_sample(file, sample)
        self._highest_id = sample.highest
        self.fits_tokenizer = sample.highest < tokenizer.size
        self._cuts = config.data.packing
        self._mark = sample.document_mark if self.fits_tokenizer else None

        # [files + 1]: the rows, and the positions, before each file.
        self._first_rows = [0, *itertools.accumulate(-(-(file.count - 1) // self._length) for file in self.files)]
        self._first_tokens = [0, *itertools.accumulate(file.count - 1 for file in self.files)]
        total = self._first_rows[-1]
        boundary = total - round(request.held_out_share * total)
        self._span = range(boundary, total) if request.is_held_out else range(boundary)
        self.rows = len(self._span)
        self.tokens = self._tokens_before(self._span.stop) - self._tokens_before(self._span.start)
        sample.digest.update(str([self._span.start, self._mark, [file.documents for file in self.files]]).encode())
        records = sum(file.documents or 1 for file in self.files) * self.rows // total
        self.summary = RowSummary.of_plain_rows(sample.digest.hexdigest()[:16], self.rows, self.tokens, records=records)

    def highest_id(self) -> int:
        """In the sample."""
        return self._highest_id

    def read(self, row: int) -> list[Tokens]:
        """As `Rows.read` says."""
        number, first = self._place(self._span[row])
        file = self.files[number]
        count = min(self._length + 1, file.count - first)
        try:
            tokens = self._checked(file, first, file.ids(first, count)).astype(np.uint32)
            starts = file.document_starts(first + 1, first + count) if self._cuts else []
        except InputError as error:
            raise CacheError(error.message, error.hint, FailureKind.INPUT, retryable=False) from None
        except CacheError as error:
            if error.kind is not FailureKind.DAMAGE:
                raise
            raise CacheError(f"{file.file.path} has become shorter, or is gone.", "Restore it.") from None

        # A piece's last target is the next piece's first input. A mark is a target too; a new document's start is not.
        if file.documents is None and self._cuts and self._mark is not None:
            cuts = np.flatnonzero(tokens[1:-1] == self._mark) + 1
        else:
            cuts = np.array(starts, np.int64) - first
            tokens[cuts] |= NO_LOSS
        bounds = sorted({0, *cuts.tolist(), count - 1})
        return [tokens[start : end + 1] for start, end in itertools.pairwise(bounds)]

    def _place(self, row: int) -> tuple[int, int]:
        """The number of its file, and of its first id in that."""
        number = bisect.bisect(self._first_rows, row) - 1
        return number, (row - self._first_rows[number]) * self._length

    def _tokens_before(self, row: int) -> int:
        number, first = self._place(row)
        return self._first_tokens[number] + first

    def _add_sample(self, file: TokenFile, sample: "_Sample") -> None:
        blocks = max(FEWEST_BLOCKS_PER_FILE, SAMPLE_BLOCKS // len(self.files))
        if file.count <= blocks * BLOCK_IDS:
            stretches = [(0, file.count)]
        else:  # At multiples of 8, so that wider ids would begin there too.
            stretches = [((file.count - BLOCK_IDS) * n // (blocks - 1) // 8 * 8, BLOCK_IDS) for n in range(blocks)]
        read = [(first, file.ids(first, count)) for first, count in stretches]
        if not file.has_header:
            _check_width(file, np.concatenate([ids for _, ids in read]))
        for first, ids in read:
            sample.add(self._checked(file, first, ids))

    def _checked(self, file: TokenFile, first: int, ids: Ids) -> Ids:
        if ids.min() >= 0 and ids.max() < self._vocabulary:
            return ids
        at = int(np.argmax((ids < 0) | (ids >= self._vocabulary)))
        width = "" if file.has_header else f" It is read as {file.dtype.name}; --token_dtype names another type."
        raise InputError(
            f"{file.file.path} has the id {ids[at]} as its token {first + at:,}, but the model's vocabulary ends at "
            f"{self._vocabulary - 1}.",
            f"Use the tokenizer that made it, and a model with that vocab_size.{width}",
        )


class _Sample:
    """What the stretches that are read at the start show of a source."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.digest = hashlib.sha256()
        self.highest = 0
        self._ends = self._starts = self._starts_after_ends = 0

    def add(self, ids: Ids) -> None:
        self.digest.update(ids.astype("<u4").tobytes())
        self.highest = max(self.highest, int(ids.max()))
        is_end, is_start = ids[:-1] == self.tokenizer.eos, ids[1:] == self.tokenizer.bos
        self._ends += int(is_end.sum())
        self._starts += int(is_start.sum())
        self._starts_after_ends += int((is_end & is_start).sum())

    @property
    def document_mark(self) -> int | None:
        """The id that stands between documents: BOS where it opens each, as for Llama; otherwise EOS."""
        opens_each = self._starts and (not self._ends or self._starts_after_ends == self._starts)
        return self.tokenizer.bos if opens_each else self.tokenizer.eos


def _check_width(file: TokenFile, ids: Ids) -> None:
    """Wider ids that are read as narrower ones are all within the vocabulary, with zeros between them."""
    for size in (8, 4, 2):
        parts = size // file.dtype.itemsize
        if parts < 2 or len(ids) < IDS_TO_TELL_WIDTH:
            continue
        wide = ids[: len(ids) // parts * parts].reshape(-1, parts)
        lower, upper = wide[:, : parts // 2], wide[:, parts // 2 :]
        if lower.any() and not upper.any():
            name = {8: "int64", 4: "uint32", 2: "uint16"}[size]
            raise InputError(
                f"{file.file.path} is read as {file.dtype.name}, but zeros alternate with its ids, as in {name}.",
                f"Pass --token_dtype {name}.",
            )
