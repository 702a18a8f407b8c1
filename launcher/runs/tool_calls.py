"""What `export`, `generate`, `chat`, `eval` and a launch's look at its data ask of a subprocess, and what it answers.

The fields of each `...Result` are those of a command's JSON output.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal

from launcher.config.fields import SettingValue
from launcher.config.training import Precision
from launcher.storage import JsonObject, Record

ExportFormat = Literal["hf", "fm9g", "peft"]


class ToolRequest(Record):
    tool: ClassVar[str]

    checkpoints: str
    """The run's folder of checkpoints."""
    step: int | None
    """None for the latest."""
    entry_args: list[str]
    """The run's TrainJob, as the bundled entry point gets it."""


class ExportRequest(ToolRequest):
    tool = "export"

    format: ExportFormat
    output: str
    precision: Precision | None = None
    """None for the one that it was trained in."""


class ExportResult(Record):
    step: int
    format: ExportFormat
    path: str


class ModelRequest(ToolRequest):
    """About a run's model, or any other. That has a `source`, and neither `checkpoints` nor `entry_args`."""

    source: str = ""
    """A folder or a hub name."""
    name: str = ""
    """What messages and tables call it."""
    directory: str = "."
    """Where its relative paths start."""
    trust_remote_code: bool = False
    """A run's own setting also allows it."""


class SamplingRequest(ModelRequest):
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int


class GenerateRequest(SamplingRequest):
    tool = "generate"

    prompt: str
    chat: bool


class GenerateResult(Record):
    step: int | None
    """None for a model that is no checkpoint."""
    prompt: str
    text: str
    continues_prompt: bool = True
    """False for an answer to a user's turn, and for an encoder-decoder's target."""


class ChatRequest(SamplingRequest):
    tool = "chat"

    system: str | None
    as_json: bool


class ChatResult(Record):
    """One answer."""

    text: str
    finished: bool
    """False if it was cut off before an end token."""


class EvalRequest(ModelRequest):
    """For one run, on its own data."""

    tool = "eval"

    samples: int
    """Answers to generate for ROUGE-L and BLEU."""
    max_new_tokens: int | None


class CompareRequest(Record):
    """For any models, on the data of the first that is a run."""

    tool: ClassVar[str] = "compare"

    models: list[ModelRequest]
    settings: dict[str, SettingValue]
    """Those of the data, by key, if none is a run."""
    samples: int
    max_new_tokens: int | None


class EvalResult(Record):
    model: str | None = None
    """Only in a comparison."""
    step: int | None = None
    """Only for a checkpoint."""
    loss: float
    perplexity: float
    targets: int
    tasks: dict[str, float]
    """The loss of each."""
    # These are left out of the JSON where no answer was generated.
    samples: int | None = None
    rouge_l: float | None = None
    bleu: float | None = None
    note: str | None = None

    def to_json(self) -> JsonObject:
        return self.model_dump(exclude_none=True)


class CompareResult(Record):
    models: list[EvalResult]
    same_tokens: bool
    """Whether all were scored on the same tokens. Otherwise their losses cannot be compared."""
    warnings: list[str]

    def to_json(self) -> JsonObject:
        return self.model_dump(exclude_none=True)


class PreviewRequest(Record):
    settings: dict[str, SettingValue]
    """The TrainJob's, by key."""
    cache_dir: str
    vocabulary: int | None
    rows_per_step: int
    resumed: str
    """The checkpoint whose position in the data is to be kept, if any."""


class ModelPreviewRequest(Record):
    settings: dict[str, SettingValue]
    """The TrainJob's, by key."""
    checkpoints: str
    world_size: int
    has_adapter: bool
    """Whether the launch starts from one. Only then is there a reason to read the base."""


class Preview(Record):
    warnings: Sequence[str] = ()
    refusal: str = ""
    """With its `hint`, the error that the job would end in."""
    hint: str = ""
