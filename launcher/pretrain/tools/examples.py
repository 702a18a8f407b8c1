"""The prompts and references of held-out data, on which generated answers are scored."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from launcher.data.cache.blocks import BlockFile
from launcher.data.cache.index import SourceRows
from launcher.data.cache.shards import read_tokens
from launcher.data.sampling.mixture import Mixture
from launcher.data.tokenizers.encode import NO_LOSS, Tokens

ROWS_SEARCHED_FOR_PROMPTS = 1000


@dataclass(frozen=True)
class Example:
    prompt: list[int]
    answer: list[int]


@dataclass(frozen=True)
class _Record:
    file: BlockFile
    offset: int
    length: int
    has_prompt: bool


def first_examples(held_out: Mixture, count: int) -> list[Example]:
    """In the order of the rows, which are shuffled by their tokens."""
    rows = range(min(held_out.length or 0, max(count, ROWS_SEARCHED_FOR_PROMPTS)))
    examples = (_example_of(tokens) for row in rows for tokens in held_out.documents(row))
    return list(itertools.islice(filter(None, examples), count))


def matching_examples(spellings: Sequence[Mixture], count: int, max_length: int) -> list[list[Example]] | None:
    """The same records from each of `spellings`, which are whole files under different tokenizers or templates.

    They are spread evenly over those that fit a row in all. None if the records cannot be paired by their places, as
    when one template makes several of a conversation.
    """
    records = [list(_records_in_order(held_out)) for held_out in spellings]
    if len(set(map(len, records))) > 1:
        return None
    usable = [
        versions
        for versions in zip(*records, strict=True)
        if all(one.has_prompt and one.length - 1 <= max_length for one in versions)
    ]
    count = min(count, len(usable))
    examples: list[list[Example]] = [[] for _ in spellings]
    for number in range(count):
        for its_examples, one in zip(examples, usable[number * len(usable) // count], strict=True):
            if example := _example_of(read_tokens(one.file, one.offset, one.length)):
                its_examples.append(example)
    return examples


def _example_of(tokens: Tokens) -> Example | None:
    """The prompt is what a document has before its first target. Of a chat, only the first answer is taken."""
    is_target = (tokens < NO_LOSS).tolist()
    if True not in is_target[1:]:
        return None
    answer_start = is_target.index(True, 1)
    answer_end = [*is_target, False].index(False, answer_start)  # The extra one ends an answer that ends the document.
    if answer_start == 1:
        return None
    return Example((tokens[:answer_start] & ~NO_LOSS).tolist(), tokens[answer_start:answer_end].tolist())


def _records_in_order(held_out: Mixture) -> Iterator[_Record]:
    for rows in held_out.sources:
        for shard in rows.shards() if isinstance(rows, SourceRows) else ():
            file = BlockFile(shard.path, shard.checked_bytes)
            for records, offsets in shard.read_index():
                for record, offset in zip(records, offsets, strict=True):
                    yield _Record(file, int(offset), int(record["length"]), has_prompt=bool(record["prompt"]))
