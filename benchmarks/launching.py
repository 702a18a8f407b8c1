"""What the launcher itself costs."""

import json
import os
import random
import shutil
import statistics
import sys
import time
from pathlib import Path
from subprocess import DEVNULL

import psutil

from benchmarks import harness
from benchmarks.harness import FMLAUNCH, MEASURED, in_turn, launch, peak_bytes, report, spread

# The libraries that a dry run loads. pydantic imports most of itself only for the first model.
FLOOR = "import chardet, click, psutil, pydantic, pynvml\nclass Model(pydantic.BaseModel):\n    value: int = 1\nModel()"
RUNS = 1000
LONG_RUN_STEPS = 10**6
SOURCE_FILES = 5000


def seconds(*command):
    return harness.run(command).seconds


def dry_run(options):
    times = in_turn(
        7 * options.repeats,
        ours=lambda: seconds(*FMLAUNCH, "--config=8b", "--lr=1e-5", "--dry-run"),
        floor=lambda: seconds(sys.executable, "-c", FLOOR),
    )
    report("A dry run, against importing its libraries", *times.values(), "s", at_most=1.5)


def bare(**flags):
    """The command that a dry run prints, run with no supervisor."""
    flags = {"model_unique": harness.new_run_id(), "n_gpus": 1} | flags
    plan = json.loads(harness.run([*FMLAUNCH, *harness.flag_words(flags), "--dry-run", "--json"]).out)
    return harness.run(plan["command"], plan["env"]), harness.log_lines(plan["run_id"])


def first_update(options):
    def until_first_update(start):
        done, updates = start(config="tiny", train_iters=1, save=False)
        return updates[0]["time"] - done.began

    until_first_update(launch)
    times = in_turn(options.repeats + 2, ours=lambda: until_first_update(launch), bare=lambda: until_first_update(bare))
    report("Launch to first step, against bare torchrun", *times.values(), "s", at_most=1.15)


def supervision_cost(options):
    def rate(start):
        return harness.steady_rate(start(config="tiny", train_iters=150, save=False)[1])

    rates = in_turn(options.repeats + 2, ours=lambda: rate(launch), bare=lambda: rate(bare))
    report("Throughput under supervision, against bare torchrun", *rates.values(), "tokens/s", at_least=0.99)

    # Throughput varies by more than that from run to run, so the supervisor's own time is measured too.
    supervisor = psutil.Popen([*FMLAUNCH, "--config=tiny", "--model_unique=watched"], stdout=DEVNULL, stderr=DEVNULL)
    while not os.path.exists("data/checkpoints/logs/watched/metrics.jsonl"):
        time.sleep(0.2)
    watched = [supervisor, *supervisor.children()]
    before = sum(sum(process.cpu_times()[:2]) for process in watched)
    time.sleep(5)
    used = sum(sum(process.cpu_times()[:2]) for process in watched) - before
    supervisor.terminate()
    supervisor.wait()
    print(f"The supervisor and its reaper use {used / 5:.1%} of one core")


def scale(options):
    def render(nodes):
        return seconds(*FMLAUNCH, "--config=8b", "--scheduler=slurm", f"--nnodes={nodes}", "--dry-run")

    times = in_turn(3 * options.repeats, many=lambda: render(1024), two=lambda: render(2))
    report("Rendering for 1,024 nodes, against 2", *times.values(), "s", at_most=2)
    launch(config="tiny", model_unique="first", train_iters=30, save=False)
    logs = Path("data/checkpoints/logs")
    for number in range(RUNS - 1):
        shutil.copytree(logs / "first", logs / f"copy{number}")
    listing = [seconds(*FMLAUNCH, "status") for _ in range(options.repeats)]
    planning = [
        seconds(*FMLAUNCH, "plan", "--config=8b", "--gpu=A100-40", "--batch_size=8", "--json")
        for _ in range(options.repeats)
    ]
    _long_run(options)
    for title, times in ((f"Listing {RUNS:,} runs", listing), ("A plan with suggestions", planning)):
        print(f"{title}: {spread(times)} s; under 1 s, {'met' if statistics.median(times) < 1 else 'MISSED'}")


