"""From a launch's settings to its rows, tokenising and packing only what the cache lacks."""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.dataset import DataSource, named_sources, training_sources
from launcher.config.job import TrainJob
from launcher.config.training import DataSettings, EvalSettings
from launcher.data.cache.build import TokenRecipe, check_broken
from launcher.data.cache.index import RowLayout, SourceRows
from launcher.data.cache.keys import token_key
from launcher.data.cache.requests import RowRequest, build_missing
from launcher.data.cache.workers import OnProgress
from launcher.data.sampling.mixture import Mixture, SourceStream
from launcher.data.sampling.pieces import CuttingRules
from launcher.data.sources.files import check_source, find_files, left_out_notes
from launcher.data.sources.parts import describe_encoding
from launcher.data.sources.readers import inspect_file
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError, LaunchError
from launcher.storage import digest

logger = logging.getLogger(__name__)

# Evaluation rows are the same for every seed, so that runs can be compared.
EVALUATION_SEED = 0
ENCODING_GUESSES_SHOWN = 10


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
    """What the user should hear about the sources: unknown keys, files that are left out, guessed encodings."""


def prepare_data(config: DataConfig, tokenizer: Tokenizer, on_progress: OnProgress = lambda _: None) -> RunData:
    """The run's rows, from the cache. Every rank may call this at once; they share what has to be built."""
    sources, notes = training_sources(config.data)
    eval_data = config.evaluation.eval_data
    training, evaluation = [], []
    for source in sources:
        check_source(source)
        files = find_files(source)
        notes += left_out_notes(source.name, files)
        share = 0 if files.evaluation or eval_data else config.evaluation.eval_share
        training.append(_request(source, files.train, _training_layout(config, source, share), config, tokenizer))
        if not eval_data and (files.evaluation or share):
            layout = _evaluation_layout(config, source, share)
            evaluation.append(_request(source, files.evaluation or files.train, layout, config, tokenizer))
    if eval_data:
        eval_sources, _ = named_sources(eval_data, "eval_data", config.data)
        for source in eval_sources:
            check_source(source)
            files = find_files(source)
            layout = _evaluation_layout(config, source, held_out_share=0)
            evaluation.append(_request(source, files.evaluation or files.train, layout, config, tokenizer))

    with _writing(config.cache_dir):
        build_missing(training + evaluation, tokenizer, on_progress)
    streams = [_training_stream(request, config.epochs) for request in training]
    notes += _encoding_warnings(training + evaluation)
    _warn_of_unrecorded_encodings(training + evaluation)
    held_out, held_out_notes = _evaluation_mixture(evaluation, config.evaluation)
    return RunData(
        train=Mixture(streams, config.seed),
        evaluation=held_out,
        fingerprint=_fingerprint(streams, config),
        notes=notes + held_out_notes,
    )


def _training_layout(config: DataConfig, source: DataSource, held_out_share: float) -> RowLayout:
    cutting = CuttingRules(config.max_length, config.seed, source.options.oversize_rule, source.options.do_compact)
    return RowLayout(cutting, config.data.packing, held_out_share, num_samples=source.num_samples)


def _evaluation_layout(config: DataConfig, source: DataSource, held_out_share: float) -> RowLayout:
    """Of that share of the records; or, if it is 0, of all of them."""
    cutting = CuttingRules(config.max_length, EVALUATION_SEED, source.options.oversize_rule, source.options.do_compact)
    return RowLayout(cutting, config.data.packing, held_out_share, is_held_out=held_out_share > 0)


def _request(
    source: DataSource, files: list[str], layout: RowLayout, config: DataConfig, tokenizer: Tokenizer
) -> RowRequest:
    script = source.options.transforms
    recipe = TokenRecipe(
        source,
        loss_on_all=config.data.stage == "pt",
        seed=config.seed,
        transform_hash=hashlib.sha256(Path(script).read_bytes()).hexdigest() if script else "",
        max_bad_records=config.data.max_bad_records,
    )
    token_keys = {path: token_key(path, recipe, tokenizer.fingerprint) for path in files}
    return RowRequest(recipe, token_keys, layout, config.cache_dir)


