"""`fmlaunch status`."""

import math
import statistics
import time
from dataclasses import asdict

import click

from launcher.cli.messages import command_for, value_text
from launcher.cli.options import (
    Command,
    json_option,
    named_run,
    print_json,
    run_argument,
    work_dir_option,
    work_folder,
)
from launcher.config.settings import SPECS
from launcher.console import columns, say
from launcher.runs import history
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.events import Diagnosis
from launcher.runs.ids import list_runs
from launcher.runs.paths import RunPaths
from launcher.runs.record import read_record
from launcher.runs.sweeps import read_sweep
from launcher.schedulers.states import RunState, run_state, run_states
from launcher.storage import Json, read_json, read_lines
from launcher.units import duration

CURVE_COLUMNS, CURVE_LINES = 60, 10
ATTEMPTS_SHOWN = 8


@click.command("status", cls=Command)
@run_argument(required=False)
@json_option
@work_dir_option
def status_command(run_id: str | None, as_json: bool, work_dir: str | None) -> None:
    """List the runs, describe one, or rank a sweep."""
    folder = work_folder(work_dir)
    if run_id and (sweep := read_sweep(folder, run_id)):
        show_sweep(folder, sweep, as_json)
    elif run_id:
        report = details(run_state(paths := named_run(work_dir, run_id)))
        print_json(report) if as_json else click.echo(_describe(paths, report))
    else:
        states = run_states([RunPaths(folder, name) for name in list_runs(folder)])
        runs = sorted(map(summary, states), key=lambda run: run["time"] or 0)
        if as_json:
            print_json(runs)
        elif runs:
            click.echo(columns([("run", *HEADINGS), *((run["run_id"], *_cells(run)) for run in runs)]))
        else:
            say(f"No runs in {folder}.")


HEADINGS = ("state", "step", "loss", "tokens/s", "left")


def summary(state: RunState) -> Json:
    beat, update = read_json(state.paths.progress) or {}, history.latest_update(state.paths)
    step, total = update.get("step", beat.get("step", 0)), beat.get("total")
    running = state.state == "running"
    loss = update.get("loss", beat.get("loss"))
    return {
        "run_id": state.paths.run_id,
        "state": state.state,
        "detail": state.detail
        or (beat.get("phase", "") if running and beat.get("phase") not in ("done", "failed") else ""),
        "step": step,
        "total": total,
        "loss": loss if loss is None or math.isfinite(loss) else None,
        "tokens_per_s": update.get("tokens_per_s"),
        "seconds_left": max(0, total - step) * update["seconds"] if running and total and update else None,
        "restarts": state.restarts,
        "job": state.submission and {key: state.submission[key] for key in ("scheduler", "job")},
        "time": state.events[-1]["time"] if state.events else None,
    }


def _cells(run: Json) -> tuple[str, ...]:
    return (
        run["state"],
        f"{run['step']}/{run['total']}" if run["total"] else str(run["step"]),
        "" if run["loss"] is None else f"{run['loss']:.4f}",
        f"{run['tokens_per_s']:,.0f}" if run["tokens_per_s"] else "",
        duration(run["seconds_left"]) if run["seconds_left"] else "",
    )


def show_sweep(folder: str, sweep: Json, as_json: bool) -> None:
    runs: list[Json] = []
    for state in run_states([RunPaths(folder, name) for name in sweep["runs"]]):
        run = summary(state) | {"settings": sweep["runs"][state.paths.run_id]}
        runs.append(run | {"eval_loss": history.latest_evaluation(state.paths).get("eval_loss")})
        if not state.events:
            runs[-1]["state"] = "queued"
    measure = "eval_loss" if all(run["eval_loss"] for run in runs if run["loss"] is not None) else "loss"
    runs.sort(key=lambda run: math.inf if run[measure] is None else run[measure])
    if as_json:
        print_json(runs)
        return
    keys = list(dict.fromkeys(key for run in runs for key in run["settings"]))
    table: list[tuple[str, ...]] = [(*keys, *HEADINGS[:3], "eval loss", "run")]
    for run in runs:
        held_out = f"{run['eval_loss']:.4f}" if run["eval_loss"] else ""
        table.append(
            (
                *(value_text(run["settings"].get(key)) for key in keys),
                *_cells(run)[:3],
                held_out,
                run["run_id"],
            )
        )
    click.echo(columns(table))


