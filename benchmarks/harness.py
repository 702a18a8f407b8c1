"""Running contestants in turn, and printing their ratios."""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from launcher.errors import EXIT_STOPPED
from launcher.hardware.gpus import detect_gpus
from launcher.hardware.host import usable_cores
from launcher.launch.command import own_program

FMLAUNCH = own_program("fmlaunch", "launcher")
HERE = Path(__file__).resolve().parent
# A child starts with its parent's peak as its own, so a small process has to stand in between.
MEASURED = [
    *(sys.executable, "-S", "-c"),
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)",
]
WORTH_A_LINE_S = 5
LONG_RUN_STEPS = 100_000
_numbers = itertools.count()


@dataclass(frozen=True)
class Options:
    repeats: int
    text: Path | None
    launch: str
    faults: int


@dataclass(frozen=True)
class Done:
    began: float
    seconds: float
    out: str
    err: str


@functools.cache
def gpu_name():
    return next((gpu.name for gpu in detect_gpus(os.environ).gpus), None)


def gpu_count():
    return len(detect_gpus(os.environ).gpus)


def describe_machine():
    models = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return f"{gpu_name() or 'no GPU'}; {usable_cores()} cores of {next(models, ': CPU').partition(': ')[2]}; {versions}"


def run(command, env=None):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began = time.time()
        process = subprocess.run(list(map(str, command)), stdout=out, stderr=err, env=os.environ | (env or {}))
        seconds = time.time() - began
        out.seek(0), err.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))[:300]} failed:\n{out.read()[-1500:]}{err.read()[-3000:]}")
        return Done(began, seconds, out.read(), err.read())


def peak_bytes(done):
    """Of the largest process of a command that was run behind MEASURED."""
    return 1024 * int(done.out.split()[-1])


def flag_words(flags):
    return [f"--{key}={value}" for key, value in flags.items()]


def new_run_id():
    return f"run{next(_numbers)}"


def log_lines(run_id, name="metrics.jsonl"):
    return [json.loads(line) for line in Path("data/checkpoints/logs", run_id, name).read_text().splitlines()]


def launch(prefix=(), **flags):
    """A real launch. Returns how it went, and its lines of metrics.jsonl."""
    flags = {"model_unique": new_run_id(), "n_gpus": 1, "inspect_iters": 0} | flags
    return run([*prefix, *FMLAUNCH, *flag_words(flags)]), log_lines(flags["model_unique"])


def launch_and_stop(steps, **flags):
    return stopped_launch(steps, **flags)[1]


def stopped_launch(steps, prefix=(), **flags):
    """A long run, for which speed matters, stopped once it has made `steps`. Returns how it went, and their lines."""
    began = time.time()
    flags = {"model_unique": new_run_id(), "n_gpus": 1, "train_iters": LONG_RUN_STEPS} | flags
    metrics = Path("data/checkpoints/logs", flags["model_unique"], "metrics.jsonl")
    with tempfile.TemporaryFile("w+") as said:
        with subprocess.Popen([*prefix, *FMLAUNCH, *flag_words(flags)], stdout=said, stderr=said) as process:
            while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= steps):
                time.sleep(0.5)
            if process.poll() is None:
                run([*FMLAUNCH, "stop", flags["model_unique"]])
        said.seek(0)
        text = said.read()
    if process.returncode != EXIT_STOPPED:
        sys.exit(f"fmlaunch ended with {process.returncode}:\n{text[-3000:]}")
    for line in text.splitlines():
        if " auto: " in line or "plain code" in line:
            print(f"  {line}", file=sys.stderr)
    return Done(began, time.time() - began, text, ""), log_lines(flags["model_unique"])[:steps]


def peer(env=None, prefix=(), script="peer_trainer.py", **settings):
    done = run([*prefix, sys.executable, HERE / script, json.dumps(settings)], env)
    return done, json.loads(done.out.splitlines()[-2 if prefix else -1])


def steady_rate(updates, warm_up=5):
    """Real tokens a second by the wall clock, with everything between the updates."""
    first, last = updates[warm_up - 1], updates[-1]
    return (last["tokens"] - first["tokens"]) / (last["time"] - first["time"])


def in_turn(repeats, **contestants):
    """Each round runs every contestant once, so that a noisy minute hits them alike."""
    results = {name: [] for name in contestants}
    for _, (name, measure) in itertools.product(range(repeats), contestants.items()):
        began = time.time()
        results[name].append(measure())
        if time.time() - began > WORTH_A_LINE_S:
            print(f"  {name}: {str(results[name][-1])[:100]}, after {time.time() - began:.0f} s", file=sys.stderr)
    return results


def spread(values, digits=2):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def report(title, ours, theirs, unit, at_least=None, at_most=None):
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    met = ratio >= at_least if at_least else ratio <= at_most
    target = f"at least {at_least}" if at_least else f"at most {at_most}"
    figures = " against ".join(f"{statistics.median(values):,.5g}" for values in (ours, theirs))
    print(f"{title}: {spread(ratios, 3)}; {target}, {'met' if met else 'MISSED'}; {figures} {unit}")


def write_json(path, content):
    Path(path).write_text(json.dumps(content))
    return path


def standard_library_text(size):
    """Real text that every machine has, repeated as far as needed."""
    files = sorted(Path(os.__file__).parent.glob("[a-z]*.py"))
    text = "".join(path.read_text(errors="ignore") for path in files).encode("ascii", "ignore").decode()
    return (text * (size // len(text) + 1))[:size]
