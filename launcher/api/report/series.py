"""A run's curves, and thinning them so that every spike stays."""

import bisect
import math
from array import array
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.runs.points import BY_TASK, NUMBER_TYPES, read_points

Values = NDArray[np.float64]
# The bundled entry point logs these too, but they are no curves to look at.
NOT_DRAWN = frozenset(["tokens", "seconds", "skipped", "loss_scale", "mfu", "memory_gib", "eval_perplexity"])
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
    columns: dict[str, tuple[array[float], array[float]]] = {}
    for point in read_points(file):
        step, fields = point.step, point.numbers if BY_TASK in point.fields else point.fields
        if point.voids_from is not None:
            for steps, values in columns.values():
                kept = bisect.bisect_left(steps, point.voids_from)
                del steps[kept:], values[kept:]
        for name in fields.keys() - NOT_DRAWN if "mfu" in fields or "eval_perplexity" in fields else fields:
            value = fields[name]
            if not isinstance(value, NUMBER_TYPES):
                continue
            steps, values = columns.get(name) or columns.setdefault(name, (array("d"), array("d")))
            if steps and steps[-1] == step:
                values[-1] = value
            else:
                steps.append(step)
                values.append(value)
    return {name: Series(np.array(steps), np.array(values)) for name, (steps, values) in columns.items() if steps}
