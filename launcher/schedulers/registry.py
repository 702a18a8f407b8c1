"""The schedulers by name. Each is imported only when it is used, which keeps a dry run quick."""

import importlib

from launcher.errors import InputError
from launcher.schedulers.base import Scheduler

# The names are those of config.launching.SchedulerName; each is also the module that has the class.
CLASSES = {
    "local": "Local",
    "ssh": "Ssh",
    "slurm": "Slurm",
    "pbs": "Pbs",
    "lsf": "Lsf",
    "sge": "GridEngine",
    "kubernetes": "Kubernetes",
}


def scheduler_named(name: str) -> Scheduler:
    if name not in CLASSES:
        raise InputError(f"This fmlaunch has no scheduler {name!r}.", "Upgrade fmlaunch.")
    scheduler: Scheduler = getattr(importlib.import_module(f"launcher.schedulers.{name}"), CLASSES[name])()
    return scheduler
