"""fmlaunch from Python. Settings are keyword arguments, with the flags' names.

    from launcher import api

    run = api.launch(config="tiny", train_iters=20)
    run.wait(timeout=600).state

Nothing here prints, changes the working directory or imports torch, and any thread may call it. Messages go to the
logger `launcher`. The names in `__all__` are public; the modules of this package are what the commands call.
"""

import importlib
from typing import TYPE_CHECKING

from launcher.errors import InputError, LaunchError

if TYPE_CHECKING:
    from launcher.api.functions import dry_run, launch, plan, runs, sweep
    from launcher.api.handles import Run, Sweep
    from launcher.api.ranking import SweepEntry
    from launcher.api.status import RunStatus
    from launcher.runs.events import Diagnosis, RunState
    from launcher.runs.record import DryRun
    from launcher.sizing.forecast import Forecast

__all__ = [
    "Diagnosis",
    "DryRun",
    "Forecast",
    "InputError",
    "LaunchError",
    "Run",
    "RunState",
    "RunStatus",
    "Sweep",
    "SweepEntry",
    "dry_run",
    "launch",
    "plan",
    "runs",
    "sweep",
]

# They are imported at first use, so that a command loads only the modules that it needs.
_MODULES = {
    "launcher.api.functions": ("dry_run", "launch", "plan", "runs", "sweep"),
    "launcher.api.handles": ("Run", "Sweep"),
    "launcher.api.ranking": ("SweepEntry",),
    "launcher.api.status": ("RunStatus",),
    "launcher.runs.events": ("Diagnosis", "RunState"),
    "launcher.runs.record": ("DryRun",),
    "launcher.sizing.forecast": ("Forecast",),
}

if not TYPE_CHECKING:  # A type checker would then take any misspelt name for a member.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
