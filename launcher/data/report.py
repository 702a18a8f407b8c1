"""What a run will really be fed."""

import itertools

from launcher.config.training import BatchSettings
from launcher.console import columns
from launcher.data.run_data import RunData
from launcher.data.sampling.mixture import IGNORED, Batch, Mixture
from launcher.data.tokenizers.base import Tokenizer
from launcher.storage import Record

OPEN, CLOSE = "⟦", "⟧"
SHOWN_CHARS = 1500


class SourceReport(Record):
    name: str
    records: int
    tokens: int
    rows: int
    """In one pass over the source, as are `records` and `tokens`."""
    notes: dict[str, int]
    """How many records were cut, split or dropped, by the reason."""
    broken: int
    errors: list[str]
    """Where the first few broken records are, and why."""
    share: float
    """Of the tokens that the run will see."""
    epochs: float
    fill: float
    """The share of its rows' places that are not padding."""


class DataReport(Record):
    """The fields of `fmlaunch prepare --json`."""

    rows: int
    updates: int
    """The run's steps."""
    sources: list[SourceReport]
    evaluation: list[SourceReport]
    first_row: str
    notes: list[str]


def budget_rows(batch: BatchSettings, mixture: Mixture, rows_per_update: int) -> int:
    """The rows that the run will see, or that it will see within the schedule's horizon if it never stops."""
    wanted = batch.train_iters * rows_per_update
    if mixture.length is None:
        return wanted
    return mixture.length if batch.epochs else min(wanted, mixture.length)


def data_report(batch: BatchSettings, data: RunData, tokenizer: Tokenizer, rows_per_update: int) -> DataReport:
    """What each source gives to a run whose steps take `rows_per_update` rows. It reads only the first row."""
    rows = budget_rows(batch, data.train, rows_per_update)
    places = batch.max_length + (data.target_length or 0)
    evaluation = []
    if data.evaluation:
        evaluation = _source_reports(data.evaluation, data.evaluation.length or 0, places)
    return DataReport(
        rows=rows,
        updates=-(-rows // rows_per_update),
        sources=_source_reports(data.train, rows, places),
        evaluation=evaluation,
        first_row=marked_text(data.train.first_rows(1), tokenizer),
        notes=[*data.notes, *changes_in_brief(data)],
    )


def _source_reports(mixture: Mixture, rows: int, places_per_row: int) -> list[SourceReport]:
    sources = [stream.rows for stream in mixture.streams]
    epochs = [count / source.rows for count, source in zip(mixture.counts(rows), sources, strict=True)]
    total_tokens = sum(passes * source.tokens for passes, source in zip(epochs, sources, strict=True))
    return [
        SourceReport(
            name=source.name,
            records=source.summary.records,
            tokens=source.tokens,
            rows=source.rows,
            notes={fate.value: count for fate, count in source.summary.notes.items()},
            broken=source.summary.broken,
            errors=source.summary.errors,
            share=passes * source.tokens / total_tokens,
            epochs=passes,
            fill=source.tokens / source.rows / places_per_row,
        )
        for passes, source in zip(epochs, sources, strict=True)
    ]


def marked_text(batch: Batch, tokenizer: Tokenizer) -> str:
    """Each document on a line of its own, with the tokens that bear loss in brackets."""
    lines = []
    start = 0
    for length in batch.document_lengths:
        inputs = batch.inputs[start : start + length].tolist()
        targets = batch.targets[start : start + length].tolist()
        text = _marked_document(inputs, targets, tokenizer)
        lines.append("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))
        start += length
    return "\n".join(lines)


def _marked_document(inputs: list[int], targets: list[int], tokenizer: Tokenizer) -> str:
    # A token bears loss if it is the target of the position before it. The last target is no input.
    tokens = inputs if targets[-1] == IGNORED else [*inputs, targets[-1]]
    bears_loss = [False, *(target != IGNORED for target in targets)]
    parts = []
    for is_marked, run in itertools.groupby(range(len(tokens)), key=lambda position: bears_loss[position]):
        text = tokenizer.decode([tokens[position] for position in run])
        parts.append(OPEN + text + CLOSE if is_marked else text)
    return "".join(parts)


def format_report(report: DataReport) -> str:
    """The report as `fmlaunch prepare` prints it."""
    labelled = [(source.name, source) for source in report.sources]
    labelled += [(f"{source.name} (eval)", source) for source in report.evaluation]
    table = [("source", "records", "tokens", "rows", "real tokens", "share", "epochs")]
    for label, source in labelled:
        counts = f"{source.records:,}", f"{source.tokens:,}", f"{source.rows:,}"
        table.append((label, *counts, f"{source.fill:.1%}", f"{source.share:.1%}", f"{source.epochs:.3g}"))

    lines = [f"{report.updates:,} steps will see {report.rows:,} rows.", "", columns(table), *report.notes]
    for label, source in labelled:
        lines += [f"{label}: {count:,} {reason}" for reason, count in source.notes.items()]
        if source.broken:
            lines.append(f"{label}: {source.broken:,} broken and skipped, such as")
            lines += [f"  {error}" for error in source.errors]

    row = report.first_row
    if len(row) > SHOWN_CHARS:
        row = f"{row[: SHOWN_CHARS // 2]} [...] {row[-SHOWN_CHARS // 2 :]}"
    return "\n".join([*lines, "", f"The first row, with its targets in {OPEN} {CLOSE}:", row])


def changes_in_brief(data: RunData) -> list[str]:
    return [f"Changed: {change}" for change in data.changes]


def losses_in_brief(data: RunData) -> list[str]:
    """For the start of a run: the data's notes, and a line for each source that loses records or their ends."""
    lines = [*data.notes, *changes_in_brief(data)]
    for rows in data.train.sources:
        summary = rows.summary
        lost = [f"{count:,} {fate}" for fate, count in summary.notes.items() if fate.loses_targets]
        if summary.broken:
            lost.append(f"{summary.broken:,} broken and skipped")
        if lost:
            lines.append(f"{rows.name}: {'; '.join(lost)}.")
    return lines
