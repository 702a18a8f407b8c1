"""`fmlaunch verify`."""

import click

from launcher.api.records import find_named_run
from launcher.api.verify import verify_run
from launcher.cli.options import Command, json_option, print_json, run_argument, work_dir_option
from launcher.console import ProgressBar
from launcher.errors import EXIT_FAILED


@click.command("verify", cls=Command)
@run_argument()
@json_option
@work_dir_option
def verify_command(run_id: str, as_json: bool, work_dir: str | None) -> int:
    """Check every stored byte of a run, and name what is damaged."""
    bar = ProgressBar()
    try:
        result = verify_run(find_named_run(work_dir, run_id), lambda path: bar.show("verifying", 0, None, path))
    finally:
        bar.close()
    if as_json:
        print_json(result)
    else:
        damaged = [
            f"{one.problem} {one.remedy}" if one.is_unreadable else f"Damaged: {one.path} {one.problem}. {one.remedy}"
            for one in result.damage
        ]
        verdict = damaged or [f"Run {result.run_id}: no damage in {', '.join(result.checked)}."]
        click.echo("\n".join([*(f"Not checked: {line}" for line in result.unchecked), *verdict]))
    return EXIT_FAILED if result.damage else 0
