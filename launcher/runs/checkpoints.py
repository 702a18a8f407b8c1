"""Which checkpoints exist, which are whole, and how one becomes visible.

Order comes from a sequence number that counts a run's saves, never from steps or file times: after a
rollback the latest checkpoint has a lower step than older ones.
"""

import contextlib
import errno
import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import InputError
from launcher.retry import retrying
from launcher.runs.integrity import size_damage
from launcher.runs.manifest import EXPORT_MARK_NAME, MANIFEST_NAME, CheckpointManifest, ExportMark, FileChecksums
from launcher.runs.paths import RunPaths
from launcher.shared_fs import list_fresh
from launcher.storage import digest, read_range, write_text

UNFINISHED = ".unfinished-"
DAMAGE_NOTE = "damaged.txt"
BASE_NOTE = "base-of-"
SHARD_INDEX_NAME = "shards.npz"
TENSOR_FILE_ENDINGS = (".distcp", ".metadata", SHARD_INDEX_NAME)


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

    @property
    def first_lineage(self) -> int:
        return self.manifest.first_history or self.lineage

    @property
    def tensor_files(self) -> FileChecksums:
        return {name: one for name, one in self.manifest.files.items() if name.endswith(TENSOR_FILE_ENDINGS)}

    @property
    def side_files(self) -> FileChecksums:
        """Its config and tokenizer, which can be made again."""
        return {name: one for name, one in self.manifest.files.items() if not name.endswith(TENSOR_FILE_ENDINGS)}

    def damage(self) -> str | None:
        """A quick look at its tensors, by size. Loading checks the content too."""
        return size_damage(self.path, self.tensor_files)

    def noted_damage(self) -> str | None:
        """What the last reading of its content has found. It may have been restored since, so a resume reads anew."""
        return read_range(self.path / DAMAGE_NOTE, 0, 1000).decode(errors="replace") or None

    def note_adapter(self, folder: Path) -> None:
        """That the run with this folder of checkpoints trains an adapter on these weights."""
        with contextlib.suppress(OSError):  # It may be another user's.
            write_text(self.path / f"{BASE_NOTE}{digest(str(folder), 8)}", str(folder))

    def is_base_of_adapter(self) -> bool:
        folders = [Path(os.fsdecode(read_range(note, 0, 10_000))) for note in self.path.glob(f"{BASE_NOTE}*")]
        return any(folder.exists() or RunPaths.around(folder).logs.exists() for folder in folders)

    def note_damage(self, problem: str | None) -> None:
        with contextlib.suppress(OSError):  # It may be another user's.
            if problem:
                write_text(self.path / DAMAGE_NOTE, problem)
            elif self.noted_damage():
                (self.path / DAMAGE_NOTE).unlink()


def read_checkpoint(path: Path) -> Checkpoint | None:
    """None for a folder that is no complete checkpoint of ours."""
    manifest = CheckpointManifest.read(path / MANIFEST_NAME)
    return Checkpoint(path, manifest) if manifest else None


def step_folders(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in retrying(lambda: list_fresh(folder), f"list {folder}") if name.isdecimal()]
    except OSError:
        return []


def was_checkpoint(path: Path) -> bool:
    """Whether a folder with no readable manifest holds the remains of one."""
    try:
        names = retrying(lambda: os.listdir(path), f"list {path}")
    except OSError:
        return False
    return any(name.endswith((MANIFEST_NAME, *TENSOR_FILE_ENDINGS)) for name in names)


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


def unfinished_folder(target: Path) -> Path:
    """Where `target` is written until it is complete. Each has a name of its own, which no earlier writer can share."""
    return target.with_name(f"{UNFINISHED}{target.name}-{os.urandom(4).hex()}")


def remove_unfinished(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for path in folder.glob(UNFINISHED + "*"):
            shutil.rmtree(path, ignore_errors=True)


def commit(unfinished: Path, target: Path, manifest: CheckpointManifest | ExportMark) -> Path | None:
    """Give the folder its manifest and its name. Returns where a folder in the way went."""
    manifest.write(unfinished / (EXPORT_MARK_NAME if isinstance(manifest, ExportMark) else MANIFEST_NAME))
    action = f"save {target}"
    retrying(lambda: _sync_folder(unfinished), action)
    taken = retrying(lambda: os.listdir(target.parent), action)
    aside = None
    if target.name in taken:
        names = (f"{target.name}.replaced-{n}" for n in itertools.count(1))
        aside = target.with_name(next(name for name in names if name not in taken))
        _rename(target, aside, action)
    _rename(unfinished, target, action)
    # The rename has to be on disk before an older checkpoint is pruned.
    retrying(lambda: _sync_folder(target.parent), action)
    return aside


def _rename(source: Path, target: Path, action: str) -> None:
    try:
        retrying(lambda: source.rename(target), action)
    except FileNotFoundError:
        if not target.exists():  # Otherwise a try that was reported as failed had worked, as happens on NFS.
            raise


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
