"""Tokenising one part of a file into shards, going on from the last whole one."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.config.dataset import DataSource
from launcher.data.cache.shards import ERRORS_KEPT, Shard, ShardWriter, Tally
from launcher.data.sources.examples import to_example
from launcher.data.sources.parts import FilePart, describe_encoding, locate, too_large
from launcher.data.sources.readers import read_records
from launcher.data.sources.records import MAX_RECORD_CHARS, BrokenRecord, DropReason, NumberedRecord, RawRecord
from launcher.data.sources.transforms import apply_transform
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.chat import Segment
from launcher.data.tokenizers.encode import encode_records, to_segments
from launcher.errors import InputError
from launcher.storage import replacing

BATCH_CHARS = 2**18
# What any record counts for besides its text, so that a batch of empty or dropped ones ends too.
RECORD_OVERHEAD_CHARS = 64
SHARD_TOKENS, SHARD_RECORDS = 2**26, 2**18


@dataclass(frozen=True)
class TokenRecipe:
    """All that turns a source's records into tokens, besides the tokenizer."""

    source: DataSource
    loss_on_all: bool
    seed: int
    transform_hash: str
    """Of the transform's script; empty if there is none."""
    max_bad_records: int


@dataclass(frozen=True)
class TokeniseTask:
    """The work of one process: a part of a file, and where its shards go."""

    part: FilePart
    recipe: TokenRecipe
    prefix: Path

    def shard_path(self, number: int) -> Path:
        return self.prefix.with_name(f"{self.prefix.name}-{number}.shard")

    def whole_shards(self) -> list[Shard]:
        """Those that are written so far, up to the first that is missing or damaged."""
        shards: list[Shard] = []
        while shard := Shard.open(self.shard_path(len(shards))):
            shards.append(shard)
            if shard.footer.last:
                break
        return shards

    def is_done(self) -> bool:
        return any(shard.footer.last for shard in self.whole_shards())


def check_broken(broken: int, errors: list[str], allowed: int) -> None:
    """Raise, with the first of `errors`, if more records are broken than max_bad_records allows."""
    if broken <= allowed:
        return
    message = errors[0]
    if allowed or broken > 1:
        message += f" (at least {broken} broken records; max_bad_records is {allowed})"
    raise InputError(f"{message}.", "Mend the data, or allow skips with --max_bad_records N.")


def tokenise(task: TokeniseTask, tokenizer: Tokenizer, on_batch: Callable[[], None]) -> None:
    """Write the shards that the task still lacks. Each is whole or absent."""
    footers = [shard.footer for shard in task.whole_shards()]
    already_read = sum(footer.items for footer in footers)
    records = itertools.islice(read_records(task.part, task.recipe.source), already_read, None)
    while not (footers and footers[-1].last):
        broken_before = sum(footer.broken for footer in footers)
        opens_file = task.part.start == 0 and not footers
        encoding_guess = describe_encoding(task.part, task.recipe.source) if opens_file else None
        with replacing(task.shard_path(len(footers))) as file:
            writer = ShardWriter(file)
            while not writer.tally.reached_end and writer.tokens < SHARD_TOKENS and writer.records < SHARD_RECORDS:
                batch = _next_batch(records, task, tokenizer, writer.tally, broken_before)
                if batch:
                    writer.add(*encode_records(batch, tokenizer, task.recipe.loss_on_all))
                on_batch()
            footers.append(writer.finish(encoding_guess or ""))


def _next_batch(
    records: Iterator[NumberedRecord], task: TokeniseTask, tokenizer: Tokenizer, tally: Tally, broken_before: int
) -> list[list[Segment]]:
    """The usable records among the next BATCH_CHARS or so. `tally` counts them all."""
    batch = []
    chars = 0
    for line, record in records:
        tally.read += 1
        chars += RECORD_OVERHEAD_CHARS
        result = _segments_of(record, task.recipe, tokenizer)
        if isinstance(result, list):
            length = sum(len(content) for content, _ in result)
            if length > MAX_RECORD_CHARS + 2:  # BOS and EOS are not the user's.
                raise too_large(task.part, line)
            chars += length
            batch.append(result)
        elif isinstance(result, DropReason):
            tally.dropped[result] += 1
        else:
            tally.broken += 1
            if len(tally.errors) < ERRORS_KEPT:
                tally.errors.append(f"{locate(task.part, line)}: {result.reason}")
            check_broken(broken_before + tally.broken, tally.errors, task.recipe.max_bad_records)
        if chars >= BATCH_CHARS:
            return batch
    tally.reached_end = True
    return batch


def _segments_of(
    record: RawRecord, recipe: TokenRecipe, tokenizer: Tokenizer
) -> list[Segment] | BrokenRecord | DropReason:
    if isinstance(record, BrokenRecord):
        return record
    if recipe.source.options.transforms:
        record = apply_transform(record, recipe.source, recipe.seed, recipe.transform_hash)
        if isinstance(record, (BrokenRecord, DropReason)):
            return record
    example = to_example(record, recipe.source)
    if isinstance(example, (BrokenRecord, DropReason)):
        return example
    return to_segments(example, tokenizer)
