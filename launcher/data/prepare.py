"""From a launch's settings to its rows, tokenising and packing only what the cache lacks."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.dataset import DataSource, named_sources, training_sources
from launcher.config.job import TrainJob
from launcher.config.training import DataSettings, EvalSettings
from launcher.data.cache.build import Recipe, Task, check_broken
from launcher.data.cache.index import Layout, SourceRows, build_rows, whole_summary
from launcher.data.cache.workers import WAIT_S, OnProgress, exclusively, run_tasks
from launcher.data.sampling.mixture import Mixture, Stream
from launcher.data.sampling.pieces import Cutting
from launcher.data.sources.files import check_source, file_identity, find_splits, suffix_of
from launcher.data.sources.parts import split_file
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError, LaunchError
from launcher.storage import FORMAT, Json, digest


@dataclass(frozen=True)
class DataConfig:
    """The part of a job that decides its rows."""

    data: DataSettings
    evaluation: EvalSettings
    max_length: int
    epochs: float | None
    seed: int
    cache_dir: str

    @classmethod
    def of(cls, job: TrainJob) -> "DataConfig":
        return cls(
            data=job.data,
            evaluation=job.evaluation,
            max_length=job.batch.max_length,
            epochs=job.batch.epochs,
            seed=job.seed,
            cache_dir=job.paths.cache_dir,
        )

    def unpacked(self) -> "DataConfig":
        """The same, with a row for each document."""
        return replace(self, data=self.data.model_copy(update={"packing": False}))


@dataclass(frozen=True)
class RunData:
    train: Mixture
    evaluation: Mixture | None
    fingerprint: str
    """Of the tokens and their order, and not of any file's name or time."""
    notes: list[str]


@dataclass(frozen=True)
class _Request:
    """The rows of some files."""

    recipe: Recipe
    files: dict[str, str]
    """Each file's key in the cache."""
    layout: Layout
    cache: Path

    @functools.cached_property
    def prefix(self) -> Path:
        return self.cache / "rows" / digest([list(self.files.values()), repr(self.layout)])

    @functools.cached_property
    def tasks(self) -> list[Task]:
        return [
            Task(part, self.recipe, self.cache / "tokens" / key[:2] / f"{key}-{part.start}-{part.end}")
            for path, key in self.files.items()
            for part in split_file(path, self.recipe.source)
        ]


def prepare_data(config: DataConfig, tokenizer: Tokenizer, on_progress: OnProgress = lambda _: None) -> RunData:
    cache_dir = config.cache_dir
    sources, notes = training_sources(config.data)
    planner = _Planner(config, tokenizer, Path(cache_dir, f"v{FORMAT}"))
    training, evaluation = [], []
    for source in sources:
        check_source(source)
        splits = find_splits(source)
        held_out = 0 if splits.evaluation or config.evaluation.eval_data else config.evaluation.eval_share
        training.append(planner.request(source, splits.train, held_out))
        if held_out or (splits.evaluation and not config.evaluation.eval_data):
            evaluation.append(planner.request(source, splits.evaluation or splits.train, held_out, evaluates=True))
        if splits.unread:
            notes.append(
                f"{source.name}: {len(splits.unread)} files of other kinds are not read, such as {splits.unread[0]}."
            )
        if splits.evaluation:
            notes.append(
                f"{source.name}: {len(splits.evaluation + splits.unused)} validation or test files are not trained on."
            )
    eval_data = config.evaluation.eval_data
    for source in named_sources(eval_data, "eval_data", config.data)[0] if eval_data else []:
        check_source(source)
        splits = find_splits(source)
        evaluation.append(planner.request(source, splits.evaluation or splits.train, 0, evaluates=True))

    with _writing(cache_dir):
        _build_missing(training + evaluation, tokenizer, on_progress)
    streams = [_stream(request, config) for request in training]
    # A source of a few records may have none in the held-out share; the others can still be evaluated on.
    unheld = [one for one in evaluation if one.layout.is_held_out and not _summary(one)["rows"]]
    notes += [f"{one.recipe.source.name}: eval_share holds out none of its records." for one in unheld]
    if unheld and unheld == evaluation:
        raise InputError(
            f"eval_share {config.evaluation.eval_share} holds out no record.", "Raise it, or name --eval_data."
        )
    held = [_open(request) for request in evaluation if request not in unheld]
    passes = [min(1.0, (config.evaluation.eval_rows or rows.rows) / rows.rows) for rows in held]
    identity = [[s.rows.summary["hash"], s.rows.rows, s.rows.tokens, s.weight / streams[0].weight] for s in streams]
    return RunData(
        Mixture(streams, config.seed),
        Mixture([Stream(rows, rows.tokens, share) for rows, share in zip(held, passes, strict=True)], 0)
        if held
        else None,
        digest([identity, config.seed, config.max_length, config.data.packing]),
        notes,
    )


