"""Fifty faults at seeded random moments, dealt by `fmlaunch drill`."""

import contextlib
import json
import os
import shlex
import subprocess

import psutil

from benchmarks.harness import FMLAUNCH, report, spread
from launcher.runs.faults import Fault

COUNT = 50


def survivors():
    count = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            count += process.environ().get("FMLAUNCH_LOG_DIR", "").startswith(os.getcwd())
    return count


def run(options):
    command = [*FMLAUNCH, "drill", f"--faults={COUNT}", "--seed=0", "--json", *shlex.split(options.launch)]
    drill = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    recovered = [fault for fault in drill["faults"] if fault["recovery_s"]]
    print(
        f"{len(recovered)} of {COUNT} recovered; {survivors()} orphans; "
        f"{sum(not fault['checkpoint_whole'] for fault in recovered)} damaged latest checkpoints; "
        f"largest difference in loss {drill['largest_difference']}; the run {drill['state']}"
    )
    times = {kind: [fault["recovery_s"] for fault in recovered if fault["fault"] == kind] for kind in Fault}
    for kind, seconds in times.items():
        print(f"  {kind}: {spread(seconds, 1) if seconds else 'no'} s to the next step")
    cold = [drill["cold_start_s"]] * len(times[Fault.KILL_RANK])
    report("From a kill to the next step, against a cold start", times[Fault.KILL_RANK], cold, "s", at_most=1.2)
