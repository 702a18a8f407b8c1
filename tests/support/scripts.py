"""Entry points that need no torch, so that a test of the supervisor costs only torchrun's start."""

from pathlib import Path

from tests.support.files import write

OPENING = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
from launcher import progress
rank, logs = int(os.environ["RANK"]), Path(os.environ["FMLAUNCH_LOG_DIR"])
with open(logs / f"lives-{rank}", "a") as file:
    life = file.tell()
    file.write(".")

def ready():
    (logs / f"ready-{rank}-{life}").write_text(str(os.getpid()))

def work(seconds=100):
    for step in range(int(seconds * 20)):
        progress.report(step)
        if step == 1:
            ready()
        if progress.should_stop():
            return True
        time.sleep(0.05)
"""


def script(body, run="run"):
    write(f"{run}.py", OPENING + body)
    return [f"--entry={run}.py", "--pass_settings=0", f"--model_unique={run}"]


def logs(run="run"):
    return Path("data/checkpoints/logs", run)


def are_ready(ranks=1, life=0, run="run"):
    return lambda: all((logs(run) / f"ready-{rank}-{life}").exists() for rank in range(ranks))


def lives(rank=0, run="run"):
    return len((logs(run) / f"lives-{rank}").read_text())
