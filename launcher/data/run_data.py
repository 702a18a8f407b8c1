"""A run's rows, opened from the cache and checked."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.data.cache.build import check_broken
from launcher.data.cache.index import SourceRows
from launcher.data.cache.requests import RowRequest
from launcher.data.config import DataConfig
from launcher.data.sampling.mixture import Mixture, SourceStream
from launcher.data.sampling.phases import Position, lay_out
from launcher.data.sampling.rows import Rows
from launcher.data.token_files.rows import TokenFileRequest, TokenFileRows
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.wanted import EVALUATION_SEED, WantedRows, WantedSource
from launcher.errors import FailureKind, InputError, LaunchError
from launcher.formats import DATA_RULES
from launcher.retry import FAULTS, StorageError
from launcher.runs.manifest import DataHistory
from launcher.storage import digest

ENCODING_GUESSES_SHOWN = 10


class NothingToTrainError(InputError):
    """A source has no row."""


@dataclass(frozen=True)
class RunData:
    train: Mixture
    evaluation: Mixture | None
    fingerprint: str
    """Of the tokens and their order, and not of any file's name or time."""
    notes: list[str]
    """What the user should hear about the sources: unknown keys, files that are left out, guessed encodings."""
    rules: int = DATA_RULES.version
    keeps_position: bool = False
    """Whether the position of the checkpoint that is resumed is one in these rows."""
    warnings: tuple[str, ...] = ()
    target_length: int | None = None
    """For an encoder-decoder."""
    unknown_id: int | None = None
    """The tokenizer's."""
    refusal: InputError | None = None
    """Why that position is not."""
    earlier: DataHistory | None = None
    """The checkpoint's, which these rows go on from."""
    changes: tuple[str, ...] = ()
    """How the mixture differs from that."""

    @property
    def row_indexes(self) -> list[Path]:
        """Where the cache has its rows."""
        mixtures = filter(None, (self.train, self.evaluation))
        return [rows.prefix for mixture in mixtures for rows in mixture.sources if isinstance(rows, SourceRows)]

    @property
    def end_ids(self) -> list[int]:
        """The tokens in which the answers of the trained chats end. Empty if there are no chats."""
        return sorted({id for stream in self.train.streams for id in stream.rows.summary.end_ids})


def open_rows(wanted: WantedRows, config: DataConfig, tokenizer: Tokenizer) -> RunData:
    """They must have been built."""
    streams = [_training_stream(one, config, tokenizer) for one in wanted.training]
    held_out, held_out_notes = evaluation_mixture(wanted.evaluation, config, tokenizer)
    sources = [stream.rows for stream in streams] + (held_out.sources if held_out else [])
    notes = wanted.notes + _encoding_warnings(wanted.requests) + held_out_notes
    token_files = [file for rows in sources if isinstance(rows, TokenFileRows) for file in rows.files]
    if config.data.token_dtype and all(file.has_header for file in token_files):
        notes.append("token_dtype has no effect: the data has no token file that lacks a header.")
    if not tokenizer.chat_templates and any(stream.rows.summary.end_ids for stream in streams):
        notes.append("The tokenizer has no chat template, so chats read Human: and Assistant:; see --chat_template.")
    return RunData(
        Mixture(streams, config.seed, lay_out(streams, [], Position(config.first_step, 0, config.rows_per_step))),
        held_out,
        fingerprint_of(streams, config),
        notes,
        target_length=config.target_length,
        unknown_id=tokenizer.unknown,
    )


@contextlib.contextmanager
def writing_cache(cache_dir: str) -> Iterator[None]:
    hint = "Free some space, or choose another --cache_dir. The preparation goes on where it stopped."
    try:
        yield
    except StorageError as error:
        if error.retryable:
            raise
        if error.kind is FailureKind.DISK:
            raise LaunchError(error.message, hint, error.kind) from None
        raise InputError(error.message, hint) from None
    except OSError as error:
        if error.errno in FAULTS:
            raise
        kind = InputError if isinstance(error, NotADirectoryError | PermissionError) else LaunchError
        raise kind(f"Cannot write the token cache in {cache_dir}: {error.strerror or error}.", hint) from None


