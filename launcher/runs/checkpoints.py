"""Which checkpoints exist, which are whole, and how one becomes visible or goes away.

Order comes from a sequence number that counts a run's saves, never from steps or file times: after a
rollback the latest checkpoint has a lower step than older ones.
"""

import itertools
import os
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import InputError
from launcher.runs.manifest import EXPORT_MARK_NAME, MANIFEST_NAME, CheckpointManifest, ExportMark

UNFINISHED = ".unfinished-"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: CheckpointManifest

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def sequence(self) -> int:
        return self.manifest.sequence

    @property
    def lineage(self) -> int:
        """Which starting point it descends from."""
        return self.manifest.history

    def damage(self) -> str | None:
        """A quick look, by size. Loading checks the content too."""
        for name, (size, _) in self.manifest.files.items():
            try:
                found = (self.path / name).stat().st_size
            except OSError:
                return f"{name} is missing"
            if found != size:
                return f"{name} has {found} bytes, not {size}"
        return None


def read_checkpoint(path: Path) -> Checkpoint | None:
    """None for a folder that is no complete checkpoint of ours."""
    manifest = CheckpointManifest.read(path / MANIFEST_NAME)
    return Checkpoint(path, manifest) if manifest else None


def step_folders(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name.isdigit()] if os.path.isdir(folder) else []


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """The latest first."""
    found = filter(None, map(read_checkpoint, step_folders(folder)))
    return sorted(found, key=lambda checkpoint: -checkpoint.sequence)


def find_checkpoint(folder: Path, step: int | None = None) -> Checkpoint:
    """The whole checkpoint of `step`, or the latest. Raises InputError if there is none."""
    checkpoints = list_checkpoints(folder)
    for checkpoint in checkpoints:
        problem = checkpoint.damage() if checkpoint.step == step else None
        if problem:
            raise InputError(f"{checkpoint.path} is damaged: {problem}.", "Choose another --step.")
    whole = [checkpoint for checkpoint in checkpoints if not checkpoint.damage()]
    chosen = next((checkpoint for checkpoint in whole if step in (None, checkpoint.step)), None)
    if not chosen:
        steps = ", ".join(str(step) for step in sorted(checkpoint.step for checkpoint in whole))
        raise InputError(
            f"{folder} has no whole checkpoint" + (f" of step {step}." if step is not None else "."),
            f"It has steps {steps}." if steps else "It has not saved yet; `fmlaunch status` shows its state.",
        )
    return chosen


def size_and_checksum(path: Path) -> tuple[int, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**23):
            checksum = zlib.crc32(block, checksum)
        return file.tell(), checksum


def unfinished_folder(target: Path) -> Path:
    """Where `target` is written until it is complete."""
    return target.with_name(UNFINISHED + target.name)


def remove_unfinished(folder: Path) -> None:
    for path in folder.glob(UNFINISHED + "*"):
        shutil.rmtree(path, ignore_errors=True)


def commit(target: Path, manifest: CheckpointManifest | ExportMark) -> Path | None:
    """Make the unfinished folder of `target` visible. Returns where a folder in the way went."""
    name = EXPORT_MARK_NAME if isinstance(manifest, ExportMark) else MANIFEST_NAME
    manifest.write(unfinished_folder(target) / name)
    aside = None
    if os.path.lexists(target):
        names = (target.with_name(f"{target.name}.replaced-{n}") for n in itertools.count(1))
        aside = target.rename(next(path for path in names if not os.path.lexists(path)))
    unfinished_folder(target).rename(target)
    # The rename has to be on disk before an older checkpoint is pruned.
    descriptor = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return aside


def prune(folder: Path, keep: int) -> None:
    """Keep the newest whole checkpoints of the current lineage. Other lineages are the user's to remove."""
    checkpoints = list_checkpoints(folder)
    own = [one for one in checkpoints if one.lineage == checkpoints[0].lineage and not one.damage()]
    for checkpoint in own[keep:]:
        shutil.rmtree(checkpoint.path.rename(unfinished_folder(checkpoint.path)), ignore_errors=True)
