"""What a run will really be fed."""

import itertools

from launcher.config.training import BatchSettings
from launcher.console import columns
from launcher.data.prepare import RunData
from launcher.data.sampling.mixture import IGNORED, Batch, Mixture
from launcher.data.tokenizers.base import Tokenizer
from launcher.storage import Json

OPEN, CLOSE = "⟦", "⟧"
SHOWN_CHARS = 1500


def budget_rows(batch: BatchSettings, mixture: Mixture, rows_per_update: int) -> int:
    """The rows that the run will see, or that it will see within the schedule's horizon if it never stops."""
    wanted = batch.train_iters * rows_per_update
    return wanted if mixture.length is None else mixture.length if batch.epochs else min(wanted, mixture.length)


def data_report(batch: BatchSettings, data: RunData, tokenizer: Tokenizer, rows_per_update: int) -> Json:
    rows = budget_rows(batch, data.train, rows_per_update)
    return {
        "rows": rows,
        "updates": -(-rows // rows_per_update),
        "sources": _sources(data.train, rows, batch.max_length),
        "evaluation": _sources(data.evaluation, data.evaluation.length or 0, batch.max_length)
        if data.evaluation
        else [],
        "first_row": marked_text(data.train.batch(0, 1), tokenizer),
        "notes": data.notes,
    }


def _sources(mixture: Mixture, rows: int, max_length: int) -> list[Json]:
    sources = [stream.rows for stream in mixture.streams]
    epochs = [count / source.rows for count, source in zip(mixture.counts(rows), sources, strict=True)]
    total = sum(passes * source.tokens for passes, source in zip(epochs, sources, strict=True))
    return [
        {"name": source.name}
        | {key: source.summary[key] for key in ("records", "tokens", "rows", "notes", "broken", "errors")}
        | {
            "share": passes * source.tokens / total,
            "epochs": passes,
            "fill": source.tokens / source.rows / max_length,
        }
        for passes, source in zip(epochs, sources, strict=True)
    ]


def marked_text(batch: Batch, tokenizer: Tokenizer) -> str:
    """Each document on a line of its own, with the tokens that bear loss in brackets."""
    lines, start = [], 0
    for length in batch.document_lengths:
        inputs, targets = (
            batch.inputs[start : start + length].tolist(),
            batch.targets[start : start + length].tolist(),
        )
        tokens = inputs + [targets[-1]] * (targets[-1] != IGNORED)
        marked = zip(tokens, [False, *(target != IGNORED for target in targets)], strict=False)
        runs = (
            (loss, tokenizer.decode([id for id, _ in run])) for loss, run in itertools.groupby(marked, lambda t: t[1])
        )
        lines.append("".join(OPEN + text + CLOSE if loss else text for loss, text in runs))
        start += length
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)


def format_report(report: Json) -> str:
    named = [(one["name"], one) for one in report["sources"]] + [
        (f"{one['name']} (eval)", one) for one in report["evaluation"]
    ]
    table = [("source", "records", "tokens", "rows", "real tokens", "share", "epochs")] + [
        (
            name,
            f"{s['records']:,}",
            f"{s['tokens']:,}",
            f"{s['rows']:,}",
            f"{s['fill']:.1%}",
            f"{s['share']:.1%}",
            f"{s['epochs']:.3g}",
        )
        for name, s in named
    ]
    lines = [
        f"{report['updates']:,} updates will see {report['rows']:,} rows.",
        "",
        columns(table),
        *report["notes"],
    ]
    for name, source in named:
        lines += [f"{name}: {count:,} {reason}" for reason, count in source["notes"].items()]
        if source["broken"]:
            lines += [
                f"{name}: {source['broken']:,} broken and skipped, such as",
                *(f"  {e}" for e in source["errors"]),
            ]
    row = report["first_row"]
    shown = row if len(row) <= SHOWN_CHARS else f"{row[: SHOWN_CHARS // 2]} [...] {row[-SHOWN_CHARS // 2 :]}"
    return "\n".join([*lines, "", f"The first row, with its targets in {OPEN} {CLOSE}:", shown])


def losses_in_brief(data: RunData) -> list[str]:
    """One line for each source that loses records or their ends, for the start of a run."""
    lines = []
    for stream in data.train.streams:
        summary = stream.rows.summary
        lost = [f"{count:,} {why}" for why, count in summary["notes"].items() if why.startswith(("dropped", "cut"))]
        if lost := lost + [f"{summary['broken']:,} broken and skipped"] * bool(summary["broken"]):
            lines.append(f"{stream.rows.name}: {'; '.join(lost)}.")
    return data.notes + lines
