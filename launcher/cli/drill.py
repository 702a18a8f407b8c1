"""`fmlaunch drill`."""

import click

from launcher.api.drill import DrillReport, run_drill
from launcher.api.drill_observer import FaultResult
from launcher.cli.options import SettingsCommand, json_option, print_json
from launcher.config.layers import Flags
from launcher.config.values import as_text
from launcher.console import columns
from launcher.errors import EXIT_FAILED
from launcher.units import duration


@click.command("drill", cls=SettingsCommand)
@click.option("--faults", type=click.IntRange(1), help="Deal this many, at random moments. [one of each kind]")
@json_option
def drill_command(flags: Flags, extra_args: list[str], faults: int | None, as_json: bool) -> int:
    """Prove on your own machines that a run survives kills, hangs, preemption and a bad disk."""
    report = run_drill(flags, extra_args, faults)
    if as_json:
        print_json(report)
    else:
        click.echo(_describe(report))
    return 0 if report.passed else EXIT_FAILED


def _describe(report: DrillReport) -> str:
    table = [("fault", "rank", "step", "recovery", "steps repeated", "losses"), *map(_row, report.faults)]
    verdict = "Passed." if report.passed else f"Failed: see `fmlaunch status {report.runs[1]}`."
    return f"{columns(table)}\nA cold start took {duration(report.cold_start_s)}. {verdict}"


def _row(result: FaultResult) -> tuple[str, ...]:
    if result.dealt and not result.took_effect:
        recovery = "NOT MET"
    elif result.recovery_s is not None:
        recovery = duration(result.recovery_s) + ("" if result.checkpoint_whole else ", NO WHOLE CHECKPOINT")
    else:
        recovery = "NONE" if result.dealt else "NOT DEALT"
    losses = "same" if result.same_losses else "DIFFER"
    fault = f"{result.fault} and {result.also}" if result.also else result.fault
    return fault, as_text(result.rank), as_text(result.step), recovery, as_text(result.repeated), losses
