"""Curves in a terminal."""

import statistics

from launcher.console import columns
from launcher.runs.history import StepHistory

CURVE_COLUMNS = 60
CURVE_LINES = 10
SPARK_COLUMNS = 40
SPARK_MARKS = "_.-~^"
SPARKS_SHOWN = 24
# Beyond this, sums would overflow. NaN is not below it either.
LARGEST = 1e300

Series = list[tuple[int, float]]
"""Steps and values."""


def draw_curves(history: StepHistory) -> list[str]:
    """Blocks of text: the loss in full, and each other number of a user's script on a line."""
    series: dict[str, Series] = {"loss": [(line.step, line.loss) for line in history.steps]}
    for reported in history.reported:
        for name, value in reported.numbers.items():
            series.setdefault(name, []).append((reported.step, value))
    latest = {name: points[-1][1] for name, points in series.items() if points}
    series = {name: [point for point in points if abs(point[1]) < LARGEST] for name, points in series.items()}
    blocks = [_curve(series.pop("loss"))] if len(series["loss"]) > 1 else []
    rows = [(name, f"{latest[name]:.6g}", *_spark(points)) for name, points in series.items() if name in latest]
    if rows:
        more = f"\n  and {len(rows) - SPARKS_SHOWN} more; see --json" if len(rows) > SPARKS_SHOWN else ""
        blocks.append(f"Metrics\n{columns(rows[:SPARKS_SHOWN], '  ')}{more}")
    return blocks


def _heights(points: Series, most_columns: int, levels: int) -> tuple[list[int], float, float]:
    """Of each column, which is the mean of its share of the points; and the lowest mean, and their span."""
    width = min(most_columns, len(points))
    shares = (points[column * len(points) // width : (column + 1) * len(points) // width] for column in range(width))
    means = [statistics.fmean(value for _, value in share) for share in shares]
    low = min(means)
    span = max(means) - low or 1.0
    return [round((mean - low) / span * (levels - 1)) for mean in means], low, span


def _curve(points: Series) -> str:
    heights, low, span = _heights(points, CURVE_COLUMNS, CURVE_LINES)
    lines = []
    for level in reversed(range(CURVE_LINES)):
        marks = "".join("*" if height == level else " " for height in heights)
        lines.append(f"{low + span * level / (CURVE_LINES - 1):8.3f} |{marks.rstrip()}")
    lines.append(f"{'':9}+{'-' * len(heights)} steps {points[0][0]} to {points[-1][0]}")
    return "\n".join(lines)


def _spark(points: Series) -> tuple[str, str]:
    if len(points) < 2:
        return "", ""
    marks = "".join(SPARK_MARKS[height] for height in _heights(points, SPARK_COLUMNS, len(SPARK_MARKS))[0])
    values = [value for _, value in points]
    return marks, f"{min(values):.4g} to {max(values):.4g}"
