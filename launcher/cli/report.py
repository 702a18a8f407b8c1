"""`fmlaunch report`."""

import click

from launcher.api.records import find_named_runs, work_folder
from launcher.cli.options import Command, runs_argument, work_dir_option
from launcher.console import printable


@click.command("report", cls=Command)
@runs_argument(required=True)
@click.option("-o", "--output", metavar="FILE", default="report.html", help="The page to write. [report.html]")
@work_dir_option
def report_command(run_ids: tuple[str, ...], output: str, work_dir: str | None) -> None:
    """Write one HTML page about a run, several, or a sweep."""
    runs = find_named_runs(work_folder(work_dir), run_ids)
    from launcher.api.report.page import write_report  # Only now, so that --help does not wait for matplotlib.

    click.echo(printable(str(write_report(runs, output))))
