"""`Run` and `Sweep`. They hold only where the run's folder is, so any process can make one at any time."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from launcher.api import control, launching, ranking, status
from launcher.api.keywords import Words, as_flags, as_number, as_words
from launcher.api.ranking import SweepEntry
from launcher.api.records import find_named_run
from launcher.api.status import RunStatus
from launcher.runs.metrics import lines_that_hold, read_metrics
from launcher.runs.paths import RunPaths
from launcher.runs.reported import read_reported
from launcher.runs.sweeps import SweepRecord
from launcher.schedulers.states import observe_run


class Run:
    def __init__(self, run_id: str, work_dir: str | os.PathLike[str] | None = None) -> None:
        """`run_id` may be a unique prefix, or `last`. Raises InputError if there is no such run."""
        self._paths = find_named_run(work_dir, str(run_id)).absolute()

    @classmethod
    def at(cls, paths: RunPaths) -> "Run":
        run = cls.__new__(cls)
        run._paths = RunPaths(paths.work_dir, paths.run_id).absolute()
        return run

    @property
    def id(self) -> str:
        return self._paths.run_id

    @property
    def log_dir(self) -> Path:
        return self._paths.logs

    @property
    def checkpoint_dir(self) -> Path:
        """It has a folder for each saved step, and the finished model in `final`."""
        return self._paths.checkpoints

    def status(self) -> RunStatus:
        return status.run_status(observe_run(self._paths))

    def wait(self, timeout: float | None = None) -> RunStatus:
        """Until it is neither queued nor running. A failure is no error here: see the result's `state`.

        Raises TimeoutError after `timeout` seconds, and the run goes on.
        """
        observed = control.await_end(self._paths, timeout=None if timeout is None else as_number("timeout", timeout))
        if observed.state.is_active:
            raise TimeoutError(f"Run {self.id} is still {observed.state}.")
        return status.run_status(observed)

    def metrics(self) -> list[dict[str, float]]:
        """The lines of metrics.jsonl in order, without those that a restart has undone.

        A step's line has `loss`, and an evaluation's `eval_loss`. For a script of your own, each step has one
        line with the numbers that it gave `progress.report`.
        """
        return [line.to_json() for line in lines_that_hold(read_metrics(self._paths)) or read_reported(self._paths)]

    def stop(self, now: bool = False) -> RunStatus:
        """Has it save, unless `now`, and waits for its end. A run that is not active is left as it is."""
        control.stop_run(self._paths, now)
        return self.status()

    def resume(self, *, extra_args: Words | None = None, **settings: object) -> "Run":
        """Launches it again from its record, with `settings` on top, as `launch` would. Returns itself.

        `extra_args`, if given, replace the run's own.
        """
        words = None if extra_args is None else as_words(extra_args)
        launching.resume_in_background(self._paths, as_flags(settings), words)
        return self

    def __repr__(self) -> str:
        return f"Run({self.id!r}, work_dir={self._paths.work_dir!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self._paths == other._paths

    def __hash__(self) -> int:
        return hash(self._paths)


class Sweep:
    """Its runs, in the order of the grid. It can be iterated and indexed."""

    def __init__(self, record: SweepRecord, work_dir: str) -> None:
        self._record = record
        self._work_dir = os.path.abspath(work_dir)
        self.name = record.name
        self.runs = [Run.at(RunPaths(self._work_dir, run_id)) for run_id in record.runs]

    def status(self, rank_by: str | None = None, highest: bool = False) -> list[SweepEntry]:
        """The best run first: that of the lowest loss, or of the lowest or `highest` number named `rank_by`."""
        return ranking.rank_sweep(self._work_dir, self._record, rank_by, highest)

    def wait(self, timeout: float | None = None) -> list[SweepEntry]:
        """As `Run.wait`, for all runs together."""
        deadline = None if timeout is None else time.monotonic() + as_number("timeout", timeout)
        for run in self.runs:
            run.wait(None if deadline is None else max(0, deadline - time.monotonic()))
        return self.status()

    def stop(self, now: bool = False) -> list[SweepEntry]:
        """As `Run.stop`. Runs that wait are not started."""
        control.stop_sweep(self._work_dir, self._record, now)
        return self.status()

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Run:
        return self.runs[index]

    def __repr__(self) -> str:
        return f"<Sweep {self.name!r} of {len(self)} runs>"
