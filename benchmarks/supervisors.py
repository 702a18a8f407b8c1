"""What supervision asks of the shared file system, and how long 1,024 nodes take to agree."""

import contextlib
import os
import random
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks.harness import FMLAUNCH, spread
from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis
from launcher.runs.lease import node_lease
from launcher.runs.paths import RunPaths
from launcher.runs.stop import StopMonitor
from launcher.supervisor.attempt import TICK_S
from launcher.supervisor.coordinator import Follower, Leader, NodeReport, Verdict
from launcher.supervisor.restart import RestartPolicy, decide

NODES = 1024
SETTLE_S, WATCH_S, CALM_S = 20, 60, 20
TALKATIVE = """
import itertools, time
from launcher import progress
for step in itertools.count():
    print("step", step)
    progress.report(step, loss=1.0)
    time.sleep(0.05)
"""


def run(options):
    print(f"A supervisor's calls on the work folder: {requests_per_second():.2f} a second; the target is at most 1")
    dice = random.Random(0)
    rounds = [simulate(RunPaths("data", f"simulated-{number}"), dice) for number in range(options.repeats)]
    decided, known = zip(*rounds, strict=True)
    print(f"{NODES:,} supervisors, from a fault to the decision: {spread(decided, 1)} s")
    print(f"  and until the last of them knows it: {spread(known, 1)} s")


def requests_per_second():
    """Of a real node 0 whose rank prints and reports at every step: each call that names a path, by strace."""
    Path("talk.py").write_text(TALKATIVE)
    command = [*FMLAUNCH, "--entry=talk.py", "--pass_settings=0", "--model_unique=watched"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as supervisor:
        try:
            time.sleep(SETTLE_S)
            tracing = ["strace", "-qq", "-f", "-e", "trace=%file", "-o", "trace", "-p", str(supervisor.pid)]
            subprocess.run(["timeout", str(WATCH_S), *tracing])
        finally:
            supervisor.kill()
    calls = [line for line in Path("trace").read_text().splitlines() if re.search(r'["/]data/checkpoints', line)]
    if not calls:
        sys.exit("strace saw nothing of the supervisor.")
    return len(calls) / WATCH_S


def simulate(paths, dice):
    """The real protocol, with a thread for each node and no workers. One node fails at a random moment."""
    os.makedirs(paths.control)
    # A thread that waits for the interpreter wakes this often to ask for it, and a thousand would do little else.
    sys.setswitchinterval(1)
    failing = dice.randrange(1, NODES)
    fault = threading.Event()
    ready = threading.Barrier(NODES + 1)
    heard = []

    @contextlib.contextmanager
    def node(number):
        lease = node_lease(paths.control, number)
        lease.acquire()
        time.sleep(random.Random(number).uniform(0, 3))  # Real nodes are not in step either.
        yield StopMonitor(paths)
        lease.release()

    def attempt(number, stop, abort_reason):
        stop.poll()
        ready.wait()
        while not (stop.poll() or abort_reason()):
            if number == failing and fault.is_set():
                return NodeReport(node=number, failures=[Diagnosis(FailureKind.KILLED, "", rank=number)])
            time.sleep(TICK_S)
        return NodeReport(node=number)

    def follow(number):
        with node(number) as stop:
            follower = Follower(paths, NODES, stop.listing, expects_leader=True)
            verdict = follower.await_verdict(attempt(number, stop, follower.abort_reason), patience=600)
            heard.append((time.monotonic(), verdict))

    def lead():
        with node(0) as stop:
            leader = Leader(paths, NODES, stop.listing)
            leader.open()
            reports = leader.gather(attempt(0, stop, leader.abort_reason), patience=600)
            decision = decide(RestartPolicy([f"g{n}" for n in range(NODES)], max_restarts=1), reports, None, 0)
            heard.append((time.monotonic(), (len(reports), decision.diagnosis.rank)))
            leader.close(Verdict(status=None))
            for thread in threads[1:]:
                thread.join()

    threads = [threading.Thread(target=lead), *(threading.Thread(target=follow, args=[n]) for n in range(1, NODES))]
    for thread in threads:
        thread.start()
    ready.wait()
    time.sleep(CALM_S + dice.uniform(0, 3))
    began = time.monotonic()
    fault.set()
    threads[0].join()
    times, words = zip(*heard, strict=True)
    if words != ((NODES, failing), *[Verdict(status=None)] * (NODES - 1)):
        sys.exit(f"The nodes did not agree: {set(words)}")
    return times[0] - began, times[-1] - began
