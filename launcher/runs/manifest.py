"""What a checkpoint and an export say about themselves. All of these field names are stored."""

from dataclasses import dataclass

from launcher import formats
from launcher.config.fields import SettingValue
from launcher.config.parallel import StoredBatch
from launcher.config.training import BatchSettings, Precision
from launcher.storage import JsonObject, Record, RecordFile

MANIFEST_NAME = "checkpoint.json"
EXPORT_MARK_NAME = "fmlaunch.json"

FileChecksums = dict[str, tuple[int, int]]
"""Each file's size and CRC-32, by its name."""


@dataclass
class TrainState:
    """With the tensors, all that a resume needs."""

    step: int = 0
    rows: int = 0
    """The position in the data: how many rows have been consumed."""
    tokens: int = 0
    skipped: int = 0
    adam_step: int = 0
    schedule_start: int = 0
    """The step from which resume_no_optimze warms up again."""
    loss_scale: float = 1.0
    updates_at_scale: int = 0
    """Steps since the loss scale last changed."""


class StartingPoint(Record):
    """A value of pretrained_model, resume_ckpt or resume that a run has applied, and so will not apply again."""

    name: str
    real: str
    """The name, with links resolved."""
    switches: tuple[bool, ...]
    """For resume_ckpt: only_load_model, load_grad and load_dataloader_ckpt."""

    def is_same(self, other: "StartingPoint") -> bool:
        """Neither another spelling of a path nor a moved work folder is a new starting point."""
        return self.switches == other.switches and (self.name == other.name or self.real == other.real)


class MixtureState(Record):
    """With the number of rows consumed, this gives how far each source has been read. The lists are by source."""

    limits: list[int | None]
    """The rows that each may give in all."""
    first_row: int
    taken: list[int]
    """The rows that each had given before `first_row`, from which on these limits have held."""


class LaunchManifest(Record):
    """What every checkpoint of one launch says."""

    history: int
    """Its lineage. Each new starting point begins another, and a run resumes only within its latest."""
    points: dict[str, StartingPoint]
    """By setting."""
    settings: dict[str, SettingValue]
    """The TrainJob's, by key. Those of a later release are absent."""
    model: JsonObject
    """The Hugging Face config."""
    data: str
    """The fingerprint of the tokens and their order."""
    data_rules: int = 1
    """The version of `formats.DATA_RULES` by which those tokens were made."""
    mixture: MixtureState | None = None
    """Version 1 does not say."""
    precision: Precision
    lr: float
    """The peak rate, also where the setting is `auto`."""
    world_size: int
    global_batch_size: int

    @property
    def batch(self) -> StoredBatch:
        given = BatchSettings.from_values(self.settings)
        return StoredBatch(given.batch_size, given.grad_accum, self.global_batch_size)


class CheckpointManifest(LaunchManifest, RecordFile):
    """A checkpoint's checkpoint.json. It is written last, so a folder that has one is complete."""

    FORMAT = formats.CHECKPOINT

    step: int
    time: float
    state: TrainState
    sequence: int
    """Counts the run's saves. After a rollback the latest has a lower step than older ones."""
    files: FileChecksums


class ExportMark(RecordFile):
    """An export's fmlaunch.json: the checkpoint that it was made from."""

    FORMAT = formats.EXPORT

    step: int
    sequence: int
