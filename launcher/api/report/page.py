"""What the page says of each run, and writing it."""

import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

import launcher
from launcher.api.comparison import ComparedRun, differing_settings, figure_rows
from launcher.api.report import charts
from launcher.api.report.charts import Line, Marks, colour_of
from launcher.api.report.series import Series, read_series
from launcher.config.secrets import without_logins
from launcher.config.urls import refuse_url
from launcher.config.values import as_text
from launcher.console import printable
from launcher.errors import InputError
from launcher.runs.metrics import Evaluated, TrainingStarted, read_trainer_events
from launcher.runs.paths import RunPaths
from launcher.storage import read_range, replacing
from launcher.units import duration

TITLES = {
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Throughput, in tokens a second",
}
FROM_ZERO = ("lr", "tokens_per_s")
MOST_CHARTS, MOST_EVENTS = 24, 200
TIME_PARTS = {
    "useful": "training",
    "repeated": "repeated steps",
    "saving": "saving",
    "evaluating": "evaluating",
    "starting": "starting or hung",
    "queued": "queued",
}
OTHER_EVALUATION = "The evaluation data has changed, so its loss cannot be compared with those before."
GENERATOR = b'<meta name="generator" content="fmlaunch'


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    is_wide: bool


@dataclass(frozen=True)
class RunSection:
    run: ComparedRun
    colour: str
    series: dict[str, Series]
    marks: Marks
    other_evaluations: list[int]
    """The steps from which on it was evaluated on other data."""

    @classmethod
    def of(cls, paths: RunPaths, number: int) -> "RunSection":
        run = ComparedRun.of(paths)
        status = run.status
        logged = read_trainer_events(paths)
        starts = [event.step for event in logged if isinstance(event, TrainingStarted)]
        evaluations = [event for event in logged if isinstance(event, Evaluated) and event.data]
        changes = [after.step for before, after in itertools.pairwise(evaluations) if before.data != after.data]
        marks = Marks(
            restarts=starts[1:] if starts else [one.step for one in status.attempts[:-1] if one.step],
            spikes=[one.step for one in status.divergences],
            checkpoints=[one.step for one in status.checkpoints if not one.damage],
            best=[one.step for one in status.checkpoints if one.is_best],
        )
        return cls(run, colour_of(number), read_series(paths.metrics), marks, changes)

    @property
    def name(self) -> str:
        return self.run.status.run_id

    @property
    def time_parts(self) -> list[tuple[str, str, float]]:
        """Each one's key, its duration in words, and its share."""
        parts = dict(self.run.status.seconds)
        total = sum(parts.values())
        return [(key, duration(seconds), seconds / total) for key, seconds in parts.items() if seconds]

    @property
    def chosen_settings(self) -> dict[str, str]:
        """Those that differ from their defaults."""
        chosen = {*self.run.status.settings, "arguments"}
        return {key: as_text(value) for key, value in self.run.settings.items() if key in chosen and value != ""}

    @property
    def events(self) -> list[tuple[int, str]]:
        """By step."""
        status, events = self.run.status, []
        for attempt in status.attempts:
            if attempt.diagnosis:
                sequel = {"restart": " It restarted.", "requeue": " It was requeued."}.get(attempt.next or "", "")
                events.append(
                    (attempt.step or 0, without_logins(attempt.diagnosis.describe().splitlines()[0]) + sequel)
                )
            elif attempt is not status.attempts[-1]:
                events.append((attempt.step or 0, f"It {attempt.outcome or 'ended'}, and was launched again."))
        events += [(spike.step, spike.describe()) for spike in status.divergences]
        events += [(step, OTHER_EVALUATION) for step in self.other_evaluations]
        for change in self.run.mixtures[1:]:
            shares = ", ".join(f"{name} {share:.0%}" for name, share in change.shares.items() if share)
            events.append(
                (change.step, f"The mixture {'will change' if change.step > status.step else 'changed'}: {shares}.")
            )
        return sorted(events, key=lambda event: event[0])

    def mixture_chart(self, name: str) -> Markup | None:
        """Only where the mixture changes."""
        changes, status = self.run.mixtures, self.run.status
        end = max(int(status.total or 0), status.step)
        changes = [change for change in changes if change.step < end]
        if len(changes) < 2:
            return None
        by_source = [[change.shares[one.name] for change in (*changes, changes[-1])] for one in status.sources]
        return charts.shares(name, [*(change.step for change in changes), end], by_source)


def write_report(runs: Sequence[RunPaths], output: str) -> Path:
    """`output` may be new, or an earlier report."""
    refuse_url("output", output, "command line")
    target = Path(os.path.realpath(os.path.expanduser(output)))
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(f"{output} is a folder, or in none that exists.", "Name a file, such as report.html.")
    if target.exists() and not (target.is_file() and _may_replace(target)):
        raise InputError(f"{output} exists, and is no earlier report.", "Name a new --output, or remove it.")
    page = render([RunSection.of(paths, number) for number, paths in enumerate(runs)])
    with replacing(target) as file:
        file.write(page.encode("utf-8", "backslashreplace"))
    return target


def _may_replace(file: Path) -> bool:
    start = read_range(file, 0, 1000)
    return not start or GENERATOR in start or file.suffix.lower() in (".html", ".htm")


def render(sections: Sequence[RunSection]) -> str:
    runs = [section.run for section in sections]
    names = _curve_names(sections)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html.j2").render(
        version=launcher.__version__,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        sections=sections,
        figures=figure_rows(runs),
        differences=differing_settings(runs),
        charts=[_chart(number, name, sections) for number, name in enumerate(names[:MOST_CHARTS])],
        not_drawn=names[MOST_CHARTS:],
        time_parts=TIME_PARTS,
        colour_of=colour_of,
        most_events=MOST_EVENTS,
    )


def _curve_names(sections: Sequence[RunSection]) -> list[str]:
    found = {name for section in sections for name in section.series}
    by_task = {name for name in found if name.startswith("eval_loss/")}
    if len(by_task) == 1:  # It would only repeat the evaluation's loss.
        found -= by_task
    return [*(name for name in TITLES if name in found), *sorted(found - TITLES.keys())]


def _chart(number: int, name: str, sections: Sequence[RunSection]) -> Chart:
    lines = [
        Line(one.series[name], one.colour, one.marks, breaks=one.other_evaluations if name == "eval_loss" else ())
        for one in sections
        if name in one.series
    ]
    size = charts.NARROW if number else charts.WIDE
    title = TITLES.get(name) or name.replace("eval_loss/", "Evaluation loss: ", 1)
    label = name if name in TITLES else f"chart{number}"
    return Chart(title, charts.curves(label, lines, size, from_zero=name in FROM_ZERO), is_wide=not number)
