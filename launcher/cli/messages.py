"""What a launch says at its start and at its end."""

import logging
from collections import Counter

from launcher import console
from launcher.config.locate import BUNDLED
from launcher.config.settings import SPECS, Settings
from launcher.config.values import as_text
from launcher.console import columns
from launcher.launch.command import command_for, quote, shell_line
from launcher.launch.plan import LaunchPlan
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.events import RunState
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.metrics import latest_step
from launcher.runs.paths import RunPaths

logger = logging.getLogger(__name__)

# These have lines of their own.
TOPOLOGY_KEYS = ("model_unique", "device", "n_gpus", "nnodes", "node_rank", "master_addr", "master_port")


def value_text(value: object) -> str:
    """A setting's value as it would be typed."""
    return shell_line(value) if isinstance(value, list | tuple) else quote(as_text(value))


def show_plan(plan: LaunchPlan, all_settings: bool = False, dry_run: bool = False) -> None:
    logger.info(f"Run {plan.run_id}")
    rows = _setting_rows(plan.settings, all_settings)
    if rows:
        logger.info(columns(rows, indent="  "))
    logger.info(_machines(plan))
    start = plan.start
    # A launch on this machine hears where it starts from the trainer, in a moment.
    if start and (dry_run or plan.topology.is_remote) and (start.checkpoint or start.weights or start.notes):
        logger.info("\n".join([*start.notes, start.describe()]))
    if dry_run and plan.is_finished:
        logger.info("The run is already finished, so a launch would train no further.")
    for change in plan.changes:
        logger.info(f"Changed: {change}")
    for warning in plan.warnings:
        logger.warning(warning.text)
    if dry_run:
        for problem in plan.problems:
            logger.warning(f"{problem.error.message} {problem.error.hint}")


def _setting_rows(settings: Settings, all_settings: bool) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for key, spec in SPECS.items():
        one = settings[key]
        is_of_interest = one.value != spec.default and (settings.chosen(key) or key not in TOPOLOGY_KEYS)
        if is_of_interest or all_settings:
            where = one.where.replace(f"{BUNDLED}/", "bundled ")
            rows.append((key, value_text(one.value), f"{one.source}: {where}" if where else one.source))
    return rows


def _machines(plan: LaunchPlan) -> str:
    topology, count = plan.topology, plan.topology.devices.per_node
    processes = {None: "one process per GPU", 1: "1 process"}.get(count, f"{count} processes")
    if topology.is_remote:
        starter = plan.scheduler.name if plan.capabilities.starts_nodes else "srun"
        return f"Nodes: {topology.nnodes}, each with {processes}, through {starter}"
    if topology.nnodes > 1:
        endpoint = f"{topology.rendezvous.address}:{topology.rendezvous.port}"
        processes += f" on node {topology.node_rank} of {topology.nnodes}, meeting at {endpoint}"
    if topology.devices.kind == "cpu":
        reason = plan.settings["device"].where if "device" in plan.settings.derived else "as asked"
        return f"Device: CPU ({reason}), {processes}"
    if not topology.used_gpus:
        return f"Device: GPU, {processes}"
    counts = Counter(gpu.name or "GPU" for gpu in topology.used_gpus)
    kinds = ", ".join(f"{number} x {name}" for name, number in counts.items())
    indexes = ",".join(str(gpu.index) for gpu in topology.used_gpus)
    return f"Device: {kinds} (GPU {indexes}), {processes}"


def show_end(paths: RunPaths, state: RunState) -> None:
    """The last message: where everything is, and what can be done next."""
    finished = state is RunState.FINISHED
    places = {"model": paths.final} if finished else {}
    checkpoints = list_checkpoints(paths.checkpoints)
    if checkpoints:
        places["checkpoint"] = checkpoints[0].path
    places.update(metrics=paths.metrics, tensorboard=paths.tensorboard, logs=paths.logs)
    rows = [(name, str(path)) for name, path in places.items() if path.exists()]
    if not finished:
        rows.append(("to go on", command_for("resume", paths)))
    last, beat = latest_step(paths.metrics), Heartbeat.peek(paths.progress)
    at = f" at step {last.step}, loss {last.loss:.4f}" if last else ""
    if finished and last and beat and beat.step > last.step:
        at = f" at step {beat.step}"  # The last lines could not be written.
    ending = "was lost" if state is RunState.LOST else state
    # Through the console, which bears with a terminal that a hang-up has closed.
    console.relay(f"Run {paths.run_id} {ending}{at}.\n{columns(rows, indent='  ')}", from_stdout=finished)
