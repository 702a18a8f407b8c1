"""`fmlaunch drill`."""

import random
import shutil
import time
from dataclasses import dataclass, field

import click

from launcher.cli.options import Flags, SettingsCommand, json_option, print_json
from launcher.cli.trials import run_trial, trial_name, trial_plan
from launcher.config.layers import resolve
from launcher.config.locate import BUNDLED, DATASET, MODEL, TRAIN
from launcher.config.settings import SPECS
from launcher.console import columns, say
from launcher.errors import EXIT_FAILED, LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.history import kept_updates
from launcher.runs.record import read_events
from launcher.schedulers.states import RunState
from launcher.storage import Json, read_lines
from launcher.supervisor.faults import FAULTS, FREEZE, KILL_IN_SAVE, KILL_RANK, PREEMPT, dealt_fault, request_fault
from launcher.units import duration

USUAL_FAULTS = [KILL_RANK, KILL_IN_SAVE, FREEZE, PREEMPT]
STEPS_BETWEEN_FAULTS = 30
SMALL_RUN = {"batch_size": 4, "save_iters": 10, "save_total_limit": 2, "hang_timeout": 10, "deterministic": True}
# Of the user's training settings, those that change what a fault meets.
LAYOUT_KEYS = ("tp_size", "replicas", "async_save", "precision", "offload", "seed", "hang_timeout")