def details(state: RunState) -> Json:
    paths, trainer = state.paths, list(read_lines(state.paths.trainer_events))
    account = history.time_account(paths, state.events, state.state)
    given = read_record(paths)["given"]["given"]
    attempts = []
    for event in state.events:
        if event["event"] == "started":
            attempts.append(
                {"started": event["time"], "host": event["host"], "nnodes": event["nnodes"], "outcome": None}
            )
        elif event["event"] == "ended" and attempts and not attempts[-1]["outcome"]:
            attempts[-1] |= {key: event.get(key) for key in ("outcome", "next", "step", "diagnosis")} | {
                "ended": event["time"]
            }
    return summary(state) | {
        "goodput": history.goodput(account),
        "seconds": account,
        "diagnosis": state.diagnosis and asdict(state.diagnosis),
        "eval_loss": history.latest_evaluation(paths).get("eval_loss"),
        "lr": next((event["lr"] for event in reversed(trainer) if event["event"] == "started"), None),
        "settings": {
            key: {"value": one["value"], "source": one["source"]}
            for key, one in given.items()
            if key != "model_unique" and one["value"] != SPECS[key].default
        },
        "checkpoints": [
            {"step": one.step, "path": str(one.path), "damage": one.damage()}
            for one in list_checkpoints(paths.checkpoints)
        ],
        "attempts": attempts,
        "slow_ranks": [event for event in trainer if event["event"] == "slow_rank"][-5:],
    }


def _describe(paths: RunPaths, report: Json) -> str:
    figures = [f"{name} {cell}" for name, cell in zip(HEADINGS[1:], _cells(report)[1:], strict=True) if cell]
    figures += [f"eval loss {report['eval_loss']:.4f}"] if report["eval_loss"] else []
    job = f", {report['job']['scheduler']} job {report['job']['job']}" if report["job"] else ""
    detail = f" ({report['detail']})" if report["detail"] else ""
    blocks = [f"Run {paths.run_id}: {report['state']}{detail}{job}\n{', '.join(figures)}"]
    if report["diagnosis"]:
        blocks.append(Diagnosis(**report["diagnosis"]).describe())
    blocks += [
        f"Rank {one['rank']} on {one['host']} was slow at step {one['step']}: it {one['reason']}."
        for one in report["slow_ranks"]
    ]
    blocks.append(loss_curve([(line["step"], line["loss"]) for line in history.kept_updates(paths)]))
    rows = [(key, value_text(one["value"]), one["source"]) for key, one in report["settings"].items()]
    rows += (
        [("lr", f"{report['lr']:.3e}", "what auto came to")]
        if report["lr"] and ("lr", "auto") in [row[:2] for row in rows]
        else []
    )
    blocks.append(f"Settings\n{columns(rows, '  ')}" if rows else "")
    if steps := [f"{one['step']}{' (damaged)' * bool(one['damage'])}" for one in report["checkpoints"]]:
        shown = ", ".join(steps[:20] + ["..."] * (len(steps) > 20))
        blocks.append(f"Checkpoints in {paths.checkpoints}, the latest first\n  {shown}")
    if attempts := [_attempt_row(number, one) for number, one in enumerate(report["attempts"], 1)]:
        blocks.append(f"Attempts (restarts: {report['restarts']})\n{columns(attempts[-ATTEMPTS_SHOWN:], '  ')}")
    if report["goodput"]:
        spent = ", ".join(f"{name} {duration(seconds)}" for name, seconds in report["seconds"].items())
        blocks.append(f"Time: {spent}\nGoodput: {report['goodput']:.1%}")
    if report["state"] in ("stopped", "failed", "lost"):
        blocks.append(f"To go on: {command_for('resume', paths)}")
    return "\n\n".join(filter(None, blocks))


def _attempt_row(number: int, attempt: Json) -> tuple[str, ...]:
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt["started"]))
    lasted = duration(attempt["ended"] - attempt["started"]) if attempt["outcome"] else ""
    ending = (attempt["outcome"] or "") + (f" at step {attempt['step']}" if attempt.get("step") else "")
    cause = Diagnosis(**attempt["diagnosis"]).describe().splitlines()[0][:100] if attempt.get("diagnosis") else ""
    return str(number), began, lasted, attempt["host"], ending, cause


def loss_curve(points: list[tuple[int, float]]) -> str:
    if len(points) < 2:
        return ""
    count = min(CURVE_COLUMNS, len(points))
    groups = (points[n * len(points) // count : (n + 1) * len(points) // count] for n in range(count))
    means = [statistics.fmean(loss for _, loss in group) for group in groups]
    low, span = min(means), max(means) - min(means) or 1.0
    heights = [round((mean - low) / span * (CURVE_LINES - 1)) for mean in means]
    lines = [
        f"{low + span * level / (CURVE_LINES - 1):8.3f} |"
        + "".join("*" if height == level else " " for height in heights).rstrip()
        for level in reversed(range(CURVE_LINES))
    ]
    return "\n".join([*lines, f"{'':9}+{'-' * count} steps {points[0][0]} to {points[-1][0]}"])
