"""What a launch says at its start and at its end."""

import os
from collections import Counter

from launcher.config.locate import BUNDLED
from launcher.config.settings import SPECS
from launcher.config.values import as_text
from launcher.console import columns, say, warn
from launcher.launch.command import quote, shell_line
from launcher.launch.plan import LaunchPlan
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.history import latest_update
from launcher.runs.paths import RunPaths
from launcher.runs.resume import is_finished
from launcher.storage import Json

# These have lines of their own.
TOPOLOGY = ("model_unique", "device", "n_gpus", "nnodes", "node_rank", "master_addr", "master_port")


def value_text(value: object) -> str:
    return shell_line(value) if isinstance(value, list | tuple) else quote(as_text(value))


def command_for(verb: str, paths: RunPaths, *more: str) -> str:
    elsewhere = os.path.abspath(paths.work_dir) != os.path.abspath("data")
    return shell_line(["fmlaunch", verb, paths.run_id, *["--work_dir", paths.work_dir] * elsewhere, *more])


def show_plan(plan: LaunchPlan, all_settings: bool = False, dry_run: bool = False) -> None:
    settings = plan.settings
    say(f"Run {plan.run_id}")
    rows = []
    for key, spec in SPECS.items():
        given = settings[key]
        if all_settings or (given.value != spec.default and (settings.chosen(key) or key not in TOPOLOGY)):
            rows.append(
                (
                    key,
                    value_text(given.value),
                    f"{given.source}: {given.where.replace(f'{BUNDLED}/', 'bundled ')}"
                    if given.where
                    else given.source,
                )
            )
    if rows:
        say(columns(rows, indent="  "))
    say(_machines(plan))
    if plan.start and (dry_run or plan.is_remote) and (plan.start.checkpoint or plan.start.weights or plan.start.notes):
        say("\n".join([*plan.start.notes, plan.start.describe()]))
    if dry_run and plan.start and is_finished(plan.job, plan.start):
        say("The run is already finished, so a launch would train no further.")
    for change in plan.changes:
        say(f"Changed: {change}")
    for text in plan.to_json()["warnings"] if dry_run else plan.warnings:
        warn(text)


def _machines(plan: LaunchPlan) -> str:
    launch = plan.settings.launch
    processes = f"{launch.n_gpus} process{'es' * (launch.n_gpus != 1)}" if launch.n_gpus else "a process a GPU"
    if plan.is_remote:
        return f"Nodes: {plan.nnodes}, each with {processes}, through {launch.scheduler.replace('local', 'srun')}"
    node = f" on node {plan.node_rank} of {plan.nnodes}, meeting at {launch.master_addr}:{launch.master_port}" * (
        plan.nnodes > 1
    )
    if launch.device == "cpu":
        reason = plan.settings["device"].where if not plan.settings.chosen("device") else "as asked"
        return f"Device: CPU ({reason}), {processes}{node}"
    used = plan.gpus[: plan.n_gpus]
    kinds = ", ".join(f"{count} x {name or 'GPU'}" for name, count in Counter(gpu.name for gpu in used).items())
    indexes = ",".join(str(gpu.index) for gpu in used)
    return f"Device: {f'{kinds} (GPU {indexes})' if used else 'GPU'}, {processes}{node}"


def show_end(paths: RunPaths, state: str) -> None:
    """The last message: where everything is, and what can be done next."""
    last: Json = latest_update(paths)
    checkpoints = list_checkpoints(paths.checkpoints)
    at = f" at step {last['step']}, loss {last['loss']:.4f}" if last else ""
    places = [
        ("model", paths.final if state == "finished" else None),
        ("checkpoint", checkpoints[0].path if checkpoints else None),
    ]
    places += [("metrics", paths.metrics), ("tensorboard", paths.tensorboard), ("logs", paths.logs)]
    rows = [(name, str(path)) for name, path in places if path and path.exists()]
    if state != "finished":
        rows.append(("to go on", command_for("resume", paths)))
    say(
        f"Run {paths.run_id} {'was lost' if state == 'lost' else state}{at}.\n{columns(rows, indent='  ')}",
        to_stdout=state == "finished",
    )
