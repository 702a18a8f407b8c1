"""What the bundled trainer logs about a run: metrics.jsonl, and its own events in trainer.jsonl."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import Field

from launcher import formats
from launcher.config.training import Precision
from launcher.runs.manifest import RowRange, Spike, StartingPoint
from launcher.runs.paths import RunPaths
from launcher.storage import JsonObject, RecordLine, parse_lines, read_blocks, read_lines, validate_line

# How much of the file's end surely holds a whole line of a step, and most likely one of an evaluation.
LAST_STEP_BYTES = 2048
LAST_EVALUATION_BYTES = 2**20


class StepMetrics(RecordLine):
    FORMAT = formats.METRICS

    step: int
    """From 1."""
    loss: float
    lr: float
    """As applied."""
    grad_norm: float
    """Before clipping."""
    tokens: int
    """Real tokens so far, on all ranks."""
    tokens_per_s: float
    time: float
    seconds: float
    skipped: int
    """Steps skipped so far."""
    loss_scale: float
    mfu: float
    memory_gib: float
    aux_loss: float | None = None
    """Of a mixture of experts, as the next is."""
    expert_load: float | None = None

    def to_json(self) -> JsonObject:
        return self.model_dump(exclude_none=True)


class EvalMetrics(RecordLine):
    FORMAT = formats.METRICS

    step: int
    eval_loss: float
    eval_perplexity: float
    time: float
    eval_loss_by_task: dict[str, float] = Field(default_factory=dict)


class TrainerEvent(RecordLine):
    FORMAT = formats.TRAINER_EVENTS

    event: str
    time: float = Field(default_factory=time.time)


class TrainingStarted(TrainerEvent):
    event: Literal["started"] = "started"
    step: int
    total: int | None
    lr: float
    """The peak rate, also where the setting is `auto`."""
    global_batch_size: int
    world_size: int
    precision: Precision
    undone: int = 0
    """The steps after `step` that an earlier attempt had made."""


class Saved(TrainerEvent):
    event: Literal["saved"] = "saved"
    step: int
    seconds: float
    """How long training waited for it."""
    final: bool = False
    """Whether it was the export to final/, rather than a checkpoint."""
    in_background: bool = False
    """If so, the checkpoint was not whole yet."""


class Committed(TrainerEvent):
    """A checkpoint has become whole. This is how a run knows that it has saved, once its checkpoints are gone."""

    event: Literal["committed"] = "committed"
    step: int
    sequence: int
    history: int
    points: dict[str, StartingPoint]


class Diverged(TrainerEvent):
    event: Literal["diverged"] = "diverged"
    spike: Spike


class Recovered(TrainerEvent):
    event: Literal["recovered"] = "recovered"
    spike: Spike


class RolledBack(TrainerEvent):
    event: Literal["rolled_back"] = "rolled_back"
    spike: Spike
    rows: RowRange
    """Those that are skipped."""
    undone: int
    """The steps that are made again."""


class Evaluated(TrainerEvent):
    event: Literal["evaluated"] = "evaluated"
    step: int
    seconds: float
    data: str = ""
    """A digest of the rows. Version 0.1.0 does not say."""


class StepSkipped(TrainerEvent):
    event: Literal["skipped"] = "skipped"
    step: int
    reason: str


class SlowRank(TrainerEvent):
    event: Literal["slow_rank"] = "slow_rank"
    step: int
    rank: int
    host: str
    reason: str


class MemoryPeak(TrainerEvent):
    """In bytes, on the fullest GPU."""

    event: Literal["memory"] = "memory"
    peak: int
    reserved: int
    estimate: float | None


TRAINER_EVENT_TYPES: dict[str, type[TrainerEvent]] = {
    kind.model_fields["event"].default: kind for kind in TrainerEvent.__subclasses__()
}


def read_trainer_events(paths: RunPaths) -> list[TrainerEvent]:
    lines = read_lines(paths.trainer_events, formats.TRAINER_EVENTS)
    events = (validate_line(TRAINER_EVENT_TYPES.get(str(line.get("event")), TrainerEvent), line) for line in lines)
    return [event for event in events if event]


def read_metrics(paths: RunPaths) -> list[StepMetrics | EvalMetrics]:
    """Every line, also those that a restart or a rollback has voided."""
    return as_metrics(read_lines(paths.metrics, formats.METRICS))


def as_metrics(lines: Iterable[JsonObject]) -> list[StepMetrics | EvalMetrics]:
    return [line for line in map(_parse_metrics, lines) if line]


def _parse_metrics(line: JsonObject) -> StepMetrics | EvalMetrics | None:
    if "attempt" in line:
        return None  # A script of the user's own has reported it.
    return validate_line(EvalMetrics, line) if "eval_loss" in line else validate_line(StepMetrics, line)


def lines_that_hold(lines: list[StepMetrics | EvalMetrics]) -> list[StepMetrics | EvalMetrics]:
    """Going back to a step voids it and all that came after it. A repeated evaluation replaces the earlier."""
    kept: list[StepMetrics | EvalMetrics] = []
    for line in lines:
        if isinstance(line, StepMetrics):
            while kept and kept[-1].step >= line.step:
                kept.pop()
        elif kept and isinstance(kept[-1], EvalMetrics) and kept[-1].step == line.step:
            kept.pop()
        kept.append(line)
    return kept


def kept_steps(paths: RunPaths) -> list[StepMetrics]:
    """One line per step, in order."""
    return [line for line in lines_that_hold(read_metrics(paths)) if isinstance(line, StepMetrics)]


def latest_step(file: Path) -> StepMetrics | None:
    lines = as_metrics(read_lines(file, formats.METRICS, LAST_STEP_BYTES))
    return next((line for line in reversed(lines) if isinstance(line, StepMetrics)), None)


def every_evaluation(file: Path) -> list[EvalMetrics]:
    """Also those that are voided. The steps' lines are not parsed, which makes this quick for a long run."""
    lines = (line for _, block in read_blocks(file) for line in block.split(b"\n") if b'"eval_loss"' in line)
    parsed = as_metrics(parse_lines(b"\n".join(lines), formats.METRICS, file))
    return [line for line in parsed if isinstance(line, EvalMetrics)]


def latest_evaluation(file: Path) -> EvalMetrics | None:
    lines = as_metrics(line for line in read_lines(file, formats.METRICS, LAST_EVALUATION_BYTES) if "eval_loss" in line)
    return next((line for line in reversed(lines) if isinstance(line, EvalMetrics)), None)
