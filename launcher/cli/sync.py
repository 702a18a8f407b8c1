"""`fmlaunch sync`."""

import click

from launcher.api.records import find_named_run
from launcher.api.sync import sync_run
from launcher.cli.options import Command, json_option, print_json, run_argument, work_dir_option
from launcher.config.launching import TRACKERS
from launcher.console import printable
from launcher.errors import EXIT_FAILED


@click.command("sync", cls=Command)
@run_argument()
@click.option("--report_to", multiple=True, type=click.Choice(TRACKERS), help="May be repeated. [the run's own]")
@json_option
@work_dir_option
def sync_command(run_id: str, report_to: tuple[str, ...], as_json: bool, work_dir: str | None) -> int:
    """Send W&B or MLflow what it lacks of a run. The exit status is 1 if that fails."""
    statuses = sync_run(find_named_run(work_dir, run_id), report_to)
    if as_json:
        print_json(statuses)
    else:
        click.echo("\n".join(printable(status.describe()) for status in statuses))
    return EXIT_FAILED if any(status.error for status in statuses) else 0
