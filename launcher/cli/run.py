"""`fmlaunch run` and `fmlaunch resume`."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

from launcher.cli.messages import show_plan
from launcher.cli.options import Flags, SettingsCommand, json_option, named_run, print_json, run_argument
from launcher.config.layers import override, resolve
from launcher.config.settings import Settings, StoredSettings
from launcher.errors import InputError, raise_all
from launcher.launch.checks import check_plan
from launcher.launch.command import shell_line
from launcher.launch.files import PATH_KEYS
from launcher.launch.plan import CERTAIN, LaunchPlan, make_plan

# Where one launch ran says nothing about the next.
OF_ONE_LAUNCH = ("node_rank", "master_addr", "skip_checks", "dependency")


def launch_options(command: Callable[..., int]) -> Any:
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
def run_command(flags: Flags, extra_args: list[str], **how: bool) -> int:
    """Launch a job. The word `run` may be left out."""
    return launch(resolve(flags, extra_args), **how)


@click.command("resume", cls=SettingsCommand)
@run_argument()
@launch_options
def resume_command(run_id: str, flags: Flags, extra_args: list[str], **how: bool) -> int:
    """Launch a run again, from its record and any flags."""
    settings = recorded_settings(run_id, flags)
    return launch(replace(settings, extra_args=tuple(extra_args) or settings.extra_args), **how)


def recorded_settings(run_id: str, flags: Flags) -> Settings:
    """A run's settings with `flags` on top. Changes to the directory that it was launched in."""
    from launcher.runs.record import read_record

    if fixed := [key for key in ("config", "model_unique") if key in flags]:
        raise InputError(
            f"--{fixed[0]} cannot change for a recorded run.",
            "Launch with --config and --model_unique instead.",
        )
    paths = named_run(flags.get("work_dir"), run_id).absolute()
    record = read_record(paths)
    settings = Settings.from_stored(StoredSettings.model_validate(record["given"])).without(*OF_ONE_LAUNCH)
    settings = settings.without(*(key for key in ("nnodes", "n_gpus") if not settings.chosen(key)))
    recorded_work_dir = os.path.expanduser(settings.launch.work_dir)
    # If the folder was moved or copied, its relative paths now start here.
    in_place = os.path.realpath(os.path.join(record["directory"], recorded_work_dir)) == os.path.realpath(
        paths.work_dir
    )
    if in_place and os.path.isdir(record["directory"]) and not os.path.samefile(record["directory"], "."):
        flags = {key: os.path.abspath(v) if key in PATH_KEYS and os.path.exists(v) else v for key, v in flags.items()}
        os.chdir(record["directory"])
    if os.path.realpath(recorded_work_dir) != os.path.realpath(paths.work_dir):
        settings = settings.derive("where the run was found", work_dir=paths.work_dir)
    settings = settings.derive("the run", model_unique=paths.run_id)
    return override(settings, {key: value for key, value in flags.items() if key != "work_dir"})


def launch(
    settings: Settings,
    dry_run: bool = False,
    as_json: bool = False,
    all_settings: bool = False,
    follow: bool = False,
    detach: bool = False,
) -> int:
    queued = settings.launch.scheduler not in ("local", "ssh")
    if detach and (queued or follow):
        raise InputError(
            "--detach is for a local or SSH run that you do not follow.",
            "A submitted job is detached already.",
        )
    if as_json and not (dry_run or detach or (queued and not follow)):
        raise InputError(
            "--json needs --dry-run, --detach or a scheduler.",
            "For a running job use `fmlaunch status --json`.",
        )
    plan = check_plan(make_plan(settings, os.environ))
    if dry_run:
        return _dry_run(plan, as_json, all_settings)
    from launcher.cli.starting import start

    return start(plan, as_json, all_settings, follow, detach)


def _dry_run(plan: LaunchPlan, as_json: bool, all_settings: bool) -> int:
    raise_all([problem for problem in plan.problems if problem.kind == CERTAIN])
    script = None
    if plan.is_remote:
        from launcher.schedulers.submission import Submission

        script = Submission.of(plan).script
    show_plan(plan, all_settings, dry_run=True)
    if as_json:
        print_json(plan.to_json(script))
    else:
        click.echo(script.rstrip("\n") if script else shell_line(plan.command, plan.env))
    return 0
