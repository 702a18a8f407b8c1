"""Several runs side by side, for `status` and `report`."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.api.status import RunStatus, status_and_history
from launcher.config.fields import SettingValue
from launcher.config.values import as_text
from launcher.runs.history import StepHistory
from launcher.runs.paths import RunPaths
from launcher.runs.record import read_record
from launcher.runs.sources import MixtureChange, SourcesReport
from launcher.units import duration


@dataclass(frozen=True)
class ComparedRun:
    paths: RunPaths
    status: RunStatus
    history: StepHistory
    settings: dict[str, SettingValue]
    """Those that may be shared, also where they are at their defaults."""
    mixtures: list[MixtureChange]

    @classmethod
    def of(cls, paths: RunPaths) -> "ComparedRun":
        status, history = status_and_history(paths)
        settings = read_record(paths).shareable_settings if paths.record.exists() else {}
        if settings.get("lr") == "auto" and status.lr:
            settings["lr"] = f"auto: {status.lr:.3g}"
        sources = SourcesReport.read(paths.sources)
        if sources and len(sources.sources) > 1:  # The dataset config may have been edited between two runs.
            settings["mixture"] = ", ".join(f"{one.name} {one.share:.0%}" for one in sources.sources if one.share)
        return cls(paths, status, history, settings, sources.mixtures if sources else [])

    @property
    def figures(self) -> dict[str, str]:
        """By heading. Those that are not known are empty."""
        status, steps = self.status, self.history.steps
        best = next((one for one in status.checkpoints if one.is_best), None)
        speeds = [step.tokens_per_s for step in steps]
        return {
            "state": str(status.state),
            "step": f"{status.step}/{status.total}" if status.total else str(status.step),
            "tokens": f"{steps[-1].tokens:,}" if steps else "",
            "loss": _number(status.loss),
            "eval loss": _number(status.eval_loss),
            "best checkpoint": f"{_number(best.eval_loss)} at step {best.step}" if best else "",
            "median tokens/s": f"{statistics.median(speeds):,.0f}" if speeds else "",
            "goodput": f"{status.goodput:.1%}" if status.goodput else "",
            "restarts": str(status.restarts),
            "spikes": str(len(status.divergences) or ""),
            "left": duration(status.seconds_left) if status.seconds_left else "",
        } | {name: f"{value:.6g}" for name, value in self._own_numbers().items()}

    def _own_numbers(self) -> dict[str, float]:
        metrics = self.status.metrics.items()
        return {name: value for name, value in metrics if value is not None and name not in ("loss", "eval_loss")}


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def figure_rows(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    """Each run's, by heading. Those that no run has are left out."""
    figures = [run.figures for run in runs]
    rows = {name: [own.get(name, "") for own in figures] for own in figures for name in own}
    return {name: cells for name, cells in rows.items() if any(cells)}


def differing_settings(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    """Each run's value, by key. One that a run's entry point does not take is no difference."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: {as_text(run.settings[key]) for run in runs if key in run.settings} for key in keys}
    return {key: [as_text(run.settings.get(key)) for run in runs] for key in keys if len(values[key]) > 1}
