"""A rule of thumb for the learning rate, from the tokens that really bear loss."""

import math

from launcher.config.model import ModelSpec
from launcher.config.training import BatchSettings
from launcher.data.report import budget_rows
from launcher.data.sampling.mixture import IGNORED, Mixture
from launcher.storage import Json

BASE_LR, BASE_TOKENS = 3e-4, 4_000_000
GENTLE_FAMILIES, GENTLE_DIVISOR = ("mistral", "mixtral", "ministral", "gemma"), 6
SAMPLE_ROWS, SAMPLE_RUN = 4096, 16


def advise_lr(
    batch: BatchSettings,
    model: ModelSpec,
    mixture: Mixture,
    rows_per_update: int,
    base_lr: float = BASE_LR,
    gentle: bool | None = None,
) -> Json:
    """`gentle` is whether the model is a Mistral or a Gemma; None finds out from its config."""
    rows = budget_rows(batch, mixture, rows_per_update)
    # Runs of rows, evenly spread: single rows at a fixed stride could fall in step with the mixture.
    stride = SAMPLE_RUN * max(1, rows // SAMPLE_ROWS)
    batches = (mixture.batch(start, min(SAMPLE_RUN, rows - start)) for start in range(0, rows, stride))
    counts = [(len(one.row_lengths), len(one.inputs), int((one.targets != IGNORED).sum())) for one in batches]
    seen, real, targets = map(sum, zip(*counts, strict=True))
    tokens = min(rows, rows_per_update) * batch.max_length
    valid_ratio = targets / (seen * batch.max_length)
    if gentle is None:
        gentle = any(family in str(model.config.get("model_type")) for family in GENTLE_FAMILIES)
    warnings = []
    if (
        (model.fm9g and model.fm9g.scale)
        or model.config.get("logits_scaling", 1) != 1
        or "dim_model_base" in model.config
    ):
        warnings.append("This model is scaled by muP, whose rates are far higher; the rule does not apply to it.")
    return {
        "lr": base_lr * math.sqrt(tokens * valid_ratio / BASE_TOKENS) / (GENTLE_DIVISOR if gentle else 1),
        "valid_ratio": valid_ratio,
        "tokens_per_update": tokens,
        "target_tokens_per_update": tokens * valid_ratio,
        "real_ratio": real / (seen * batch.max_length),
        "rows_counted": seen,
        "rows": rows,
        "base_lr": base_lr,
        "divisor": GENTLE_DIVISOR if gentle else 1,
        "warnings": warnings,
    }
