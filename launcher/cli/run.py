"""`fmlaunch run` and `fmlaunch resume`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import click

from launcher.api.planning import dry_run_report, plan_launch
from launcher.api.records import find_named_run, recorded_launch
from launcher.cli.messages import show_plan
from launcher.cli.options import Function, SettingsCommand, json_option, print_json, run_argument
from launcher.config.layers import Flags, resolve
from launcher.config.settings import Settings
from launcher.errors import InputError
from launcher.launch.command import shell_line
from launcher.schedulers.registry import scheduler_named


@dataclass(frozen=True)
class LaunchOptions:
    dry_run: bool
    as_json: bool
    all_settings: bool
    follow: bool
    detach: bool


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
def run_command(flags: Flags, extra_args: list[str], **options: bool) -> int:
    """Launch a job. The word `run` may be left out."""
    return _launch(resolve(flags, extra_args), LaunchOptions(**options))


@click.command("resume", cls=SettingsCommand)
@run_argument()
@launch_options
def resume_command(run_id: str, flags: Flags, extra_args: list[str], **options: bool) -> int:
    """Launch a run again, from its record and any flags."""
    changes = dict(flags)
    work_dir = str(changes.pop("work_dir", ""))
    return _launch(enter_recorded_run(run_id, work_dir, changes, extra_args or None), LaunchOptions(**options))


def enter_recorded_run(
    run_id: str, work_dir: str | None, flags: Flags, extra_args: Sequence[str] | None = None
) -> Settings:
    """A run's settings with `flags` on top. The command goes on in the directory that the run was launched in."""
    recorded = recorded_launch(find_named_run(work_dir, run_id), flags, extra_args)
    os.chdir(recorded.directory)
    return recorded.settings


def _launch(settings: Settings, options: LaunchOptions) -> int:
    _check_options(options, scheduler_named(settings.scheduler.name).capabilities.queues)
    plan = plan_launch(settings)
    if not options.dry_run:
        from launcher.cli.starting import start  # A dry run is quicker without all that this imports.

        return start(plan, options.as_json, options.all_settings, options.follow, options.detach)
    report = dry_run_report(plan)
    show_plan(plan, options.all_settings, dry_run=True)
    if options.as_json:
        print_json(report)
    elif report.script:
        click.echo(report.script.rstrip("\n"))
    else:
        click.echo(shell_line(report.command, report.env))
    return 0


def _check_options(options: LaunchOptions, queues: bool) -> None:
    if options.detach and (queues or options.follow):
        message = "--detach is for a local or SSH run that you do not follow."
        raise InputError(message, "A submitted job is detached already.")
    returns_at_once = options.dry_run or options.detach or (queues and not options.follow)
    if options.as_json and not returns_at_once:
        message = "--json needs --dry-run, --detach or a scheduler."
        raise InputError(message, "For a running job use `fmlaunch status --json`.")