@dataclass(frozen=True)
class _Planner:
    config: DataConfig
    tokenizer: Tokenizer
    cache: Path

    def request(self, source: DataSource, files: list[str], held_out: float, evaluates: bool = False) -> _Request:
        config = self.config
        version = (
            hashlib.sha256(Path(source.options.transforms).read_bytes()).hexdigest()
            if source.options.transforms
            else ""
        )
        recipe = Recipe(source, config.data.stage == "pt", config.seed, version, config.data.max_bad_records)
        shaping = [
            [
                self.tokenizer.fingerprint,
                config.data.stage,
                source.options.src_txt,
                source.options.tgt_txt,
                source.layout,
            ],
            [source.options.text_unit, source.options.data_encoding],
            [version, config.seed, source.options.incontext_weight] if version else None,
        ]
        keys = {path: digest([shaping, suffix_of(path), file_identity(path)]) for path in files}
        # Evaluation rows are the same for every seed, so that runs can be compared.
        cutting = Cutting(
            config.max_length, 0 if evaluates else config.seed, source.options.oversize_rule, source.options.do_compact
        )
        layout = Layout(cutting, config.data.packing, held_out, num_samples=source.num_samples)
        if evaluates:
            layout = replace(layout, is_held_out=bool(held_out), num_samples=None)
        return _Request(recipe, keys, layout, self.cache)


@contextlib.contextmanager
def _writing(cache_dir: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "Free some space, or choose another --cache_dir. The preparation goes on where it stopped."
        kind = InputError if isinstance(error, NotADirectoryError | PermissionError) else LaunchError
        raise kind(f"Cannot write the token cache in {cache_dir}: {error.strerror or error}.", hint) from None


def _build_missing(requests: list[_Request], tokenizer: Tokenizer, on_progress: OnProgress) -> None:
    missing = [request for request in requests if not whole_summary(request.prefix)]
    if not missing:
        return
    on_progress(0)
    run_tasks(list({task.prefix: task for one in missing for task in one.tasks}.values()), tokenizer, on_progress)
    while missing:
        for request in missing:
            exclusively(request.prefix, functools.partial(_build, request, on_progress))
        if missing := [request for request in missing if not whole_summary(request.prefix)]:
            on_progress(1)
            time.sleep(WAIT_S)


def _build(request: _Request, on_progress: OnProgress) -> None:
    # Another node's last shard may take a moment to show on a network file system.
    deadline = time.monotonic() + 120
    while not all(task.is_done() for task in request.tasks):
        if time.monotonic() > deadline:
            raise LaunchError(f"Shards vanished from {request.cache} while it was built.", "Launch again.")
        time.sleep(WAIT_S)
    if not whole_summary(request.prefix):
        shards = [shard for task in request.tasks for shard in task.whole_shards()]
        build_rows(request.prefix, shards, request.layout, lambda: on_progress(1))


def _summary(request: _Request) -> Json:
    summary = whole_summary(request.prefix)
    if not summary:
        raise LaunchError(f"Files vanished from {request.cache}.", "Launch again; they will be rebuilt.")
    return summary


def _open(request: _Request) -> SourceRows:
    source, summary = request.recipe.source, _summary(request)
    check_broken(summary["broken"], summary["errors"], request.recipe.max_bad_records)
    if not summary["rows"]:
        reasons = [f"{count} {reason}" for reason, count in summary["notes"].items()] + summary["errors"][:1]
        raise InputError(
            f"{source.path} ({source.where}) has nothing to train on: {'; '.join(reasons) or 'it is empty'}.",
            "Check the file, its column names and max_length.",
        )
    return SourceRows(source.name, request.prefix, summary)


def _stream(request: _Request, config: DataConfig) -> Stream:
    source, rows = request.recipe.source, _open(request)
    passes = config.epochs if source.options.allow_repeat else min(1.0, config.epochs or 1.0)
    return Stream(rows, source.options.abs_weight or rows.tokens, passes)
