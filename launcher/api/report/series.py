"""A run's curves, and thinning them so that every spike stays."""

import math
import operator
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.runs.points import read_points

Values = NDArray[np.float64]
# What is drawn of the bundled entry point's numbers. Of another script's, all are.
OF_EVERY_STEP = ("loss", "lr", "grad_norm", "tokens_per_s")
OF_SOME_STEPS = ("eval_loss", "aux_loss", "expert_load")
LARGEST = 1e300
"""Beyond this, a chart's own arithmetic overflows."""


@dataclass(frozen=True)
class Series:
    steps: Values
    values: Values

    @property
    def is_drawable(self) -> NDArray[np.bool_]:
        return np.abs(self.values) < LARGEST

    def finite(self) -> "Series":
        return Series(self.steps[self.is_drawable], self.values[self.is_drawable])

    def extremes(self, buckets: int) -> "Series":
        """The lowest and the highest point of each of about so many stretches, and the first and the last."""
        if len(self.values) <= 2 * buckets:
            return self
        size = math.ceil(len(self.values) / buckets)
        padded = np.pad(self.values, (0, -len(self.values) % size), "edge").reshape(-1, size)  # [buckets, size]
        starts = np.arange(len(padded)) * size
        kept = np.unique([0, len(self.values) - 1, *(starts + padded.argmin(1)), *(starts + padded.argmax(1))])
        return Series(self.steps[kept], self.values[kept])

    def medians(self, buckets: int) -> "Series":
        """The trend, which no single spike moves."""
        parts = [np.array_split(one, buckets) for one in (self.steps, self.values)]
        return Series(*(np.array([np.median(part) for part in split]) for split in parts))


def read_series(file: Path) -> dict[str, Series]:
    """By name, of the lines that hold."""
    # The bundled entry point's steps are most of a long log, and go into one table: [steps, 1 + OF_EVERY_STEP].
    table, width, of_step = array("d"), 1 + len(OF_EVERY_STEP), operator.itemgetter(*OF_EVERY_STEP)
    others: dict[str, dict[int, float]] = defaultdict(dict)
    for point in read_points(file):
        if point.voids_from is not None:
            while table and table[-width] >= point.voids_from:
                del table[-width:]
            for by_step in others.values():
                while by_step and next(reversed(by_step)) >= point.voids_from:
                    by_step.popitem()
        if not point.is_reported and "loss" in point.fields:
            try:
                table.fromlist([point.step, *of_step(point.fields)])
            except (KeyError, TypeError, OverflowError):  # A damaged line.
                continue
            if "aux_loss" not in point.fields:
                continue
        for name, value in point.numbers.items():
            if point.is_reported or name.startswith(OF_SOME_STEPS):
                others[name][point.step] = value
    series = {
        name: Series(np.array(list(by_step), float), np.array(list(by_step.values()), float))
        for name, by_step in others.items()
        if by_step
    }
    steps, *columns = np.array(table).reshape(-1, width).T
    return series | {name: Series(steps, values) for name, values in zip(OF_EVERY_STEP, columns, strict=True) if table}
