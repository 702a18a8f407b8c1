"""What `fmlaunch status` says of one run."""

import time

from launcher.api.status import (
    Attempt,
    RunStatus,
    RunSummary,
)
from launcher.cli.curves import draw_curves
from launcher.cli.messages import value_text
from launcher.console import columns, printable
from launcher.launch.command import command_for
from launcher.runs.events import RunState
from launcher.runs.history import StepHistory
from launcher.runs.paths import RunPaths
from launcher.units import duration

ATTEMPTS_SHOWN = 8
CHECKPOINTS_SHOWN = 20
DIVERGENCES_SHOWN = 8


def figures_of(run: RunSummary) -> dict[str, str]:
    """By heading. Those that are not known are empty."""
    return {
        "step": f"{run.step}/{run.total}" if run.total else str(run.step),
        "loss": "" if run.loss is None else f"{run.loss:.4f}",
        "tokens/s": f"{run.tokens_per_s:,.0f}" if run.tokens_per_s else "",
        "left": duration(run.seconds_left) if run.seconds_left else "",
    }


def describe_run(status: RunStatus, history: StepHistory, paths: RunPaths) -> str:
    blocks = [_headline(status)]
    if status.diagnosis:
        blocks.append(status.diagnosis.describe())
    for slow in status.slow_ranks:
        blocks.append(f"Rank {slow.rank} on {slow.host} was slow at step {slow.step}: it {slow.reason}.")
    for bad in status.bad_hosts:
        fate = "was taken out" if bad.taken_out else "looks bad; leave it out of the next launch"
        blocks.append(f"Host {bad.host} {fate}. Its last failure: {bad.cause}")
    if status.divergences:
        blocks.append("\n".join(one.describe() for one in status.divergences[-DIVERGENCES_SHOWN:]))
    blocks += draw_curves(history)
    if status.sources:
        used = [(one.name, f"{one.tokens:,}", f"{one.epochs:.3g}", f"{one.share:.1%}") for one in status.sources]
        blocks.append(f"Data\n{columns([('source', 'tokens', 'epochs', 'share now'), *used], '  ')}")
    if status.settings:
        blocks.append(f"Settings\n{columns(_setting_rows(status), '  ')}")
    if status.checkpoints:
        saved = [f"{one.step} (damaged)" if one.damage else str(one.step) for one in status.checkpoints]
        if len(saved) > CHECKPOINTS_SHOWN:
            saved[CHECKPOINTS_SHOWN:] = ["..."]
        best = "".join(
            f"\n  The best is {one.step}, with eval loss {one.eval_loss:.4f}"
            for one in status.checkpoints
            if one.is_best
        )
        blocks.append(f"Checkpoints in {paths.checkpoints}, the latest first\n  {', '.join(saved)}{best}")
    if status.attempts:
        rows = [_attempt_row(number, attempt) for number, attempt in enumerate(status.attempts, 1)]
        blocks.append(f"Attempts (restarts: {status.restarts})\n{columns(rows[-ATTEMPTS_SHOWN:], '  ')}")
    changed = [(number, one.changes) for number, one in enumerate(status.attempts, 1) if one.changes]
    if changed:
        lines = [f"Changed before attempt {number}: {printable('; '.join(changes))}" for number, changes in changed]
        blocks.append("\n".join(lines[-ATTEMPTS_SHOWN:]))
    if status.goodput:
        spent = ", ".join(f"{part} {duration(seconds)}" for part, seconds in status.seconds)
        blocks.append(f"Time: {spent}\nGoodput: {status.goodput:.1%}")
    if status.trackers:
        blocks.append("\n".join(printable(one.describe()) for one in status.trackers))
    if status.state in (RunState.STOPPED, RunState.FAILED, RunState.LOST):
        blocks.append(f"To go on: {command_for('resume', paths)}")
    return "\n\n".join(blocks)


def _headline(status: RunStatus) -> str:
    first = f"Run {status.run_id}: {status.state}"
    if status.detail:
        first += f" ({status.detail})"
    if status.job:
        first += f", {status.job.scheduler} job {status.job.job}"
    figures = [f"{name} {text}" for name, text in figures_of(status).items() if text]
    if status.eval_loss:
        figures.append(f"eval loss {status.eval_loss:.4f}")
    return f"{first}\n{', '.join(figures)}"


def _setting_rows(status: RunStatus) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [(key, value_text(one.value), one.source) for key, one in status.settings.items()]
    if status.lr and "lr" in status.settings and status.settings["lr"].value == "auto":
        rows.append(("lr", f"{status.lr:.3e}", "what auto came to"))
    return rows


def _attempt_row(number: int, attempt: Attempt) -> tuple[str, ...]:
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.started))
    lasted = "" if attempt.seconds is None else duration(attempt.seconds)
    ending = str(attempt.outcome or "")
    if attempt.step:
        ending += f" at step {attempt.step}"
    cause = attempt.diagnosis.describe().splitlines()[0][:100] if attempt.diagnosis else ""
    return str(number), began, lasted, attempt.host, ending, cause
