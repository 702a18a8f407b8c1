"""A run that was begun under version 1 of the data rules: its own tokens, as long as the cache has them."""

import glob
import os
import re
from collections.abc import Iterator, Sequence

from launcher.config.dataset import DataSource
from launcher.data.cache.audit import plain_records
from launcher.data.cache.workers import OnProgress
from launcher.data.config import DataConfig
from launcher.data.sources.files import SourceFiles, find_files
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.wanted import WantedRows, of_the_cache, under_first_keys
from launcher.errors import InputError

# How those rules listed a folder. None of this may change, since the list names the cached rows.
DATA_NAME = re.compile(r".\.(jsonl|ndjson|json|txt|text|csv|tsv|parquet|arrow)(\.gz)?$")
NOT_DATA = {"meta.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
NOT_DATA |= {"readme.txt", "readme.md"}
INDEX_NAMES = ("index", "index.h5", "meta.json")
SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def first_rows(config: DataConfig, tokenizer: Tokenizer) -> WantedRows | None:
    """What those rules asked of the cache. None if they could not have read the sources as they are now."""
    try:
        return under_first_keys(config, tokenizer, _files_as_first_listed)
    except (InputError, OSError):
        return None


def is_cached(first: WantedRows) -> bool:
    """Nothing can be tokenised by those rules any more, but an index can be built from whole shards."""
    try:
        return all(
            request.is_built() or (request.tasks and all(task.is_done() for task in request.tasks))
            for request in first.requests
        )
    except InputError:  # Those rules read a file that today's refuse.
        return False


def is_corrected(first: WantedRows, todays: WantedRows, tokenizer: Tokenizer, on_progress: OnProgress) -> bool:
    """Whether the two rules may make other tokens of the same training data."""
    before, now = of_the_cache(first.training), of_the_cache(todays.training)
    if [list(request.token_keys) for request in before] != [list(request.token_keys) for request in now]:
        return True
    tasks = (task for request in now for task in request.tasks)
    return any(request.recipe.max_bad_records for request in now) or any(
        plain_records(task, tokenizer, lambda: on_progress(1)) is None for task in tasks
    )


def _files_as_first_listed(sources: Sequence[DataSource]) -> list[SourceFiles]:
    return [_source_files(source) for source in sources]


def _source_files(source: DataSource) -> SourceFiles:
    path = os.path.expanduser(source.path)
    matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    if not matches:  # A hub's dataset, or the standard library.
        return find_files(source)
    files = list(dict.fromkeys(file for match in matches for file in _files_in(match)))
    splits = {file: _split_of(os.path.relpath(file, path)) for file in files}
    if not (os.path.isdir(path) and "train" in splits.values()):
        return SourceFiles(files)
    validation, test = ([file for file in files if splits[file] == split] for split in ("validation", "test"))
    return SourceFiles([file for file in files if splits[file] in ("train", None)], validation or test)


def _files_in(path: str) -> Iterator[str]:
    indexed = os.path.join(path, "data.jsonl")
    if not os.path.isdir(path):
        yield path
    elif os.path.isfile(indexed) and any(os.path.exists(os.path.join(path, name)) for name in INDEX_NAMES):
        yield indexed
    else:
        for name in sorted(os.listdir(path)):
            is_visible = not name.startswith((".", "__")) and name.lower() not in NOT_DATA
            if is_visible and (DATA_NAME.search(name.lower()) or os.path.isdir(os.path.join(path, name))):
                yield from _files_in(os.path.join(path, name))


def _split_of(name: str) -> str | None:
    return next((SPLITS[word] for word in re.split(r"[^a-z]+", name.lower()) if word in SPLITS), None)
