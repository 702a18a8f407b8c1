"""`fmlaunch clean`."""

import itertools
import logging
import os
from typing import TYPE_CHECKING

import click

from launcher.api.records import find_named_runs, work_folder
from launcher.cli.options import Command, json_option, print_json, runs_argument, work_dir_option
from launcher.console import columns, printable
from launcher.errors import EXIT_FAILED
from launcher.units import size

if TYPE_CHECKING:
    from launcher.api.clean.survey import Survey

logger = logging.getLogger(__name__)


@click.command("clean", cls=Command)
@runs_argument()
@click.option(
    "--keep",
    metavar="N",
    type=click.IntRange(1),
    help="Let older checkpoints go too: keep the latest N of each run, its best, and those of keep_every.",
)
@click.option("--yes", is_flag=True, help="Remove what is listed.")
@json_option
@work_dir_option
def clean_command(run_ids: tuple[str, ...], keep: int | None, yes: bool, as_json: bool, work_dir: str | None) -> int:
    """Show what takes disk space, and what could go."""
    from launcher.api.clean.survey import remove, survey  # Only now, so that --help does not wait for numpy.

    folder = work_folder(work_dir)
    found = survey(folder, find_named_runs(folder, run_ids), keep)
    if yes:
        found = remove(folder, found)
    if as_json:
        print_json(found)
    elif found.usage:
        click.echo(_describe(found, keep))
    else:
        logger.info(f"No runs in {folder}.")
    for failure in found.failures:
        logger.error(failure)
    return EXIT_FAILED if found.failures else 0


def _describe(found: "Survey", keep: int | None) -> str:
    def shown(count: int) -> str:
        return size(count) if count else ""

    usage = [(one.name, one.state or "", size(one.bytes), shown(one.removable_bytes)) for one in found.usage]
    total = size(sum(one.bytes for one in found.removable))
    blocks = [columns([("", "state", "on disk", "could go"), *usage])]
    rows = []
    for (run_id, reason), group in itertools.groupby(found.removable, key=lambda one: (one.run_id, one.reason)):
        items = list(group)
        if run_id or len(items) == 1:
            rows += [(one.path, size(one.bytes), reason) for one in items]
        else:  # The names of a cache's files say nothing. --json has them.
            place = f"{len(items):,} files in {os.path.commonpath([one.path for one in items])}"
            rows.append((place, size(sum(one.bytes for one in items)), reason))
    if rows:
        blocks.append(f"{'Removed' if found.is_removed else 'Could go'}\n{columns(rows, '  ')}")
    if found.notes:
        blocks.append("\n".join(map(printable, found.notes)))
    if not rows:
        verdict = "Nothing was removed." if found.is_removed else "Nothing can go."
    else:
        verdict = f"Freed {total}." if found.is_removed else f"With --yes, this frees {total}."
    if found.older_checkpoints_bytes and not keep:
        verdict += f" With --keep 1, older checkpoints would free {size(found.older_checkpoints_bytes)} more."
    return "\n\n".join([*blocks, verdict])
