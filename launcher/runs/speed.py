"""What a run's `auto` settings for speed came to. Later attempts inherit that, and so round as the first did."""

import logging
import os
from pathlib import Path

from launcher import formats
from launcher.config.training import MatmulLibrary
from launcher.retry import retrying
from launcher.storage import Record, RecordFile

logger = logging.getLogger(__name__)


class SpeedChoices(Record):
    """None of them changes a loss beyond rounding."""

    recomputed_blocks: int
    """How many blocks, from the first on, recompute their activations in the backward pass."""
    compile: bool
    loss_chunk: int
    matmul_library: MatmulLibrary = "torch"
    keeps_weights: bool = False
    """Whether a rank holds the weights that it computes with all through a step, and not one block's at a time."""

    def changed(self, **changes: object) -> "SpeedChoices":
        return self.model_copy(update=changes)


class SpeedRecord(RecordFile):
    """A run's speed.json."""

    FORMAT = formats.SPEED

    conditions: str
    """A digest of the devices, the model, the batch and the settings for which the choices were made."""
    steps: int | None
    """How long the run was to be."""
    choices: SpeedChoices

    @classmethod
    def load(cls, path: Path) -> "SpeedRecord | None":
        """As `read`, with a warning if it is damaged."""
        record = cls.read(path)
        if not record and os.path.exists(path):
            logger.warning(f"{path} is damaged, so the choices for speed are made again; losses may round otherwise.")
        return record

    def keep(self, path: Path) -> None:
        """A restart that has changed nothing writes nothing, and so needs no room on the disk for this."""
        if self.read(path) != self:
            retrying(lambda: path.parent.mkdir(parents=True, exist_ok=True), f"create {path.parent}")
            self.write(path)
