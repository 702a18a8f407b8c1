"""Weights & Biases, through its own client, online or offline as its settings say."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from launcher.config.fields import SettingValue
from launcher.config.secrets import without_logins
from launcher.runs.events import RunState
from launcher.runs.points import Point
from launcher.tracking.base import DEFAULT_PROJECT, TrackedRun
from launcher.tracking.state import TrackerState

OFFSET = "fmlaunch_offset"
"""In every row. The client sends when it sees fit, so only the server's summary says how far it has got."""
START_TIMEOUT_S = 30


class WandbConnection:
    """W&B drops a row whose own step is not above the last. So the curves' axis is `step`, which may go back.

    Offline, each connection writes the whole run into a new folder and removes the earlier ones: of several folders
    of one run, `wandb sync` would let each replace the other's history.
    """

    def __init__(self, run: TrackedRun, state: TrackerState) -> None:
        import wandb

        home = Path(os.environ.get("WANDB_DIR") or run.paths.logs).absolute()
        home.mkdir(parents=True, exist_ok=True)
        # All of these would describe the sender, and not the training.
        settings = wandb.Settings(
            console="off",
            silent=True,
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            init_timeout=START_TIMEOUT_S,
            symlink=False,
        )
        self._run = wandb.init(
            id=run.identity,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or run.paths.run_id,
            project=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            group=os.environ.get("WANDB_RUN_GROUP") or run.group or None,
            dir=home,
            reinit="create_new",
            settings=settings,
        )
        if self._run.disabled:
            raise RuntimeError("WANDB_MODE is disabled.")
        self._run.define_metric("*", step_metric="step")
        self._run.define_metric(OFFSET, hidden=True)
        self.remote_id = run.identity
        self.can_forget = bool(self._run.offline)
        self.place = str(Path(self._run.dir).parent) if self.can_forget else without_logins(self._run.url or "")
        summary = dict(self._run.summary) if self._run.resumed else {}
        self.offset = int(summary.get(OFFSET, 0))
        self._row = int(summary.get("_step", -1))  # The run's own `step` is 0 until something has been logged.
        self._step: int | None = None
        for folder in Path(self._run.dir).parents[1].glob(f"offline-run-*-{self.remote_id}*"):
            if folder != Path(self._run.dir).parent:
                shutil.rmtree(folder, ignore_errors=True)

    def send_settings(self, settings: dict[str, SettingValue]) -> None:
        self._run.config.update(settings, allow_val_change=True)

    def send(self, points: Sequence[Point]) -> None:
        """A row stays open until the next begins, so an evaluation joins its step's."""
        for point in points:
            if point.step != self._step:
                self._step, self._row = point.step, max(point.step, self._row + 1)
            self._run.log(point.numbers | {"step": point.step, OFFSET: point.end}, step=self._row)

    def close(self, state: RunState) -> None:
        self._run.finish(exit_code=int(state in (RunState.FAILED, RunState.LOST)))
