"""What could go from a run's folder of checkpoints."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.api.clean.disk import entries_of, is_behind_link
from launcher.api.clean.needs import KnownRun
from launcher.config.training import CheckpointSettings
from launcher.runs.checkpoints import BASE_NOTE, DAMAGE_NOTE, UNFINISHED, read_checkpoint
from launcher.runs.manifest import EXPORT_MARK_NAME, MANIFEST_NAME, SCORE_NAME, ExportMark
from launcher.runs.retention import Retention, expendable

UNFINISHED_NAME = re.compile(rf"{re.escape(UNFINISHED)}.+-[0-9a-f]{{8}}")
REPLACED_NAME = re.compile(r"(.+)\.replaced-\d+")
OUR_NOTES = {MANIFEST_NAME, EXPORT_MARK_NAME, SCORE_NAME, DAMAGE_NOTE}


def candidates(run: KnownRun, keep: int | None) -> Iterator[tuple[Path, str]]:
    """Each with its reason. `keep` takes the place of the run's own save_total_limit."""
    whole = [one for one in run.checkpoints if not (one.damage() or one.noted_damage())]
    for folder in entries_of(run.paths.checkpoints):
        replaced = REPLACED_NAME.fullmatch(folder.name)
        if UNFINISHED_NAME.fullmatch(folder.name) and folder.is_dir():
            yield folder, "a save or a removal that was cut short"
        # While the run has nothing else to go on from, one of these may be its last hope.
        elif replaced and whole and _own_files(folder) is not None:
            yield folder, f"replaced by a later {replaced[1]}"
    # Behind a damaged latest one, a person should look first.
    if not whole or whole[0] is not run.checkpoints[0]:
        return
    settings = CheckpointSettings.from_values(whole[0].manifest.settings)
    retention = Retention(keep, settings.keep_best or 1, settings.keep_every or 0) if keep else Retention.of(settings)
    for checkpoint in expendable(whole, retention) if retention else ():
        yield checkpoint.path, f"older than the latest {keep}" if keep else "beyond save_total_limit"


def reason_to_stay(folder: Path, work_dir: str, named: dict[str, str]) -> str | None:
    if is_behind_link(folder, work_dir):
        return "it lies behind a link"
    if user := named.get(os.path.realpath(folder)) or named.get(f"{os.path.realpath(folder.parent)}/*"):
        return f"run {user} refers to it"
    replaced = REPLACED_NAME.fullmatch(folder.name)
    if replaced and (user := named.get(os.path.realpath(folder.with_name(replaced[1])))):
        return f"run {user} may have begun from it, when it was called {replaced[1]}"
    own = _own_files(folder)
    if own is None:  # Unfinished, under a name that only we give.
        return None
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            path = Path(parent, name)
            if path.is_symlink() or (
                name in files and not name.startswith(BASE_NOTE) and str(path.relative_to(folder)) not in own
            ):
                return f"fmlaunch did not write its {path.relative_to(folder)}"
    return None


def _own_files(folder: Path) -> set[str] | None:
    """None unless it is a checkpoint or an export of ours."""
    checkpoint = read_checkpoint(folder)
    manifest = checkpoint.manifest if checkpoint else ExportMark.read(folder / EXPORT_MARK_NAME)
    return {*manifest.files, *OUR_NOTES} if manifest else None
