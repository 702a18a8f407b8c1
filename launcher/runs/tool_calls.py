"""What `export`, `generate`, `eval` and a launch's look at its data ask of a subprocess, and what it answers.

The first three answers' fields are those of the commands' JSON output.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal

from launcher.config.fields import SettingValue
from launcher.config.training import Precision
from launcher.storage import JsonObject, Record

ExportFormat = Literal["hf", "fm9g"]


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


class GenerateRequest(ToolRequest):
    tool = "generate"

    prompt: str
    chat: bool
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int


class GenerateResult(Record):
    step: int
    prompt: str
    text: str


class EvalRequest(ToolRequest):
    tool = "eval"

    samples: int
    """Answers to generate for ROUGE-L and BLEU."""
    max_new_tokens: int | None


class EvalResult(Record):
    step: int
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


class PreviewRequest(Record):
    settings: dict[str, SettingValue]
    """The TrainJob's, by key."""
    cache_dir: str
    vocabulary: int | None
    rows_per_step: int
    resumed: str
    """The checkpoint whose position in the data is to be kept, if any."""


class Preview(Record):
    warnings: Sequence[str] = ()
    refusal: str = ""
    """With its `hint`, the error that the job would end in."""
    hint: str = ""
