"""What decides a run's rows."""

from dataclasses import dataclass, replace

from launcher.config.job import TrainJob
from launcher.config.training import DataSettings, EvalSettings
from launcher.runs.manifest import CheckpointManifest


@dataclass(frozen=True)
class DataConfig:
    data: DataSettings
    evaluation: EvalSettings
    max_length: int
    epochs: float | None
    seed: int
    cache_dir: str
    vocabulary: int | None = None
    """The model's, which no id of the data may reach."""
    resumed: CheckpointManifest | None = None
    """The checkpoint whose position in the data the run is to keep."""
    restart_data: bool = False
    target_length: int | None = None
    """For an encoder-decoder, whose rows are a pair each; `max_length` is then the source's."""
    needs_evaluation: bool = False
    first_step: int = 0
    rows_per_step: int = 1
    """By these two, the steps of a schedule of weights become rows."""

    @classmethod
    def of(
        cls,
        job: TrainJob,
        vocabulary: int | None = None,
        resumed: CheckpointManifest | None = None,
        is_encoder_decoder: bool = False,
        *,
        first_step: int = 0,
        rows_per_step: int = 1,
    ) -> "DataConfig":
        config = cls(
            data=job.data,
            evaluation=job.evaluation,
            max_length=job.batch.max_length,
            epochs=job.batch.epochs,
            seed=job.seed,
            cache_dir=job.paths.cache_dir,
            vocabulary=vocabulary,
            resumed=resumed,
            restart_data=job.checkpoint.restart_data,
            needs_evaluation=bool(job.checkpoint.keep_best and job.checkpoint.save),
            first_step=resumed.step if resumed else first_step,
            rows_per_step=rows_per_step,
        )
        # The trainer packs the pairs of each micro-batch.
        return replace(config.unpacked(), target_length=job.batch.target_length) if is_encoder_decoder else config

    def unpacked(self) -> "DataConfig":
        """The same, with a row for each document."""
        return replace(self, data=self.data.model_copy(update={"packing": False}))
