"""The output_dir of a transformers Trainer: whose it is, and from which checkpoint a training goes on."""

import json
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from launcher.storage import write_text

OWNER_NAME = "fmlaunch-run"
START_NAME = "fmlaunch-start"
WHOLE_MARK = "fmlaunch-whole"
AUTO, NEVER = "auto", "never"


@dataclass(frozen=True)
class OutputDir:
    path: Path
    run_folder: Path
    """FMLAUNCH_CHECKPOINT_DIR, which no other run uses."""
    seed_files: int
    """How many a whole checkpoint has: one for each rank, unless only the model is saved."""

    def claim(self, run_id: str) -> None:
        """Two runs with one output_dir would each go on from the other's checkpoints."""
        self.path.mkdir(parents=True, exist_ok=True)
        owner = self.path / OWNER_NAME
        if self._is_in_run_folder(self.path):
            return
        if not owner.exists() and not self.checkpoints():
            owner.write_text(run_id)
        if not owner.exists() or owner.read_text().strip() != run_id:
            raise RuntimeError(
                f"output_dir {self.path} belongs to another run. Use os.environ['FMLAUNCH_CHECKPOINT_DIR']; "
                f"or, to go on from its checkpoints, write this run's ID into {owner}."
            )

    def checkpoints(self) -> list[Path]:
        """The latest first."""
        return sorted(filter(self.is_place_of_checkpoint, self.path.glob("checkpoint-*")), key=_step_of, reverse=True)

    def is_place_of_checkpoint(self, folder: Path) -> bool:
        return bool(re.fullmatch(r"checkpoint-\d+", folder.name)) and folder.parent.resolve() == self.path.resolve()

    def set_unfinished_aside(self) -> None:
        """Trainer would write into these again, and count them among those that it keeps."""
        for folder in self.checkpoints():
            if _is_whole(folder, self.seed_files):
                break
            folder.rename(folder.with_name(f"unfinished-{folder.name}-{os.urandom(2).hex()}"))

    def has_applied(self, resume: str) -> bool:
        """Either spelling of a path will do, so that neither another way to write it nor a moved folder is new."""
        applied = self._start()
        return any(applied.get(key) == value for key, value in _spellings(resume).items())

    def starting_point(self) -> str:
        """The latest value of `resume` that was applied."""
        return self._start().get("real", AUTO)

    def apply(self, resume: str) -> Path | None:
        """Moves the checkpoints that would win over this starting point to a new folder, which it returns."""
        in_the_way = self.checkpoints()
        if resume != NEVER:
            self._check_named(resume)
            if self.is_place_of_checkpoint(Path(resume)):
                in_the_way = [folder for folder in in_the_way if _step_of(folder) > _step_of(Path(resume))]
        aside = self.path / f"earlier-{os.urandom(2).hex()}"
        # The latest goes last, so that a kill in between leaves the run where it was.
        for folder in reversed(in_the_way):
            aside.mkdir(exist_ok=True)
            folder.rename(aside / folder.name)
        # If this were lost, the next restart would set aside all that has been trained since.
        write_text(self.path / START_NAME, json.dumps(_spellings(resume)))
        return aside if in_the_way else None

    def _check_named(self, resume: str) -> None:
        folder = Path(resume)
        is_own = self.is_place_of_checkpoint(folder)
        # One from elsewhere may have been saved by fewer ranks.
        if not _is_whole(folder, self.seed_files if is_own else min(1, self.seed_files)):
            raise RuntimeError(
                f"resume {resume} is not a whole checkpoint of transformers' Trainer. "
                f"It takes auto, never, or a folder such as {self.path / 'checkpoint-500'}."
            )
        if self._is_in_run_folder(folder) and not (is_own or self._was_set_aside(folder)):
            raise RuntimeError(
                f"resume {resume} is in this run's folder, but not of the training into {self.path}. "
                "Pass --resume auto, and give it to the train() that it is for, as resume_from_checkpoint."
            )

    def _was_set_aside(self, folder: Path) -> bool:
        parent = folder.resolve().parent
        return parent.name.startswith("earlier-") and parent.parent == self.path.resolve()

    def _is_in_run_folder(self, folder: Path) -> bool:
        return folder.resolve().is_relative_to(self.run_folder.resolve())

    def _start(self) -> dict[str, str]:
        file = self.path / START_NAME
        try:
            return dict(json.loads(file.read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            raise RuntimeError(f"{file} is garbled. Delete it, and pass --resume auto.") from None


def _spellings(resume: str) -> dict[str, str]:
    return {"name": os.path.normpath(resume), "real": resume if resume == NEVER else os.path.realpath(resume)}


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def _is_whole(folder: Path, seed_files: int) -> bool:
    """Trainer removes the checkpoint before it a moment before we mark this one, so one with no mark may be whole."""
    if (folder / WHOLE_MARK).exists():
        return True
    try:
        json.loads((folder / "trainer_state.json").read_bytes())  # Rank 0 writes it last, and the others their seeds.
    except (OSError, ValueError):
        return False
    return sum(map(zipfile.is_zipfile, folder.glob("rng_state*.pth"))) >= seed_files
