"""A sweep: one run for every combination of some lists of values."""

import itertools
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.api.planning import plan_launch, scheduler_of
from launcher.api.preview import preview_model
from launcher.api.snapshots import with_snapshots
from launcher.config.layers import Flags, resolve
from launcher.config.settings import SPECS, Settings
from launcher.config.values import as_text
from launcher.errors import InputError, raise_all
from launcher.launch.findings import Problem
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import RunState
from launcher.runs.ids import run_label, slug
from launcher.runs.sweeps import SweepRecord, VariedSettings, record_sweep
from launcher.schedulers.pool import run_pool
from launcher.schedulers.states import observe_runs
from launcher.schedulers.waiting import start_watcher
from launcher.storage import digest

logger = logging.getLogger(__name__)

MAX_RUNS = 32
LABEL_CHARS = 90
# A comma means something else in these.
NEVER_SPLIT = ("hosts", "nodelist", "exclude", "constraint", "dependency", "partition", "container", "on_event")
TAKE_MIXTURES = ("data", "eval_data")
# The rest of a mixture, in which a glob may have brackets of its own: `[a,b[0-9]]`.
TO_CLOSING_BRACKET = r"(?:[^\[\]]|\[[^\[\]]*\])*\]"
OF_THE_WHOLE_SWEEP = ("model_unique", "exp_group", "work_dir", "scheduler")


@dataclass(frozen=True)
class SweepMember:
    plan: LaunchPlan
    varied: VariedSettings
    state: RunState
    """What an earlier launch of the sweep has left it in."""

    @property
    def is_to_start(self) -> bool:
        if self.state is not RunState.FINISHED:
            return not self.state.is_active
        # Only its checkpoints can tell that a finished run has since been asked to train for longer.
        can_tell = self.plan.start is not None and self.plan.job.checkpoint.save
        return can_tell and not self.plan.is_finished


@dataclass(frozen=True)
class PlannedSweep:
    name: str
    members: list[SweepMember]

    @property
    def work_dir(self) -> str:
        return self.members[0].plan.paths.work_dir

    @property
    def queues(self) -> bool:
        return self.members[0].plan.capabilities.queues

    @property
    def record(self) -> SweepRecord:
        return SweepRecord(name=self.name, runs={member.plan.run_id: member.varied for member in self.members})

    @property
    def to_start(self) -> list[LaunchPlan]:
        return [member.plan for member in self.members if member.is_to_start]


def plan_sweep(flags: Flags, extra_args: Sequence[str], max_runs: int, dry_run: bool = False) -> PlannedSweep:
    """Checks every combination, and starts none. The values of `flags` that are lists make the grid."""
    lists = _lists_in(flags, max_runs)
    grid = [
        resolve({**flags, **dict(zip(lists, values, strict=True))}, extra_args)
        for values in itertools.product(*lists.values())
    ]
    name = grid[0].names.model_unique or _default_name(grid[0], list(lists))
    group = grid[0].names.exp_group or f"{name}/"
    varied: dict[str, VariedSettings] = {}
    plans: dict[str, LaunchPlan] = {}
    for settings in grid:
        values = {key: settings[key].value for key in lists}
        run_id = f"{name}-{_label(values)}"  # Two spellings of one value are one run.
        varied[run_id] = values
        plans[run_id] = plan_launch(settings.derive("the sweep", model_unique=run_id, exp_group=group))
    observed = observe_runs([plan.paths for plan in plans.values()])
    members = [SweepMember(plans[run.paths.run_id], varied[run.paths.run_id], run.state) for run in observed]
    _enforce_checks(members, dry_run)
    if not dry_run:
        for plan in {(plan.job.model, plan.job.lora): plan for plan in plans.values()}.values():
            preview_model(plan)
    return PlannedSweep(name, members)


