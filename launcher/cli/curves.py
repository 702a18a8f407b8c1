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
    series = _series_of(history)
    latest = {name: points[-1][1] for name, points in series.items() if points}
    series = {name: [point for point in points if abs(point[1]) < LARGEST] for name, points in series.items()}
    blocks = [_curve(series.pop("loss"))] if len(series["loss"]) > 1 else []
    rows = [(name, f"{latest[name]:.6g}", *_spark(points)) for name, points in series.items() if name in latest]
    if rows:
        more = f"\n  and {len(rows) - SPARKS_SHOWN} more; see --json" if len(rows) > SPARKS_SHOWN else ""
        blocks.append(f"Metrics\n{columns(rows[:SPARKS_SHOWN], '  ')}{more}")
    return blocks


def draw_together(histories: dict[str, StepHistory]) -> str:
    """The losses of several runs on one pair of axes, each drawn with its letter. Empty if none has a curve."""
    series = {
        letter: [point for point in _series_of(history)["loss"] if abs(point[1]) < LARGEST]
        for letter, history in histories.items()
    }
    steps = [step for points in series.values() for step, _ in points]
    if len(set(steps)) < 2:
        return ""
    first, count = min(steps), max(steps) - min(steps) + 1
    width = min(CURVE_COLUMNS, count)
    shares: dict[tuple[str, int], list[float]] = {}
    for letter, points in series.items():
        for step, value in points:
            shares.setdefault((letter, (step - first) * width // count), []).append(value)
    means = {place: statistics.fmean(values) for place, values in shares.items()}
    low = min(means.values())
    span = max(means.values()) - low or 1.0
    grid = [[" "] * width for _ in range(CURVE_LINES)]
    for (letter, column), mean in means.items():
        line = grid[round((mean - low) / span * (CURVE_LINES - 1))]
        line[column] = letter if line[column] == " " else "*"
    return _framed(["".join(line) for line in grid], low, span, first, max(steps)) + "; * where runs meet"


def _series_of(history: StepHistory) -> dict[str, Series]:
    series: dict[str, Series] = {"loss": [(line.step, line.loss) for line in history.steps]}
    for reported in history.reported:
        for name, value in reported.numbers.items():
            series.setdefault(name, []).append((reported.step, value))
    return series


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
    grid = ["".join("*" if height == level else " " for height in heights) for level in range(CURVE_LINES)]
    return _framed(grid, low, span, points[0][0], points[-1][0])


def _framed(grid: list[str], low: float, span: float, first_step: int, last_step: int) -> str:
    """`grid` has the lowest line first."""
    lines = [f"{low + span * level / (CURVE_LINES - 1):8.3f} |{marks.rstrip()}" for level, marks in enumerate(grid)]
    return "\n".join([*reversed(lines), f"{'':9}+{'-' * len(grid[0])} steps {first_step} to {last_step}"])


def _spark(points: Series) -> tuple[str, str]:
    if len(points) < 2:
        return "", ""
    marks = "".join(SPARK_MARKS[height] for height in _heights(points, SPARK_COLUMNS, len(SPARK_MARKS))[0])
    values = [value for _, value in points]
    return marks, f"{min(values):.4g} to {max(values):.4g}"
