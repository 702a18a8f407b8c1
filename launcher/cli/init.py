"""`fmlaunch init`."""

from pathlib import Path

import click

from launcher.api.workspace import init_folder
from launcher.cli.messages import value_text
from launcher.cli.options import Command, json_option, print_json
from launcher.console import columns


@click.command("init", cls=Command)
@click.option("--from", "wrapper", type=click.Path(path_type=Path), help="Your edited wrapper, to take defaults from.")
@json_option
def init_command(wrapper: Path | None, as_json: bool) -> None:
    """Lay out a working folder here. Nothing is overwritten."""
    report = init_folder(wrapper)
    if as_json:
        print_json(report)
        return
    rows = [("wrote", path) for path in report.written]
    rows += [("kept", path) for path in report.kept]
    rows += [("took", f"{key} {value_text(value)}") for key, value in report.taken.items()]
    if wrapper and not report.taken:
        rows.append(("took", "nothing: its defaults are the stock wrapper's"))
    rows += [("left", text) for text in report.left]
    click.echo(columns(rows))