@click.command("drill", cls=SettingsCommand)
@click.option("--faults", type=click.IntRange(1), help="Deal this many, at random moments. [one of each kind]")
@json_option
def drill_command(flags: Flags, extra_args: list[str], faults: int | None, as_json: bool) -> int:
    """Prove on your own machines that a run survives kills, hangs and preemption."""
    user = resolve({"config": str(BUNDLED / TRAIN / "tiny.json")} | flags, extra_args)
    if idle := [key for key in flags if SPECS[key].role != "launcher" and key not in (*LAYOUT_KEYS, "config")]:
        say(f"The drill trains its own small model, so it leaves out {', '.join(idle)}.")
    dice = random.Random(user.train.seed)
    kinds = dice.sample(list(FAULTS) * -(-faults // len(FAULTS)), faults) if faults else USUAL_FAULTS
    small = SMALL_RUN | {key: user[key].value for key in LAYOUT_KEYS if user.chosen(key)}
    small |= {
        "model_config": str(BUNDLED / MODEL / "tiny.json"),
        "dataset_config": str(BUNDLED / DATASET / "tiny.json"),
    }
    small |= {"tokenizer_path": "bytes", "max_length": 128, "lr": 3e-3, "use_checkpoint": False, "inspect_iters": 0}
    small |= {"train_iters": STEPS_BETWEEN_FAULTS * (len(kinds) + 2), "max_restarts": len(kinds)}
    name = trial_name("drill")
    unbroken = trial_plan(user, f"{name}-unbroken", small)
    broken = trial_plan(user, f"{name}-broken", small | {"allow_faults": True})

    say(f"Training {small['train_iters']} updates unbroken ...")
    _expect_finished(run_trial(unbroken))
    say(f"Training again, under {len(kinds)} faults ...")
    director = Director(broken, list(kinds), dice)
    state = run_trial(broken, director.direct)
    # Only Slurm takes a preempted run up again by itself.
    while state.state == "stopped" and director.awaits_relaunch():
        state = run_trial(broken, director.direct)
    director.direct()

    report = _report(unbroken, broken, director, state)
    print_json(report) if as_json else click.echo(_describe(report))
    if report["passed"]:
        for paths in (unbroken.paths, broken.paths):
            shutil.rmtree(paths.checkpoints, ignore_errors=True)
    return 0 if report["passed"] else EXIT_FAILED


def _expect_finished(state: RunState) -> None:
    if state.state != "finished":
        reason = state.diagnosis.describe() if state.diagnosis else f"See {state.paths.logs}."
        raise LaunchError(f"The unbroken run ended as {state.state}.", reason)


@dataclass
class Director:
    """Asks for one fault at a time, and notes how each went."""

    plan: LaunchPlan
    kinds: list[str]
    dice: random.Random
    results: list[Json] = field(default_factory=list)
    relaunched: int = 0

    def direct(self) -> None:
        paths, current = self.plan.paths, self.results[-1] if self.results else None
        if current and current["recovery_s"] is None:
            self._look_for_recovery(current)
        elif len(self.results) < len(self.kinds) and paths.control.is_dir():
            kind, rank = self.kinds[len(self.results)], self.dice.randrange(self.plan.nnodes * self.plan.n_gpus)
            step = STEPS_BETWEEN_FAULTS * len(self.results) + self.dice.randrange(12, STEPS_BETWEEN_FAULTS)
            request_fault(paths, kind, rank, step)
            self.results.append({"fault": kind, "rank": rank, "step": step, "dealt": False, "recovery_s": None})

    def awaits_relaunch(self) -> bool:
        self.direct()
        due = sum(result["fault"] == PREEMPT and result["dealt"] for result in self.results) > self.relaunched
        self.relaunched += due
        return due

    def _look_for_recovery(self, result: Json) -> None:
        paths = self.plan.paths
        if not (fault := dealt_fault(paths)):
            return
        result["dealt"] = True
        began = next(
            (e["time"] for e in read_events(paths) if e["event"] == "started" and e["time"] > fault["time"]), None
        )
        updates = [line for line in read_lines(paths.metrics) if "loss" in line]
        before = [line["step"] for line in updates if line["time"] < (began or time.time())]
        if began and (first := next((line for line in updates if line["time"] > began), None)):
            latest = list_checkpoints(paths.checkpoints)[:1]
            result |= {"recovery_s": first["time"] - fault["time"], "repeated": before[-1] + 1 - first["step"]}
            result |= {"step": before[-1], "checkpoint_whole": not any(one.damage() for one in latest)}
            say(f"  {result['fault']} at step {result['step']}: training again after {duration(result['recovery_s'])}")


def _report(unbroken: LaunchPlan, broken: LaunchPlan, director: Director, state: RunState) -> Json:
    expected, found = ({line["step"]: line["loss"] for line in kept_updates(plan.paths)} for plan in (unbroken, broken))
    results = director.results + [
        {"fault": kind, "dealt": False, "recovery_s": None} for kind in director.kinds[len(director.results) :]
    ]
    ends = [result.get("step", len(expected)) for result in results[1:]] + [len(expected)]
    for result, end in zip(results, ends, strict=True):
        result["same_losses"] = all(found.get(step) == expected[step] for step in range(1, min(end, len(expected)) + 1))
    started = next(event["time"] for event in read_events(unbroken.paths) if event["event"] == "started")
    recovered = all(one["recovery_s"] is not None and one["same_losses"] and one["checkpoint_whole"] for one in results)
    return {
        "passed": state.state == "finished" and recovered,
        "state": state.state,
        "faults": results,
        "cold_start_s": kept_updates(unbroken.paths)[0]["time"] - started,
        "largest_difference": max(
            (abs(found[step] - expected[step]) for step in found.keys() & expected.keys()), default=None
        ),
        "runs": [unbroken.run_id, broken.run_id],
    }


def _describe(report: Json) -> str:
    table: list[tuple[str, ...]] = [("fault", "rank", "step", "recovery", "updates repeated", "losses")]
    for one in report["faults"]:
        recovery = duration(one["recovery_s"]) if one["recovery_s"] else "NONE" if one["dealt"] else "NOT DEALT"
        place = (str(one.get(key, "")) for key in ("rank", "step"))
        table.append(
            (one["fault"], *place, recovery, str(one.get("repeated", "")), "same" if one["same_losses"] else "DIFFER")
        )
    verdict = "Passed." if report["passed"] else f"Failed: see `fmlaunch status {report['runs'][1]}`."
    return f"{columns(table)}\nA cold start took {duration(report['cold_start_s'])}. {verdict}"
