"""What a checkpoint and an export say about themselves. All of these field names are stored."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from launcher import formats
from launcher.config.fields import SettingValue
from launcher.config.parallel import StoredBatch
from launcher.config.training import BatchSettings, Precision
from launcher.storage import JsonObject, Record, RecordFile

MANIFEST_NAME = "checkpoint.json"
SCORE_NAME = "score.json"
EXPORT_MARK_NAME = "fmlaunch.json"

FileChecksums = dict[str, tuple[int, int]]
"""Each file's size and CRC-32, by its name."""


RowRange = tuple[int, int]
"""The first row, and the one after the last."""


@dataclass(frozen=True)
class SeenStep:
    """A recent step, as the watch for divergence remembers it."""

    first_row: int
    loss: float
    targets: int
    grad_norm: float


@dataclass(frozen=True)
class Spike:
    step: int
    """The first at which it showed."""
    measure: Literal["loss", "grad_norm"]
    value: float | None
    """None if it was not finite."""
    usual: float
    """What the measure had been before."""
    limit: float
    """Below this, the measure counts as usual again."""
    kept: int | None = None
    """The step of the last checkpoint from before it."""
    ended: int | None = None
    """The step by which the run had recovered, or to which it was rolled back."""

    def describe(self) -> str:
        measure = "the loss" if self.measure == "loss" else "the gradient's norm"
        value = "a non-finite value" if self.value is None else f"{self.value:.4g}"
        return f"{measure} went from {self.usual:.4g} to {value} at step {self.step}"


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
    recent: tuple[SeenStep, ...] = ()
    spikes: tuple[Spike, ...] = ()
    """The latest few, in order."""
    rollbacks: int = 0
    """Since the run last got well past a spike."""
    passed_over: tuple[RowRange, ...] = ()
    """The rows that rollbacks have skipped, in order."""
    source_tokens: tuple[int, ...] = ()
    """The tokens trained on, by source of the DataHistory. Sources that were added later may be missing at its end."""
    phases_begun: tuple[tuple[int, int], ...] = ()
    """For each phase of the mixture so far: its first row, and the steps that there really were before it."""

    def first_kept_row(self, row: int) -> int:
        """`row`, or the next that is not passed over."""
        return next((end for start, end in self.passed_over if start <= row < end), row)

    @property
    def open_spike(self) -> Spike | None:
        return self.spikes[-1] if self.spikes and self.spikes[-1].ended is None else None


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


class MixturePhase(MixtureState):
    """A stretch of rows, up to the next phase's first, in which the sources' shares stay the same."""

    step: int
    """The steps that were expected before it."""
    weights: list[float]
    """In any unit. 0 for a source that it does not use."""

    @property
    def shares(self) -> list[float]:
        return [weight / sum(self.weights) for weight in self.weights]


class KnownSource(Record):
    """A source that a run has, or once had."""

    name: str
    hash: str
    rows: int
    tokens: int
    """These three stand for its content."""
    end_ids: tuple[int, ...]
    is_dropped: bool = False
    path: str = ""
    """The real one, if a flag named it."""
    row_index: str = ""
    """The name of its rows in the token cache. A rollback may need them after it was dropped."""
    token_files: JsonObject | None = None
    """In place of that, for token files: what opens them."""


class DataHistory(Record):
    """Which row comes from where, over the whole of a run. A source keeps its place in the lists for good."""

    sources: list[KnownSource]
    phases: list[MixturePhase]
    """With those that a schedule has still to bring."""
    row_settings: str
    """A digest of the settings by which every source's rows are cut and shuffled."""
    asked: str
    """A digest of the weights and limits that the last phases were made for."""
    fingerprint: str
    """Of the data as the latest launch named it."""


class Adapter(Record):
    """A LoRA, apart from its numbers."""

    r: int
    alpha: float
    adapted: tuple[str, ...]
    """The linear layers that have one, by their names in the model."""
    whole: tuple[str, ...]
    """The embedding and the head, where they are trained too."""

    @property
    def scale(self) -> float:
        return self.alpha / self.r


class BaseWeights(Record):
    """The frozen weights that an adapter was trained on."""

    name: str
    """An absolute path or a hub name. Empty for new weights, which the checkpoint holds itself."""
    checksum: str
    """Of the tensors, whichever files they are in."""


class LaunchManifest(Record):
    """What every checkpoint of one launch says."""

    history: int
    """Its lineage. Each new starting point begins another, and a run resumes only within its latest."""
    first_history: int | None = None
    """The lineage in which its training began, if a starting point was one of the run's own checkpoints."""
    points: dict[str, StartingPoint]
    """By setting."""
    settings: dict[str, SettingValue]
    """The TrainJob's, by key. Those of a later release are absent."""
    model: JsonObject
    """The Hugging Face config."""
    data: str
    """Names the history of its rows. Before version 3, it was always the fingerprint of the tokens and their order."""
    data_rules: int = 1
    """The version of `formats.DATA_RULES` by which those tokens were made."""
    mixture: MixtureState | None = None
    """In version 2."""
    data_history: DataHistory | None = None
    """From version 3 on."""
    row_indexes: tuple[str, ...] = ()
    """Its rows in the token cache, as paths from the folder of its run's checkpoints. Version 1 does not say."""
    precision: Precision
    lr: float
    """The peak rate, also where the setting is `auto`."""
    world_size: int
    global_batch_size: int
    adapter: Adapter | None = None
    base: BaseWeights | None = None
    """With these two, the checkpoint holds only what was trained, and what the base lacks."""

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
    sound: bool = True
    """Whether its weights were seen to give a usual loss. Version 1 never looked."""


class Score(RecordFile):
    """A checkpoint's score.json. It is no part of the manifest, since a run that stops saves before it evaluates."""

    FORMAT = formats.SCORE

    eval_loss: float
    data: str
    """A digest of the rows that it was evaluated on. Only scores on the same rows are compared."""


class ExportMark(RecordFile):
    """An export's fmlaunch.json: the checkpoint that it was made from."""

    FORMAT = formats.EXPORT

    step: int
    sequence: int
    files: FileChecksums = Field(default_factory=dict)
    """Version 1 does not say."""
    base: BaseWeights | None = None
    """Of an adapter."""

    @property
    def weight_files(self) -> FileChecksums:
        """People edit the others on purpose."""
        return {name: one for name, one in self.files.items() if name.endswith(".safetensors")}
