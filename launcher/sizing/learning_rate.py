"""A rule of thumb for the learning rate, from the tokens that the loss is really taken on."""

import math

from launcher.config.model import ModelSpec
from launcher.config.training import BatchSettings
from launcher.data.report import budget_rows
from launcher.data.sampling.mixture import IGNORED, Mixture
from launcher.storage import Record

BASE_LR = 3e-4
BASE_TOKENS = 4_000_000
GENTLE_FAMILIES = ("mistral", "mixtral", "ministral", "gemma")
GENTLE_DIVISOR = 6
LORA_FACTOR = 10
"""An adapter starts from zero and is small, so it needs a higher rate than the weights that it stands for."""
SAMPLE_ROWS = 4096
ROWS_PER_READ = 16


class LrAdvice(Record):
    """The fields of `fmlaunch lr --json`."""

    lr: float
    valid_ratio: float
    """The share of a row's places that are targets."""
    tokens_per_update: int
    target_tokens_per_update: float
    real_ratio: float
    """The share that is not padding."""
    rows_counted: int
    rows: int
    base_lr: float
    divisor: int
    lora_factor: int
    warnings: list[str]


def advise_lr(
    batch: BatchSettings,
    model: ModelSpec,
    mixture: Mixture,
    global_batch_size: int,
    base_lr: float = BASE_LR,
    gentle: bool = False,
    is_lora: bool = False,
) -> LrAdvice:
    """`base_lr`, scaled by the root of a step's targets. `gentle` treats any model as a Mistral or a Gemma."""
    rows = budget_rows(batch, mixture, global_batch_size)
    rows_counted = real_tokens = targets = 0
    # Runs of rows, evenly spread: single rows at a fixed stride could fall in step with the mixture.
    end = max(rows, mixture.readable_from + 1)
    for start in range(mixture.readable_from, end, ROWS_PER_READ * max(1, rows // SAMPLE_ROWS)):
        sample = mixture.batch(start, min(ROWS_PER_READ, end - start))
        rows_counted += len(sample.row_lengths)
        real_tokens += len(sample.inputs)
        targets += int((sample.targets != IGNORED).sum())
    row_length = batch.max_length + (batch.target_length if model.is_encoder_decoder else 0)
    tokens = min(rows, global_batch_size) * row_length
    valid_ratio = targets / (rows_counted * row_length)
    gentle = gentle or any(family in str(model.config.get("model_type")) for family in GENTLE_FAMILIES)
    divisor = GENTLE_DIVISOR if gentle else 1
    lora_factor = LORA_FACTOR if is_lora else 1
    warnings = []
    if _is_scaled_by_mup(model):
        warnings.append("This model is scaled by muP, whose rates are far higher; the rule does not apply to it.")
    return LrAdvice(
        lr=base_lr * math.sqrt(tokens * valid_ratio / BASE_TOKENS) / divisor * lora_factor,
        valid_ratio=valid_ratio,
        tokens_per_update=tokens,
        target_tokens_per_update=tokens * valid_ratio,
        real_ratio=real_tokens / (rows_counted * row_length),
        rows_counted=rows_counted,
        rows=rows,
        base_lr=base_lr,
        divisor=divisor,
        lora_factor=lora_factor,
        warnings=warnings,
    )


def _is_scaled_by_mup(model: ModelSpec) -> bool:
    if model.fm9g and model.fm9g.scale:
        return True
    return model.config.get("logits_scaling", 1) != 1 or "dim_model_base" in model.config