def _long_run(options):
    metrics = Path("data/checkpoints/logs/first/metrics.jsonl")
    line = json.loads(metrics.read_text().splitlines()[0])
    with metrics.open("w") as file:
        file.writelines(json.dumps(line | {"step": step}) + "\n" for step in range(1, 10**6 + 1))
    looks = [harness.run([*MEASURED, *FMLAUNCH, "status", "first"]) for _ in range(options.repeats)]
    mebibytes = spread([peak_bytes(look) / 2**20 for look in looks], 0)
    print(f"`status` of a million steps: {spread([look.seconds for look in looks])} s, {mebibytes} MiB; 2 s and 200 MB")


def snapshot(options):
    """A repository of 5,000 modules of 10 kB. One of them changes before each launch, so nothing is reused."""
    text = harness.standard_library_text(10**4 * SOURCE_FILES)
    for number in range(SOURCE_FILES):
        module = Path(f"kit/part{number // 50}/module{number}.py")
        module.parent.mkdir(parents=True, exist_ok=True)
        module.write_text(text[number * 10**4 : (number + 1) * 10**4])
    harness.run(["sh", "-c", "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm all"])
    sbatch = Path("bin/sbatch")
    sbatch.parent.mkdir()
    sbatch.write_text("#!/bin/sh\ncat >/dev/null; echo 1")
    sbatch.chmod(0o755)
    path = {"PATH": f"{sbatch.parent.absolute()}:{os.environ['PATH']}"}

    def submit(freezes):
        Path("train.py").write_text(f"# {time.time()}")
        flags = ["--entry=train.py", "--pass_settings=0", "--scheduler=slurm", "--device=cpu", "--skip_checks"]
        return harness.run([*FMLAUNCH, *flags, f"--snapshot={freezes}"], path).seconds

    times = in_turn(3 * options.repeats, frozen=lambda: submit(True), live=lambda: submit(False))
    print(f"Submitting with a snapshot of 5,000 files: {spread(times['frozen'])} s; without, {spread(times['live'])} s")
    added = [frozen - live for frozen, live in zip(*times.values(), strict=True)]
    print(f"It adds {spread(added)} s; under 1 s, {'met' if statistics.median(added) < 1 else 'MISSED'}")


def report_of_long_run(options):
    """A real run's record, with a log of a million steps in the place of its own."""
    harness.run([*FMLAUNCH, "--config=tiny", "--train_iters=2", "--model_unique=long"])
    metrics, dice = Path("data/checkpoints/logs/long/metrics.jsonl"), random.Random(0)
    line = json.loads(metrics.read_text().splitlines()[0])
    with metrics.open("w") as file:
        for step in range(1, LONG_RUN_STEPS + 1):
            noisy = {name: line[name] * dice.uniform(0.9, 1.1) for name in ("grad_norm", "tokens_per_s", "seconds")}
            loss = 9.0 if step % 123_457 == 0 else 2 + 8 * step**-0.3 + dice.gauss(0, 0.05)
            file.write(json.dumps(line | noisy | {"step": step, "loss": loss, "lr": 3e-4 / step**0.1}) + "\n")
    times = [seconds(*FMLAUNCH, "report", "long") for _ in range(options.repeats)]
    print(f"A report of {LONG_RUN_STEPS:,} steps: {spread(times, 1)} s, {os.path.getsize('report.html') / 1e6:.2f} MB")


def token_file(options):
    def start(size):
        with open("train.bin", "wb") as file:
            file.write(bytes([7, 0, 9, 0]) * 1000)
            file.truncate(size)
        return seconds(*FMLAUNCH, "--config=tiny", "--data=train.bin", "--train_iters=5", "--save=0")

    start(2**24)
    times = in_turn(options.repeats, large=lambda: start(10**12), small=lambda: start(2**24))
    report("Five steps on a sparse token file of 1 TB, against 16 MiB", *times.values(), "s", at_most=1.1)