def start_sweep(sweep: PlannedSweep, parallel: int | None) -> list[str]:
    """So that it outlives this process. Returns the ids of the jobs that it submitted."""
    scheduler_of(sweep.members[0].plan).check_all(sweep.to_start)
    record_sweep(sweep.work_dir, sweep.record)
    plans = with_snapshots(sweep.to_start)
    if not plans:
        return []
    try:
        return scheduler_of(plans[0]).start_all(plans, parallel)
    finally:
        if sweep.queues:
            start_watcher(plans)


def run_sweep_in_foreground(sweep: PlannedSweep, parallel: int | None) -> int:
    """For a scheduler without a queue. Returns the exit status; it needs the main thread."""
    record_sweep(sweep.work_dir, sweep.record)
    return run_pool(with_snapshots(sweep.to_start), parallel)


def with_commas_as_lists(flags: Flags) -> Flags:
    """The command line's way to write a list."""
    split = dict(flags)
    for key, text in flags.items():
        if isinstance(text, str) and "," in text and key not in (*NEVER_SPLIT, *OF_THE_WHOLE_SWEEP):
            values = _mixtures_in(text) if key in TAKE_MIXTURES else [item.strip() for item in text.split(",")]
            split[key] = values if len(values) > 1 else values[0]
    return split


def _mixtures_in(text: str) -> list[str]:
    """`[a,b],c` is a mixture of a and b, and then c alone. Each comes as one run takes it."""
    items = [item.strip() for item in re.split(f",(?!{TO_CLOSING_BRACKET})", text)]
    if not any("," in item for item in items):
        return items  # Any brackets are then a glob's.
    return [item[1:-1] if re.fullmatch(rf"\[{TO_CLOSING_BRACKET}", item) else item for item in items]


def _lists_in(flags: Flags, max_runs: int) -> dict[str, list[object]]:
    """In the order of the settings, so that the order of the flags does not change the runs' IDs."""
    lists: dict[str, list[object]] = {}
    for key, spec in SPECS.items():
        given = flags.get(key)
        if isinstance(given, list) and not spec.is_list and key not in OF_THE_WHOLE_SWEEP:
            lists[key] = given
    if not lists or any(not values or "" in values for values in lists.values()):
        raise InputError("A sweep needs a list of values, none of them empty.", "Such as --lr 1e-5,3e-5.")
    count = math.prod(map(len, lists.values()))
    if count > max_runs:
        hint = f"If you mean it, add --max_runs {count}."
        raise InputError(f"That is a grid of {count} runs, more than {max_runs}.", hint)
    return lists


def _default_name(first: Settings, varied_keys: list[str]) -> str:
    """It leaves the lists' values out, so that a wider grid goes on with the runs that it shares."""
    shared = {key: first[key].value for key in first.given if key not in varied_keys and SPECS[key].role != "launcher"}
    tag = digest([shared, varied_keys, first.entry.target, first.extra_args], 6)
    label = "sweep" if "config" in varied_keys else run_label(first)
    return f"{label}-{tag}"


def _label(values: VariedSettings) -> str:
    spelled = "-".join(f"{key}_{as_text(value)}" for key, value in values.items())
    if slug(spelled, LABEL_CHARS) == spelled:
        return spelled
    return f"{slug(spelled, LABEL_CHARS - 10)}-{digest(spelled, 4)}"


def _enforce_checks(members: list[SweepMember], dry_run: bool) -> None:
    """Each problem is named once, with the first run that has it."""
    problems: dict[str, Problem] = {}
    for member in members:
        which = " ".join(f"{key}={as_text(value)}" for key, value in member.varied.items())
        for problem in member.plan.blocking_problems:
            error = type(problem.error)(f"{which}: {problem.error.message}", problem.error.hint)
            problems.setdefault(problem.error.message, Problem(error, problem.certain))
    raise_all([problem.error for problem in problems.values() if problem.certain or not dry_run])
    warnings = dict.fromkeys(warning.text for member in members for warning in member.plan.warnings)
    for text in [*warnings, *(str(problem.error) for problem in problems.values())]:
        logger.warning(text)
