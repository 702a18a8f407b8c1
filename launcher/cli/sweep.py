"""`fmlaunch sweep`."""

import click

from launcher.api.ranking import rank_sweep
from launcher.api.sweeps import (
    MAX_RUNS,
    PlannedSweep,
    plan_sweep,
    run_sweep_in_foreground,
    start_sweep,
    with_commas_as_lists,
)
from launcher.cli.messages import value_text
from launcher.cli.options import SettingsCommand, json_option, print_json
from launcher.cli.status import sweep_view
from launcher.config.layers import Flags
from launcher.console import columns
from launcher.launch.command import command_for
from launcher.runs.paths import RunPaths


@click.command("sweep", cls=SettingsCommand)
@click.option("--dry-run", is_flag=True, help="List the runs; write and start nothing.")
@click.option("--max_runs", type=click.IntRange(1), default=MAX_RUNS, help=f"The largest grid to accept. [{MAX_RUNS}]")
@click.option("--parallel", type=click.IntRange(1), help="Runs at a time. [as many as the GPUs hold; 1 on a CPU]")
@json_option
def sweep_command(
    flags: Flags, extra_args: list[str], dry_run: bool, max_runs: int, parallel: int | None, as_json: bool
) -> int:
    """Run every combination of lists such as --lr 1e-5,3e-5. --model_unique names the sweep.

    --data a,b is a run for each. A mixture goes in brackets: --data '[a,b],c'.
    """
    sweep = plan_sweep(with_commas_as_lists(flags), extra_args, max_runs, dry_run)
    is_the_result = dry_run and not as_json
    click.echo(_describe(sweep), err=not is_the_result)
    if dry_run:
        if as_json:
            print_json(_listing(sweep))
        return 0
    if not sweep.queues:
        status = run_sweep_in_foreground(sweep, parallel)
        click.echo(sweep_view(rank_sweep(sweep.work_dir, sweep.record)).shown(as_json))
        return status
    jobs = start_sweep(sweep, parallel)
    submitted = f"Submitted as {', '.join(jobs)}" if jobs else "Nothing is left to submit"
    ranking = command_for("status", RunPaths(sweep.work_dir, sweep.name))
    click.echo(f"{submitted}. To rank the runs: {ranking}", err=as_json)
    if as_json:
        print_json({**_listing(sweep), "jobs": jobs})
    return 0


def _listing(sweep: PlannedSweep) -> dict[str, object]:
    runs = [{"run_id": one.plan.run_id, "settings": one.varied, "to_start": one.is_to_start} for one in sweep.members]
    return {"sweep": sweep.name, "runs": runs}


def _describe(sweep: PlannedSweep) -> str:
    table = []
    for member in sweep.members:
        values = [f"{key}={value_text(value)}" for key, value in member.varied.items()]
        table.append((member.plan.run_id, *values, "" if member.is_to_start else member.state))
    return f"Sweep {sweep.name}: {len(sweep.members)} runs, {len(sweep.to_start)} to start\n{columns(table, '  ')}"
