"""What a run's `auto` settings for speed came to. Later attempts inherit that, and so round as the first did."""

from launcher import formats
from launcher.config.training import MatmulLibrary
from launcher.storage import Record, RecordFile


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
