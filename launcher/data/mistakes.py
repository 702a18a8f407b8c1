"""What is almost surely a mistake, and shows only once the data has become rows."""

from collections.abc import Iterator

import numpy as np

from launcher.config.training import BatchSettings, ScheduleSettings
from launcher.data.cache.index import SourceRows
from launcher.data.report import budget_rows
from launcher.data.run_data import RunData, length_hint
from launcher.data.sampling.pieces import RecordFate
from launcher.data.token_files.rows import TokenFileRows
from launcher.data.tokenizers.encode import NO_LOSS, Tokens

ROWS_SAMPLED = 32
FEWEST_TARGETS = 0.02
"""The share of a source's tokens that bear loss."""
MOST_UNKNOWN = 0.005
"""The share of a source's tokens that stand for what the tokenizer cannot spell."""


def likely_mistakes(data: RunData, is_sample: bool = False) -> Iterator[str]:
    """A warning for each. `is_sample` says that `data` holds only the first records of each source."""
    for rows in data.train.sources:
        if isinstance(rows, TokenFileRows) and not rows.fits_tokenizer:
            yield (
                f"{rows.name}: its ids go up to {rows.highest_id()}, beyond the tokenizer's, so another tokenizer made "
                "them. Name that with --tokenizer_path, or the marks between documents are not seen and the export "
                "has the wrong tokenizer."
            )
        if not isinstance(rows, SourceRows):
            continue  # Token files have no records, and every token of theirs is a target.
        answers = rows.summary.notes.get(RecordFate.OUT_OF_REACH, 0)
        lost = sum(count for fate, count in rows.summary.notes.items() if fate.is_for_length) - answers
        tokens = _sample_of(rows)
        if data.unknown_id is not None and (share := np.mean(tokens & ~NO_LOSS == data.unknown_id)) > MOST_UNKNOWN:
            yield (
                f"{rows.name}: {share:.1%} of the tokens are the tokenizer's unknown one, so the model can neither "
                "read nor write what they stand for. Choose a model whose tokenizer has the text's characters."
            )
        if data.target_length:
            yield from _cut_pairs(rows, is_sample)
        elif 2 * (lost + answers) > rows.summary.records + answers:
            further = f", and {answers:,} more answers are left out" if answers else ""
            yield (
                f"{rows.name}: {lost:,} of {'the first ' * is_sample}{rows.summary.records:,} records are cut or "
                f"dropped for their length{further}. {length_hint(rows, 'them all')}"
            )
        elif (share := np.mean(tokens < NO_LOSS)) < FEWEST_TARGETS:
            yield (
                f"{rows.name}: only {share:.1%} of the tokens bear loss. If the answers are not meant to be so short, "
                "check the columns in the first row of `fmlaunch prepare`; --stage pt puts loss on every token."
            )


def _cut_pairs(rows: SourceRows, is_sample: bool) -> Iterator[str]:
    for fate, count in rows.summary.notes.items():
        if fate.is_for_length and 2 * count > rows.summary.records:
            whole = f"{'the first ' * is_sample}{rows.summary.records:,}"
            yield f"{rows.name}: {count:,} of {whole} pairs are trained {fate}."


def short_run_warnings(
    data: RunData, batch: BatchSettings, schedule: ScheduleSettings, rows_per_step: int
) -> Iterator[str]:
    """Of the warm-up, only for a run that ends with its data. A launch's own checks know the length of any other."""
    steps = -(-budget_rows(batch, data.train, rows_per_step) // rows_per_step)
    if batch.epochs or steps < batch.train_iters:
        yield from schedule.warmup_warnings(steps)
    late = [step for stream in data.train.streams for step, _ in stream.later_weights if step >= batch.train_iters]
    if late and batch.stop_when_end and not batch.epochs:
        yield f"abs_weight changes after step {min(late):,}, but the run ends at {batch.train_iters:,}."


def _sample_of(rows: SourceRows) -> Tokens:
    """Tokens, but for each document's first. The rows are shuffled, so evenly spaced ones are a fair sample."""
    places = range(0, rows.rows, max(1, rows.rows // ROWS_SAMPLED))
    return np.concatenate([document[1:] for place in places for document in rows.read(place)])
