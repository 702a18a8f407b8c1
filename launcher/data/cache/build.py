"""Tokenising one part of a file into shards, going on from the last whole one."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config.dataset import DataSource
from launcher.data.cache.shards import ShardWriter, read_footer
from launcher.data.sources.examples import Dropped, to_example
from launcher.data.sources.parts import MAX_RECORD_CHARS, Broken, Item, Part, locate, too_large
from launcher.data.sources.readers import read_records
from launcher.data.sources.transforms import apply_transform
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.encode import Segment, encode_records, to_segments
from launcher.errors import InputError
from launcher.storage import Json, replacing

BATCH_CHARS = 2**18
SHARD_TOKENS, SHARD_RECORDS = 2**26, 2**18
ERRORS_KEPT = 3


@dataclass(frozen=True)
class Recipe:
    """All that turns a source's records into tokens, besides the tokenizer."""

    source: DataSource
    loss_on_all: bool
    seed: int
    transform_version: str
    max_bad_records: int


@dataclass(frozen=True)
class Task:
    part: Part
    recipe: Recipe
    prefix: Path

    def shard(self, number: int) -> Path:
        return self.prefix.with_name(f"{self.prefix.name}-{number}.shard")

    def whole_shards(self) -> list[tuple[Path, Json]]:
        shards = []
        for path in map(self.shard, itertools.count()):
            if not (footer := read_footer(path)):
                break
            shards.append((path, footer))
            if footer["last"]:
                break
        return shards

    def is_done(self) -> bool:
        return any(footer["last"] for _, footer in self.whole_shards())


@dataclass
class _Tally:
    items: int = 0
    broken: int = 0
    errors: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    last: bool = False


def check_broken(broken: int, errors: list[str], allowed: int) -> None:
    if broken > allowed:
        more = f" (at least {broken} broken records; max_bad_records is {allowed})" if allowed or broken > 1 else ""
        raise InputError(f"{errors[0]}{more}.", "Mend the data, or allow skips with --max_bad_records N.")


def tokenise(task: Task, tokenizer: Tokenizer, alive: Callable[[], None] = lambda: None) -> None:
    """`alive` is called after each batch."""
    done = [footer for _, footer in task.whole_shards()]
    items = itertools.islice(read_records(task.part, task.recipe.source), sum(one["items"] for one in done), None)
    while not (done and done[-1]["last"]):
        tally, earlier = _Tally(), sum(footer["broken"] for footer in done)
        with replacing(task.shard(len(done))) as file:
            writer = ShardWriter(file)
            while not tally.last and writer.tokens < SHARD_TOKENS and writer.records < SHARD_RECORDS:
                if batch := list(_next_batch(items, task, tokenizer, tally, earlier)):
                    empty = writer.add(*encode_records(batch, tokenizer, task.recipe.loss_on_all))
                    tally.dropped += Counter({"no text to learn": empty})
                alive()
            done.append(writer.finish(vars(tally)))


def _next_batch(
    items: Iterator[Item], task: Task, tokenizer: Tokenizer, tally: _Tally, broken_before: int
) -> Iterator[list[Segment]]:
    chars = 0
    for line, record in items:
        tally.items += 1
        result = _segments(record, task.recipe, tokenizer)
        length = 64
        if isinstance(result, Broken):
            tally.broken += 1
            if len(tally.errors) < ERRORS_KEPT:
                tally.errors.append(f"{locate(task.part, line)}: {result.reason}")
            check_broken(broken_before + tally.broken, tally.errors, task.recipe.max_bad_records)
        elif isinstance(result, Dropped):
            tally.dropped[result.reason] += 1
        elif (size := sum(len(content) for content, _ in result)) > MAX_RECORD_CHARS + 2:
            raise too_large(task.part, line)
        else:
            length += size
            yield result
        if (chars := chars + length) >= BATCH_CHARS:
            return
    tally.last = True


def _segments(record: Any, recipe: Recipe, tokenizer: Tokenizer) -> list[Segment] | Broken | Dropped:
    if recipe.source.options.transforms and not isinstance(record, Broken):
        record = apply_transform(record, recipe.source, recipe.seed, recipe.transform_version)
    example = record if isinstance(record, Broken | Dropped) else to_example(record, recipe.source)
    return example if isinstance(example, Broken | Dropped) else to_segments(example, tokenizer)
