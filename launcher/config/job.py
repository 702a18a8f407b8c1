"""What the entry point is to do: its settings, resolved and frozen, in small groups."""

from collections.abc import Mapping
from dataclasses import dataclass

from launcher.config.fields import SettingValue
from launcher.config.training import (
    BatchSettings,
    CheckpointSettings,
    DataSettings,
    EvalSettings,
    LegacySettings,
    LoggingSettings,
    LoraSettings,
    ModelSettings,
    OptimizerSettings,
    ParallelSettings,
    ScheduleSettings,
    SeedSettings,
)

COMPILER_CACHE = "compile"
"""Its folder in cache_dir."""
FM9G_VOCAB = "./tokenizer/vocab.txt"


@dataclass(frozen=True)
class JobPaths:
    """Where the entry point writes, spelled as it gets them. The defaults serve a command that is typed by hand."""

    save: str = ""
    """The folder of the checkpoints."""
    save_model: str = ""
    """The old trainer insists on this, and never uses it."""
    log_dir: str = "./data/checkpoints/logs/run"
    tensorboard: str = ""
    cache_dir: str = "./data/cache"
    vocab: str = FM9G_VOCAB
    """The tokenizer that the old 8B trainer reads in place of tokenizer_path."""


@dataclass(frozen=True)
class TrainJob:
    """The launcher renders the entry point's arguments from this, and the bundled entry point reads it back.

    Names are resolved: `model.config_path`, `data.dataset_config` and `checkpoint.resume_ckpt` are paths.
    Give a component only the groups that it needs.
    """

    seed: int
    model: ModelSettings
    lora: LoraSettings
    data: DataSettings
    batch: BatchSettings
    schedule: ScheduleSettings
    optimizer: OptimizerSettings
    parallel: ParallelSettings
    checkpoint: CheckpointSettings
    logging: LoggingSettings
    evaluation: EvalSettings
    legacy: LegacySettings
    paths: JobPaths

    @classmethod
    def from_values(cls, values: Mapping[str, object], paths: JobPaths | None = None) -> "TrainJob":
        """From settings by key. Those that are left out take their defaults."""
        return cls(
            seed=SeedSettings.from_values(values).seed,
            model=ModelSettings.from_values(values),
            lora=LoraSettings.from_values(values),
            data=DataSettings.from_values(values),
            batch=BatchSettings.from_values(values),
            schedule=ScheduleSettings.from_values(values),
            optimizer=OptimizerSettings.from_values(values),
            parallel=ParallelSettings.from_values(values),
            checkpoint=CheckpointSettings.from_values(values),
            logging=LoggingSettings.from_values(values),
            evaluation=EvalSettings.from_values(values),
            legacy=LegacySettings.from_values(values),
            paths=paths or JobPaths(),
        )

    def to_values(self) -> dict[str, SettingValue]:
        """Every setting by key, as arguments and checkpoints spell them."""
        values: dict[str, SettingValue] = {"seed": self.seed}
        for group in (
            self.model,
            self.lora,
            self.data,
            self.batch,
            self.schedule,
            self.optimizer,
            self.parallel,
            self.checkpoint,
            self.logging,
            self.evaluation,
            self.legacy,
        ):
            values.update(group.to_values())
        return values