@contextlib.contextmanager
def _writing(cache_dir: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "Free some space, or choose another --cache_dir. The preparation goes on where it stopped."
        kind = InputError if isinstance(error, NotADirectoryError | PermissionError) else LaunchError
        raise kind(f"Cannot write the token cache in {cache_dir}: {error.strerror or error}.", hint) from None


def _open_rows(request: RowRequest) -> SourceRows:
    source = request.recipe.source
    summary = request.summary
    # Each part was checked alone; and the cache may have been built by a launch that allowed more.
    check_broken(summary.broken, summary.errors, request.recipe.max_bad_records)
    if not summary.rows:
        reasons = [f"{count} {fate}" for fate, count in summary.notes.items()] + summary.errors[:1]
        raise InputError(
            f"{source.path} ({source.where}) has nothing to train on: {'; '.join(reasons) or 'it is empty'}.",
            "Check the file, its column names and max_length.",
        )
    return SourceRows(source.name, request.prefix, summary)


def _training_stream(request: RowRequest, epochs: float | None) -> SourceStream:
    options = request.recipe.source.options
    rows = _open_rows(request)
    passes = epochs if options.allow_repeat else min(1.0, epochs or 1.0)
    return SourceStream(rows, weight=options.abs_weight or rows.tokens, passes=passes)


def _evaluation_mixture(requests: list[RowRequest], settings: EvalSettings) -> tuple[Mixture | None, list[str]]:
    """The rows to evaluate on, if there are any to ask for; and notes."""
    streams, notes = [], []
    for request in requests:
        # A source of a few records may have none in the held-out share; the others can still be evaluated on.
        if request.layout.is_held_out and not request.summary.rows:
            notes.append(f"{request.recipe.source.name}: eval_share holds out none of its records.")
            continue
        rows = _open_rows(request)
        passes = min(1.0, (settings.eval_rows or rows.rows) / rows.rows)
        streams.append(SourceStream(rows, weight=rows.tokens, passes=passes))
    if streams:
        return Mixture(streams, EVALUATION_SEED), notes
    if requests:
        raise InputError(f"eval_share {settings.eval_share} holds out no record.", "Raise it, or name --eval_data.")
    return None, notes


def _encoding_warnings(requests: list[RowRequest]) -> list[str]:
    """About the files that were read as anything but Unicode, whenever it was that they were tokenised."""
    # A file may serve both training and evaluation.
    guesses = dict.fromkeys(guess for request in requests for guess in request.summary.encoding_guesses or [])
    warnings = [f"{guess} If that is wrong, name its encoding with --data_encoding." for guess in guesses]
    unshown = len(warnings) - ENCODING_GUESSES_SHOWN
    if unshown > 0:
        warnings[ENCODING_GUESSES_SHOWN:] = [f"{unshown} more files are not read as UTF-8; see --data_encoding."]
    return warnings


def _warn_of_unrecorded_encodings(requests: list[RowRequest]) -> None:
    """For shards that do not say how they were read. This is no fact about the rows, so it is not among the notes."""
    unrecorded = [request for request in requests if request.summary.encoding_guesses is None]
    sources = {path: request.recipe.source for request in unrecorded for path in request.token_keys}
    # Every launch pays for this, so only some of the files are looked at.
    for path, source in itertools.islice(sources.items(), ENCODING_GUESSES_SHOWN):
        with contextlib.suppress(InputError):  # Its tokens are there, even if the file would be refused now.
            guess = describe_encoding(inspect_file(path, source), source)
            if guess:
                logger.warning(f"{guess} Its cached tokens may come from another guess; --data_encoding settles it.")


def _fingerprint(streams: list[SourceStream], config: DataConfig) -> str:
    """Checkpoints store this, and a resume compares it: its parts and their order must stay as they are."""
    sources = [
        [stream.rows.summary.hash, stream.rows.rows, stream.rows.tokens, stream.weight / streams[0].weight]
        for stream in streams
    ]
    return digest([sources, config.seed, config.max_length, config.data.packing])
