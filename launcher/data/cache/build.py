"""Tokenising one part of a file into shards, going on from the last whole one."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.config.dataset import DataSource
from launcher.data.cache.shards import ERRORS_KEPT, Shard, ShardFooter, ShardWriter
from launcher.data.documents import Draft, DraftEncoder, depends_on_reach, drafts_of, size_of
from launcher.data.pairs import pair_of
from launcher.data.sources.columns import UnusableRecordError
from launcher.data.sources.examples import Example, to_example
from launcher.data.sources.parts import FilePart, describe_encoding, locate, too_large
from launcher.data.sources.readers import read_records
from launcher.data.sources.records import MAX_RECORD_CHARS, BrokenRecord, DropReason, NumberedRecord, RawRecord
from launcher.data.sources.transforms import apply_transform
from launcher.data.tokenizers.base import Tokenizer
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
    reach: int | None = None
    """How far into a record the rows can look. It is in no key, only in the names of shards that depend on it."""
    pair_marks: str = ""
    """For an encoder-decoder: a digest of the special tokens around a source and a target. Otherwise empty."""
    sample: int | None = None
    """Only so many records, from the start of the source. It is in no key, so a sample needs a cache of its own."""


@dataclass(frozen=True)
class TokeniseTask:
    """The work of one process: a part of a file, and where its shards go."""

    part: FilePart
    recipe: TokenRecipe
    prefix: Path

    def shard_path(self, before: Sequence[ShardFooter]) -> Path:
        """Of the shard that follows those. Up to a part's first long conversation, they serve rows of every length."""
        reach = f"-within-{self.recipe.reach or 'any'}" if _need_reach(before) else ""
        return self.prefix.with_name(f"{self.prefix.name}{reach}-{len(before)}.shard")

    def whole_shards(self) -> list[Shard]:
        """Those that are written so far, up to the first that is missing or damaged."""
        shards: list[Shard] = []
        footers: list[ShardFooter] = []
        while shard := Shard.open(self.shard_path(footers)):
            shards.append(shard)
            footers.append(shard.footer)
            if shard.footer.last:
                break
        return shards

    def is_done(self) -> bool:
        return any(shard.footer.last for shard in self.whole_shards())

    def run(self, tokenizer: Tokenizer, on_batch: Callable[[], None]) -> None:
        tokenise(self, tokenizer, on_batch)


def _need_reach(before: Sequence[ShardFooter]) -> bool:
    return bool(before) and before[-1].next_needs_reach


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
    records: Iterator[NumberedRecord] = itertools.islice(
        read_records(task.part, task.recipe.source), already_read, task.recipe.sample
    )
    encoder = DraftEncoder(tokenizer, task.recipe.loss_on_all)
    while not (footers and footers[-1].last):
        broken_before = sum(footer.broken for footer in footers)
        opens_file = task.part.start == 0 and not footers
        encoding_guess = describe_encoding(task.part, task.recipe.source) if opens_file else None
        with replacing(task.shard_path(footers)) as file:
            writer = ShardWriter(file)
            writer.tally.needs_reach = _need_reach(footers)
            for batch in _batches(records, task, tokenizer, writer, broken_before):
                if batch:
                    writer.add(encoder.encode(batch))
                on_batch()
            footers.append(writer.finish(encoding_guess or ""))
        if writer.tally.put_off:
            records = itertools.chain([writer.tally.put_off], records)


def _batches(
    records: Iterator[NumberedRecord], task: TokeniseTask, tokenizer: Tokenizer, writer: ShardWriter, broken_before: int
) -> Iterator[list[Draft]]:
    """BATCH_CHARS or so at a time, until the writer's shard is full. A batch may end within a record; a shard not."""
    tally = writer.tally
    batch: list[Draft] = []
    chars = 0
    for line, record in records:
        example = example_of(record, task.recipe)
        if not tally.needs_reach and depends_on_reach(example, task.recipe.loss_on_all):
            tally.needs_reach, tally.put_off = True, (line, record)
            yield batch
            return
        tally.read += 1
        chars += RECORD_OVERHEAD_CHARS
        result = _drafts_of(example, task.recipe, tokenizer)
        if isinstance(result, DropReason):
            tally.dropped[result] += 1
        elif isinstance(result, BrokenRecord):
            tally.broken += 1
            if len(tally.errors) < ERRORS_KEPT:
                tally.errors.append(f"{locate(task.part, line)}: {result.reason}")
            check_broken(broken_before + tally.broken, tally.errors, task.recipe.max_bad_records)
        else:
            for number, draft in enumerate(result):
                if number and chars >= BATCH_CHARS:
                    yield batch
                    batch, chars = [], 0
                size = size_of(draft)
                if size > MAX_RECORD_CHARS + len(tokenizer.opening) + 1:  # BOS and EOS are not the user's.
                    raise too_large(task.part, line)
                chars += size
                batch.append(draft)
        if chars >= BATCH_CHARS:
            yield batch
            batch, chars = [], 0
            if writer.tokens >= SHARD_TOKENS or writer.records >= SHARD_RECORDS:
                return
    tally.reached_end = True
    yield batch


def example_of(record: RawRecord, recipe: TokenRecipe) -> Example | BrokenRecord | DropReason:
    """After the source's transform, if it has one."""
    if isinstance(record, BrokenRecord):
        return record
    if recipe.source.options.transforms:
        record = apply_transform(record, recipe.source, recipe.seed, recipe.transform_hash)
        if isinstance(record, (BrokenRecord, DropReason)):
            return record
    return to_example(record, recipe.source)


def _drafts_of(
    example: Example | BrokenRecord | DropReason, recipe: TokenRecipe, tokenizer: Tokenizer
) -> Iterable[Draft] | BrokenRecord | DropReason:
    if isinstance(example, (BrokenRecord, DropReason)):
        return example
    try:
        if recipe.pair_marks:
            return [pair_of(example)]
        return drafts_of(example, tokenizer, recipe.loss_on_all, recipe.reach)
    except UnusableRecordError as problem:
        return BrokenRecord(str(problem))
