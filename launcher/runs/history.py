"""A run's metrics, and where its time went."""

import time

from launcher.runs.paths import RunPaths
from launcher.storage import Json, read_lines


def latest_update(paths: RunPaths) -> Json:
    return next((line for line in reversed(list(read_lines(paths.metrics, last_bytes=2048))) if "loss" in line), {})


def kept_updates(paths: RunPaths) -> list[Json]:
    """One line a step. Going back to a step voids it and all that came after it."""
    kept: list[Json] = []
    for line in read_lines(paths.metrics):
        if "loss" in line:
            while kept and kept[-1]["step"] >= line["step"]:
                kept.pop()
            kept.append(line)
    return kept


def latest_evaluation(paths: RunPaths) -> Json:
    return next(
        (line for line in reversed(list(read_lines(paths.metrics, last_bytes=2**20))) if "eval_loss" in line), {}
    )


def time_account(paths: RunPaths, events: list[Json], state: str) -> dict[str, float]:
    """Seconds. `starting` is all the running time that nothing else explains: start-up, and waiting out hangs."""
    updates = [line for line in read_lines(paths.metrics) if "loss" in line]
    trainer = list(read_lines(paths.trainer_events))
    useful = sum(line["seconds"] for line in kept_updates(paths))
    running = queued = 0.0
    for event, following in zip(events, [*events[1:], None], strict=True):
        until = following["time"] if following else time.time()
        if event["event"] == "started":
            if state != "running" and not following:
                until = max([event["time"], *(line["time"] for line in updates[-1:])])
            running += until - event["time"]
        elif (event["event"] == "submitted" or event.get("next") == "requeue") and (following or state == "queued"):
            queued += until - event["time"]
    account = {
        "useful": useful,
        "repeated": sum(line["seconds"] for line in updates) - useful,
        "saving": sum(line["seconds"] for line in trainer if line["event"] == "saved"),
        "evaluating": sum(line["seconds"] for line in trainer if line["event"] == "evaluated"),
    }
    return account | {"starting": max(0.0, running - sum(account.values())), "queued": queued}


def goodput(account: dict[str, float]) -> float | None:
    running = sum(account.values()) - account["queued"]
    return account["useful"] / running if account["useful"] else None
