"""`fmlaunch doctor`."""

import click

from launcher.api.doctor import examine
from launcher.cli.options import SettingsCommand, json_option, print_json
from launcher.config.layers import Flags
from launcher.console import columns
from launcher.errors import EXIT_FAILED


@click.command("doctor", cls=SettingsCommand)
@json_option
def doctor_command(flags: Flags, extra_args: list[str], as_json: bool) -> int:
    """Check a launch, and test its nodes and their links."""
    report = examine(flags, extra_args)
    if as_json:
        print_json(report)
    else:
        click.echo(columns([(one.result, one.check, one.detail) for one in report.checks]))
    return 0 if report.ok else EXIT_FAILED
