"""Whether the shards that the first data rules made of a file are what today's would make.

They are for plain texts and pairs, unless one of the corrections touches a record. That shows from the records alone,
so the audit reads the file without tokenising it, and the shards then stay in use under their old names.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from launcher import formats
from launcher.data.cache.build import TokeniseTask, example_of
from launcher.data.cache.requests import RowRequest
from launcher.data.cache.workers import POOL_FROM_BYTES, OnProgress, run_tasks
from launcher.data.sources.examples import PromptAndAnswer
from launcher.data.sources.parts import FilePart, describe_encoding
from launcher.data.sources.readers import read_records
from launcher.data.sources.records import BrokenRecord, DropReason
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.framing import frame_of
from launcher.storage import RecordFile

RECORDS_PER_SIGN_OF_LIFE = 4096


class Audit(RecordFile):
    """Beside the shards, so that a large file is read for this only once."""

    FORMAT = formats.AUDIT

    rules: int
    is_unchanged: bool


@dataclass(frozen=True)
class PlainRecords:
    """The counts of a part in which no record is touched by a correction."""

    usable: int
    broken: int


@dataclass(frozen=True)
class AuditTask:
    tokenised: TokeniseTask

    @property
    def part(self) -> FilePart:
        return self.tokenised.part

    @property
    def prefix(self) -> Path:
        return self.tokenised.prefix

    def is_done(self) -> bool:
        return _verdict(self.prefix) is not None

    def run(self, tokenizer: Tokenizer, on_batch: Callable[[], None]) -> None:
        _record(self.prefix, self.is_unchanged(tokenizer, on_batch))

    def is_unchanged(self, tokenizer: Tokenizer, on_batch: Callable[[], None]) -> bool:
        """The counts would differ if a record that was skipped can now be read, or the reverse."""
        footers = [shard.footer for shard in self.tokenised.whole_shards()]
        if not (footers and footers[-1].last):
            return False
        stored = PlainRecords(sum(footer.records for footer in footers), sum(footer.broken for footer in footers))
        return plain_records(self.tokenised, tokenizer, on_batch) == stored


def unchanged_keys(
    requests: list[RowRequest], tokenizer: Tokenizer, on_progress: OnProgress, may_be_slow: bool = True
) -> set[str]:
    """Those of the requests' keys, which are the first rules', whose shards are in the cache and still right."""
    verdicts: dict[Path, bool] = {}
    open_files: dict[Path, list[AuditTask]] = {}
    for request in requests:
        for path in request.token_keys:
            stem = request.shard_stem(path)
            if (verdict := _verdict(stem)) is not None:
                verdicts[stem] = verdict
            elif stem not in open_files and any(stem.parent.glob(f"{stem.name}-*.shard")):
                open_files[stem] = [AuditTask(task) for task in request.tasks_of(path)]

    tasks = [task for its_tasks in open_files.values() for task in its_tasks]
    if sum(task.part.size for task in tasks) < POOL_FROM_BYTES:  # Too quick to be worth a trace in the cache.
        for stem, its_tasks in open_files.items():
            verdicts[stem] = all(task.is_unchanged(tokenizer, lambda: on_progress(0)) for task in its_tasks)
    elif may_be_slow:
        run_tasks(tasks, tokenizer, on_progress)
        for stem, its_tasks in open_files.items():
            verdicts[stem] = all(_verdict(task.prefix) for task in its_tasks)
            with contextlib.suppress(OSError):  # It only saves the next launch a look at each part.
                _record(stem, verdicts[stem])
    return {stem.name for stem, is_unchanged in verdicts.items() if is_unchanged}


def plain_records(task: TokeniseTask, tokenizer: Tokenizer, on_batch: Callable[[], None]) -> PlainRecords | None:
    """None as soon as a correction is seen to touch the part."""
    source = task.recipe.source
    always_bos = [] if tokenizer.bos is None else [tokenizer.bos]
    if tokenizer.opening != always_bos or describe_encoding(task.part, source):
        return None
    frame = frame_of(tokenizer)
    usable = broken = 0
    for number, (_, record) in enumerate(read_records(task.part, source)):
        if number % RECORDS_PER_SIGN_OF_LIFE == 0:
            on_batch()
        example = example_of(record, task.recipe)
        if isinstance(example, PromptAndAnswer):
            has_own_ends = frame.opens(example.prompt or example.answer) or frame.ends(example.answer)
            if has_own_ends or (example.prompt and tokenizer.adds_space):
                return None
            usable += 1
        elif isinstance(example, BrokenRecord):
            broken += 1
        elif example not in (DropReason.NOTHING_TO_LEARN, DropReason.BY_TRANSFORM):
            return None
    return PlainRecords(usable, broken)


def _verdict(prefix: Path) -> bool | None:
    audit = Audit.read(prefix.with_suffix(".audit"))
    return audit.is_unchanged if audit and audit.rules == formats.DATA_RULES.version else None


def _record(prefix: Path, is_unchanged: bool) -> None:
    Audit(rules=formats.DATA_RULES.version, is_unchanged=is_unchanged).write(prefix.with_suffix(".audit"))
