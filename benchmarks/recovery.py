"""Faults at seeded random moments, dealt by `fmlaunch drill`."""

import contextlib
import json
import os
import random
import shlex
import statistics
import subprocess

import psutil

from benchmarks import goodput, supervisors
from benchmarks.harness import FMLAUNCH, log_lines, report, spread
from launcher.runs.faults import Fault
from launcher.runs.paths import RunPaths


def survivors():
    count = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            count += process.environ().get("FMLAUNCH_LOG_DIR", "").startswith(os.getcwd())
    return count


def run(options):
    command = [*FMLAUNCH, "drill", f"--faults={options.faults}", "--seed=0", "--json", *shlex.split(options.launch)]
    drill = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    recovered = [fault for fault in drill["faults"] if fault["recovery_s"] and fault["same_losses"]]
    print(
        f"{len(recovered)} of {options.faults} recovered, {sum(bool(fault['also']) for fault in recovered)} of them "
        f"double; {survivors()} orphans; "
        f"{sum(not fault['checkpoint_whole'] for fault in recovered)} damaged latest checkpoints; "
        f"{sum(bool(fault['unmet']) for fault in drill['faults'])} faults of the disk that no rank met; "
        f"largest difference in loss {drill['largest_difference']}; the run {drill['state']}"
    )
    for fault in drill["faults"]:
        if fault["failure"]:
            print(f"  {fault['fault']} and {fault['also']} ended the run, which was resumed: {fault['failure']}")
    if not drill["passed"]:
        return
    single = [fault for fault in recovered if not fault["also"]]
    times = {kind: [fault["recovery_s"] for fault in single if fault["fault"] == kind] for kind in Fault}
    for kind, seconds in times.items():
        print(f"  {kind}: {spread(seconds, 1) if seconds else 'no'} s to the next step")
    cold = [drill["cold_start_s"]] * len(times[Fault.KILL_RANK])
    report("From a kill to the next step, against a cold start", times[Fault.KILL_RANK], cold, "s", at_most=1.2)

    saves = [line["seconds"] for line in log_lines(drill["runs"][0], "trainer.jsonl") if line["event"] == "saved"]
    _, agreeing = supervisors.simulate(RunPaths("data", "simulated"), random.Random(0))
    restarts = [fault["recovery_s"] for fault in recovered if Fault(fault["fault"]).ends_attempt]
    print(f"A save stalls for {spread(saves, 3)} s, and {supervisors.NODES:,} nodes agree in {agreeing:.1f} s")
    goodput.report(restarts, statistics.median(saves), agreeing)
