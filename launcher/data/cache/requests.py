"""Asking the cache for the rows of some files, and building what it lacks."""

import contextlib
import functools
import itertools
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from launcher.data.cache.blocks import CacheError
from launcher.data.cache.build import TokeniseTask, TokenRecipe
from launcher.data.cache.index import RowLayout, RowSummary, SourceRows, build_rows, suspicion_mark, whole_summary
from launcher.data.cache.keys import row_key
from launcher.data.cache.workers import WAIT_S, OnProgress, exclusively, run_tasks
from launcher.data.sources.readers import split_file
from launcher.data.tokenizers.base import Tokenizer
from launcher.formats import TOKEN_CACHE
from launcher.retry import retrying

logger = logging.getLogger(__name__)

CHECKED_AT_START_BYTES = 2**26
BUILD_ROUNDS = 3
SHARDS_STAY_WITHIN_S = 120


def cache_folder(cache_dir: str) -> Path:
    return Path(cache_dir, f"v{TOKEN_CACHE.version}")


def rows_folder(cache_dir: str) -> Path:
    return cache_folder(cache_dir) / "rows"


def tokens_folder(cache_dir: str) -> Path:
    return cache_folder(cache_dir) / "tokens"


@dataclass(frozen=True)
class RowRequest:
    recipe: TokenRecipe
    token_keys: dict[str, str]
    """By the path of each file."""
    layout: RowLayout
    cache_dir: str

    @property
    def folder(self) -> Path:
        return cache_folder(self.cache_dir)

    @functools.cached_property
    def prefix(self) -> Path:
        """The path of the index's files, without their endings."""
        return rows_folder(self.cache_dir) / row_key(self.token_keys.values(), self.layout)

    @functools.cached_property
    def tasks(self) -> list[TokeniseTask]:
        """This reads the start of every file, so ask only if the rows are missing."""
        tasks = (task for path in self.token_keys for task in self.tasks_of(path))
        return list(itertools.islice(tasks, 1 if self.recipe.sample else None))

    def tasks_of(self, path: str) -> list[TokeniseTask]:
        stem = self.shard_stem(path)
        return [
            TokeniseTask(part, self.recipe, stem.with_name(f"{stem.name}-{part.start}-{part.end}"))
            for part in split_file(path, self.recipe.source)
        ]

    def shard_stem(self, path: str) -> Path:
        """How the names of a file's shards begin."""
        key = self.token_keys[path]
        return tokens_folder(self.cache_dir) / key[:2] / key

    def is_built(self) -> bool:
        return whole_summary(self.prefix) is not None

    @functools.cached_property
    def summary(self) -> RowSummary:
        """Of rows that have been built."""
        summary = whole_summary(self.prefix)
        if summary is None:
            raise CacheError(f"Files vanished from {self.folder}.", "The next start makes them again.")
        return summary


def build_missing(requests: list[RowRequest], tokenizer: Tokenizer, on_progress: OnProgress) -> None:
    """Return once the cache has sound rows for every request. Any number of processes may call this at once."""
    # Only rows that are built can be checked. A check that was cut short has left damaged shards, which a build reuses.
    for _ in range(BUILD_ROUNDS):
        _remove_damage(requests, on_progress)
        if all(request.is_built() for request in requests):
            return
        _build_from_whole_shards(requests, tokenizer, on_progress)


def _build_from_whole_shards(requests: list[RowRequest], tokenizer: Tokenizer, on_progress: OnProgress) -> None:
    folder = requests[0].cache_dir
    removed = set()
    while True:
        try:
            return retrying(lambda: _build(requests, tokenizer, on_progress), f"write the token cache in {folder}")
        except CacheError as error:  # From a shard's index, as the rows were built.
            if not error.path or error.path in removed:
                raise
            removed.add(error.path)
            _remove(Path(error.path))


def _remove_damage(requests: list[RowRequest], on_progress: OnProgress) -> None:
    """A large cache is checked as it is read, and wholly only once that has met damage."""
    built = [(request, summary) for request in requests if (summary := whole_summary(request.prefix))]
    is_small = sum(size for _, summary in built for _, size in summary.shards) <= CHECKED_AT_START_BYTES
    for request, summary in built:
        check = functools.partial(_check_rows, SourceRows("", request.prefix, summary), on_progress)
        if is_small:
            _check_rows(SourceRows("", request.prefix, summary), on_progress=lambda _: None)
        while suspicion_mark(request.prefix).exists() and not exclusively(request.prefix, check):
            on_progress(0)
            time.sleep(WAIT_S)


def _check_rows(rows: SourceRows, on_progress: OnProgress) -> None:
    with contextlib.suppress(CacheError):  # Another process has removed a file meanwhile, or it cannot be read.
        for path in rows.damaged_files(lambda: on_progress(0)):
            _remove(path)
    with contextlib.suppress(OSError):
        suspicion_mark(rows.prefix).unlink()


def _remove(path: Path) -> None:
    logger.warning(f"the token cache's {path} is damaged, and is made again.")
    retrying(lambda: path.unlink(missing_ok=True), f"remove {path}")


def _build(requests: list[RowRequest], tokenizer: Tokenizer, on_progress: OnProgress) -> None:
    missing = [request for request in requests if not request.is_built()]
    if not missing:
        return
    on_progress(0)
    # Training and evaluation rows may come from the same shards.
    tasks = {task.prefix: task for request in missing for task in request.tasks}
    run_tasks(list(tasks.values()), tokenizer, on_progress)
    deadline = None
    while True:
        for request in missing:
            exclusively(request.prefix, functools.partial(_build_index, request, on_progress))
        missing = [request for request in missing if not request.is_built()]
        if not missing:
            return
        on_progress(1)
        time.sleep(WAIT_S)
        # Another node may have removed, as damaged, a shard that has just been made again.
        if lacking := [task for request in missing for task in request.tasks if not task.is_done()]:
            if deadline and time.monotonic() > deadline:
                raise CacheError(f"Shards vanished from {missing[0].folder} while it was built.", "Launch again.")
            run_tasks(lacking, tokenizer, on_progress)
            deadline = deadline or time.monotonic() + SHARDS_STAY_WITHIN_S


def _build_index(request: RowRequest, on_progress: OnProgress) -> None:
    if request.is_built():
        return
    by_task = [task.whole_shards() for task in request.tasks]
    if all(shards and shards[-1].footer.last for shards in by_task):
        shards = [shard for shards in by_task for shard in shards]
        build_rows(request.prefix, shards, request.layout, on_chunk=lambda: on_progress(1))
