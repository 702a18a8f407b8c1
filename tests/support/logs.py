"""Runs whose logs are written here, where a real training would take too long or could not be steered."""

import json

from launcher.api.planning import unchecked_plan
from launcher.config.layers import resolve
from launcher.runs.events import Ended, RunState, Started
from launcher.runs.record import make_folders, record_launch
from tests.support.files import write
from tests.support.training import paths


def recorded_plan(extra_args=(), **flags):
    if extra_args:
        flags["entry"] = str(write("own.py", ""))
    plan = unchecked_plan(resolve({"config": "tiny", "model_unique": "run", **flags}, extra_args))
    make_folders(plan.paths)
    record_launch(plan.paths, plan.requested, plan.report())
    return plan


def step_line(step, loss, **others):
    line = {"step": step, "loss": loss, "lr": 1e-3, "grad_norm": 1.0, "tokens": 100 * step, "tokens_per_s": 1000.0}
    line |= {"time": 1.7e9 + step, "seconds": 0.1, "skipped": 0, "loss_scale": 1.0, "mfu": 0.4, "memory_gib": 1.0}
    return line | others


def eval_line(step, loss, **by_task):
    return {"step": step, "eval_loss": loss, "eval_perplexity": 9.0, "time": 1.7e9 + step, "eval_loss_by_task": by_task}


def log(lines, run="run"):
    with paths(run).metrics.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def logged_run(lines, run="run", outcome=RunState.FINISHED, **flags):
    recorded_plan(model_unique=run, **flags)
    Started(job="1", host="h", nnodes=1).append_to(paths(run).events)
    log(lines, run)
    Ended(outcome=outcome, job="1", seconds=100).append_to(paths(run).events)
    return paths(run)
