"""Which checkpoints are the best, and which ones `save_total_limit` lets go."""

import contextlib
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.config.training import CheckpointSettings
from launcher.errors import InputError
from launcher.retry import StorageError
from launcher.runs.checkpoints import Checkpoint, list_checkpoints, unfinished_folder
from launcher.runs.manifest import SCORE_NAME, RowRange, Score
from launcher.runs.metrics import every_evaluation
from launcher.runs.paths import RunPaths

StepChoice = int | Literal["best"] | None
"""None for the latest."""


@dataclass(frozen=True)
class Retention:
    latest: int
    best: int = 0
    every: int = 0

    @classmethod
    def of(cls, settings: CheckpointSettings) -> "Retention | None":
        """None if all are kept."""
        if not settings.save_total_limit:
            return None
        return cls(settings.save_total_limit, settings.keep_best or 0, settings.keep_every or 0)


def whole_checkpoints(folder: Path) -> list[Checkpoint]:
    """The latest first."""
    return [one for one in list_checkpoints(folder) if not (one.damage() or one.noted_damage())]


def expendable(checkpoints: Sequence[Checkpoint], keep: Retention) -> list[Checkpoint]:
    """Of whole checkpoints, the latest first. Other lineages than the latest's are the user's to remove.

    One that is not known to be sound takes the place of none that is. The last from before a spike always stays.
    """
    latest = checkpoints[0]
    pinned = {spike.kept for spike in latest.manifest.state.spikes}
    own = [checkpoint for checkpoint in checkpoints if checkpoint.lineage == latest.lineage]
    sound = [checkpoint for checkpoint in own if checkpoint.manifest.sound]
    kept = [*own[: keep.latest], *sound[: keep.latest]]
    if keep.every:
        kept += [one for one in _not_undone(checkpoints) if one.step and one.step % keep.every == 0]
    if keep.best:
        kept += [one for ranking in rankings(checkpoints, scores_of(checkpoints)) for one in ranking[: keep.best]]
    kept += [checkpoint for checkpoint in own if checkpoint.is_base_of_adapter()]
    paths = {checkpoint.path for checkpoint in kept}
    return [checkpoint for checkpoint in own if checkpoint.path not in paths and checkpoint.step not in pinned]


def prune(newest: Path, keep: Retention) -> None:
    """`newest` has just been written and verified. What cannot be removed now is removed after the next save."""
    with contextlib.suppress(OSError, StorageError):
        whole = whole_checkpoints(newest.parent)
        if not whole or whole[0].path != newest:
            return
        for checkpoint in expendable(whole, keep):
            shutil.rmtree(checkpoint.path.rename(unfinished_folder(checkpoint.path)), ignore_errors=True)


def rankings(checkpoints: Sequence[Checkpoint], scores: dict[int, Score]) -> list[list[Checkpoint]]:
    """Of whole checkpoints, the latest first: a list for each set of evaluation data, the latest set's first.

    Each has the lowest loss first, and of two equal ones the earlier.
    """
    by_data: dict[str, list[Checkpoint]] = {}
    for checkpoint in _not_undone(checkpoints):
        score = scores.get(checkpoint.step)
        if score and math.isfinite(score.eval_loss):
            by_data.setdefault(score.data or next(reversed(by_data), ""), []).append(checkpoint)
    return [sorted(group, key=lambda one: (scores[one.step].eval_loss, one.step)) for group in by_data.values()]


def scores_of(checkpoints: Sequence[Checkpoint]) -> dict[int, Score]:
    """By step, for those that were evaluated."""
    scores = {one.step: score for one in checkpoints if (score := Score.read(one.path / SCORE_NAME))}
    # Before version 3, or where that file is damaged, only the log has them. It does not say of which data they are.
    unscored = (one for one in checkpoints if one.step not in scores)
    earlier = {one.step for one in unscored if not one.manifest.data_history or (one.path / SCORE_NAME).exists()}
    if earlier:
        for line in every_evaluation(RunPaths.around(checkpoints[0].path.parent).metrics):
            if line.step in earlier:
                scores[line.step] = Score(eval_loss=line.eval_loss, data="")
    return scores


def best_step(folder: Path) -> int:
    """Raises InputError if no checkpoint has been evaluated."""
    whole = whole_checkpoints(folder)
    for ranking in rankings(whole, scores_of(whole)):
        return ranking[0].step
    raise InputError(
        f"{folder} has no checkpoint that was evaluated, so none is the best.",
        "Name a step. With evaluation data and --keep_best 1, a run evaluates each one that it saves.",
    )


def _not_undone(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Without those that were rolled back, and those from before the run began anew."""
    return [one for one in checkpoints if _still_counts(checkpoints[0], one)]


def _still_counts(latest: Checkpoint, earlier: Checkpoint) -> bool:
    if earlier.lineage != latest.lineage:
        return earlier.first_lineage == latest.first_lineage
    if earlier.step > latest.step:
        return False

    def skipped_before_it(checkpoint: Checkpoint) -> list[RowRange]:
        rows = earlier.manifest.state.rows
        return [(start, min(end, rows)) for start, end in checkpoint.manifest.state.passed_over if start < rows]

    return earlier.manifest.data != latest.manifest.data or skipped_before_it(earlier) == skipped_before_it(latest)
