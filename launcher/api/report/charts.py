"""Charts as SVG, by matplotlib. They hold numbers alone: titles, legends and all of the users' text are the page's."""

import io
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from launcher.api.report.series import Series, Values

# Okabe and Ito's colours, which stay apart for the colour-blind; then some further ones.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#8c564b", "#7f7f7f", "#bcbd22")
WIDE, NARROW = (10.4, 3.4), (5.1, 2.6)
"""In inches."""
MOST_BUCKETS, FEWEST_BUCKETS, BUCKETS_PER_CHART = 800, 100, 4000
TREND_FROM_POINTS, TREND_BUCKETS = 500, 125
DOTS_UP_TO_POINTS = 40
MOST_MARKS = 300
LOGARITHMIC_FROM_RATIO = 30
STYLE: dict[str, object] = {
    "svg.fonttype": "none",
    "path.simplify": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa1a9",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "xtick.color": "#59616b",
    "ytick.color": "#59616b",
    "axes.labelcolor": "#59616b",
}


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


@dataclass(frozen=True)
class Marks:
    """Steps."""

    restarts: Sequence[int] = ()
    spikes: Sequence[int] = ()
    checkpoints: Sequence[int] = ()
    best: Sequence[int] = ()


@dataclass(frozen=True)
class Line:
    series: Series
    colour: str
    marks: Marks
    breaks: Sequence[int]
    """Steps that are not joined to the one before."""


def curves(name: str, lines: Sequence[Line], size: tuple[float, float], from_zero: bool = False) -> Markup:
    """`name` is of ours, and begins the ids of the chart's elements."""
    buckets = max(FEWEST_BUCKETS, min(MOST_BUCKETS, BUCKETS_PER_CHART // len(lines)))
    with _style(name):
        axes = _axes(size)
        drawn = [_draw(axes, f"{name}-{number}", line, buckets) for number, line in enumerate(lines)]
        values = np.concatenate(drawn)
        if from_zero and len(values) and values.min() >= 0:
            axes.set_ylim(0, 1.08 * values.max() or 1)
        elif len(values) and values.max() > LOGARITHMIC_FROM_RATIO * values.min() > 0:
            axes.set_yscale("log")
            spans_little = values.max() < 1000 * values.min()
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if spans_little else (1,), numticks=10))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(FuncFormatter(_tick))
        return _svg(axes)


def shares(name: str, steps: Sequence[int], by_source: Sequence[Sequence[float]]) -> Markup:
    """Each source's share holds from its step to the next."""
    with _style(name):
        axes = _axes((WIDE[0], 1.7))
        axes.stackplot(steps, *by_source, step="post", colors=list(map(colour_of, range(len(by_source)))), alpha=0.85)
        axes.set(xlim=(steps[0], steps[-1]), ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _svg(axes)


def _style(name: str) -> AbstractContextManager[None]:
    """From matplotlib's defaults, whatever the user's own matplotlibrc says."""
    return matplotlib.style.context(["default", STYLE | {"svg.hashsalt": name}])


def _axes(size: tuple[float, float]) -> Axes:
    axes = Figure(size, layout="constrained").add_subplot()
    axes.set_xlabel("step")
    axes.margins(x=0.01, y=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(8 if size[0] > NARROW[0] else 6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def _tick(value: float, _place: int) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.6g}"


def _draw(axes: Axes, name: str, line: Line, buckets: int) -> Values:
    """Returns the values that it has drawn."""
    series, colour = line.series.finite(), line.colour
    points, is_noisy = series.extremes(buckets), len(series.values) >= TREND_FROM_POINTS
    marker = "o" if len(points.values) <= DOTS_UP_TO_POINTS else ""
    width, alpha = (0.7, 0.45) if is_noisy else (1.4, 1.0)
    gaps = np.searchsorted(points.steps, line.breaks)
    steps, values = (np.insert(one, gaps, np.nan) for one in (points.steps, points.values))
    axes.plot(steps, values, color=colour, marker=marker, ms=3, lw=width, alpha=alpha, gid=f"{name}-curve")
    if is_noisy:
        trend = series.medians(TREND_BUCKETS)
        axes.plot(trend.steps, trend.values, color=colour, lw=1.5, gid=f"{name}-trend")

    # The marks stand at a share of the chart's height, whatever its scale.
    def mark(kind: str, steps: Sequence[float], height: float, marker: str, size: float) -> None:
        steps = _spread(steps)
        if steps:
            axes.plot(
                steps,
                [height] * len(steps),
                transform=axes.get_xaxis_transform(),
                color=colour,
                ls="",
                marker=marker,
                ms=size,
                gid=f"{name}-{kind}",
            )

    mark("spikes", line.marks.spikes, 0.975, "v", 6)
    mark("not-finite", line.series.steps[~line.series.is_drawable].tolist(), 0.975, "x", 6)
    mark("checkpoints", line.marks.checkpoints, 0.02, "|", 7)
    mark("best", line.marks.best, 0.04, "*", 10)
    if restarts := _spread(line.marks.restarts):
        axes.vlines(
            restarts, 0, 1, colour, "dotted", transform=axes.get_xaxis_transform(), lw=1, gid=f"{name}-restarts"
        )
    return points.values


def _spread(steps: Sequence[float]) -> list[float]:
    """Without those that would only cover another."""
    last = max(steps, default=0) or 1
    return list({round(MOST_MARKS * step / last): step for step in steps}.values())


def _svg(axes: Axes) -> Markup:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Within HTML it needs no prologue and no namespaces, and the page sets its size.
    _, opening, rest = text.getvalue().partition("<svg")
    attributes, closing, body = rest.partition(">")
    return Markup(opening + re.sub(r' (xmlns\S*|width|height)="[^"]*"', "", attributes) + closing + body)