def _training_stream(wanted: WantedSource, config: DataConfig, tokenizer: Tokenizer) -> SourceStream:
    options, rows = wanted.source.options, _open(wanted.request, config, tokenizer)
    if not rows.rows:
        raise InputError(f"eval_share holds out all of {rows.name}.", "Lower it, or name --eval_data.")
    weight = rows.tokens if options.abs_weight is None else options.abs_weight
    path = os.path.realpath(os.path.expanduser(options.path)) if wanted.source.named_by_flag else ""
    stream = SourceStream(rows, weight, None, wanted.source.later_weights, options.allow_repeat, path)
    return stream.for_epochs(config.epochs)


def fingerprint_of(streams: list[SourceStream], config: DataConfig) -> str:
    """Checkpoints store this, and a resume compares it: its parts and their order must stay as they are."""
    unit = streams[0].weight or 1
    sources = [
        [stream.rows.summary.hash, stream.rows.rows, stream.rows.tokens, stream.weight / unit, *stream.later_weights]
        for stream in streams
    ]
    target_length = [config.target_length] if config.target_length else []
    return digest([sources, config.seed, config.max_length, config.data.packing, *target_length])


def _open(request: RowRequest | TokenFileRequest, config: DataConfig, tokenizer: Tokenizer) -> Rows:
    if isinstance(request, TokenFileRequest):
        return TokenFileRows(request, config, tokenizer)
    rows = _source_rows(request)
    if config.vocabulary and tokenizer.size > config.vocabulary:
        _check_ids(rows, tokenizer, config.vocabulary)
    return rows


def _source_rows(request: RowRequest) -> SourceRows:
    source = request.recipe.source
    summary = request.summary
    # Each part was checked alone; and the cache may have been built by a launch that allowed more.
    check_broken(summary.broken, summary.errors, request.recipe.max_bad_records)
    rows = SourceRows(source.name, request.prefix, summary)
    if not summary.rows:
        reasons = [f"{count} {fate}" for fate, count in summary.notes.items()] + summary.errors[:1]
        hint = "Check the file, its column names and max_length."
        if any(fate.is_for_length for fate in summary.notes):
            hint = length_hint(rows, "every record")
        raise NothingToTrainError(
            f"{source.path} ({source.where}) has nothing to train on: {'; '.join(reasons) or 'it is empty'}.", hint
        )
    return rows


def length_hint(rows: SourceRows, what: str) -> str:
    longest, left_out = rows.longest(), rows.longest_left_out()
    if left_out:
        return f"Going by its characters, the longest needs a --max_length of about {max(longest, left_out)}."
    return f"--max_length {longest} would hold {what}."


def _check_ids(rows: Rows, tokenizer: Tokenizer, vocabulary: int) -> None:
    """A model's own tokenizer may have added tokens that its embedding lacks, such as one for pictures."""
    highest = rows.highest_id()
    if highest >= vocabulary:
        raise InputError(
            f"{rows.name} has the token {tokenizer.decode([highest])!r}, id {highest}, "
            f"but the model's embedding ends at id {vocabulary - 1}.",
            "Take that token out of the data or the chat template; or grow the embedding with transformers' "
            f"resize_token_embeddings({tokenizer.size}), and save the model. For new weights, raise vocab_size.",
        )


def evaluation_mixture(
    wanted: list[WantedSource], config: DataConfig, tokenizer: Tokenizer
) -> tuple[Mixture | None, list[str]]:
    """The rows to evaluate on, if there are any to ask for; and notes."""
    settings, streams, notes = config.evaluation, [], []
    for source, request in wanted:
        # A source of a few records may have none in the held-out share; the others can still be evaluated on.
        is_empty = isinstance(request, RowRequest) and request.layout.is_held_out and not request.summary.rows
        rows = None if is_empty else _open(request, config, tokenizer)
        if not (rows and rows.rows):
            notes.append(f"{source.name}: eval_share holds out none of its records.")
            continue
        passes = min(1.0, (settings.eval_rows or rows.rows) / rows.rows)
        streams.append(SourceStream(rows, weight=rows.tokens, passes=passes))
    if streams:
        return Mixture(streams, EVALUATION_SEED), notes
    if wanted:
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
