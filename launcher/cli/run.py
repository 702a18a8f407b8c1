"""`fmlaunch run` and `fmlaunch resume`."""

import click

from launcher.api.own_process import LaunchOptions, plan_resume, plan_run
from launcher.api.planning import dry_run_report
from launcher.cli.messages import show_plan
from launcher.cli.options import Function, SettingsCommand, json_option, print_json, run_argument
from launcher.config.layers import Flags
from launcher.launch.command import shell_line
from launcher.launch.plan import LaunchPlan


def launch_options(command: Function) -> Function:
    options = [
        click.option("--dry-run", is_flag=True, help="Print the command or job script; write and start nothing."),
        json_option,
        click.option("--all-settings", is_flag=True, help="Show every setting, not only those that differ."),
        click.option("--follow", is_flag=True, help="After submitting a job, show its output until it ends."),
        click.option("--detach", is_flag=True, help="Let a local or SSH run go on after you log out."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command("run", cls=SettingsCommand, options_metavar="[OPTIONS] [-- ARGUMENTS FOR THE ENTRY POINT]")
@launch_options
def run_command(flags: Flags, extra_args: list[str], all_settings: bool, **chosen: bool) -> int:
    """Launch a job. The word `run` may be left out."""
    options = LaunchOptions(**chosen)
    return _launch(plan_run(flags, extra_args, options), options, all_settings)


@click.command("resume", cls=SettingsCommand)
@run_argument()
@launch_options
def resume_command(run_id: str, flags: Flags, extra_args: list[str], all_settings: bool, **chosen: bool) -> int:
    """Launch a run again, from its record and any flags."""
    options = LaunchOptions(**chosen)
    return _launch(plan_resume(run_id, flags, extra_args, options), options, all_settings)


def _launch(plan: LaunchPlan, options: LaunchOptions, all_settings: bool) -> int:
    if not options.dry_run:
        from launcher.cli.starting import start  # A dry run is quicker without all that this imports.

        return start(plan, options, all_settings)
    report = dry_run_report(plan)
    show_plan(plan, all_settings, dry_run=True)
    if options.as_json:
        print_json(report)
    elif report.script:
        click.echo(report.script.rstrip("\n"))
    else:
        click.echo(shell_line(report.command, report.env))
    return 0
