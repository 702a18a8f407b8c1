import subprocess
import sys
from pathlib import Path

import pytest

from launcher.runs.faults import DealtFault, Fault, FaultLog

# The weather lasts for the rest of a process's life.
RANK = """
import contextlib, sys, time
from pathlib import Path
from launcher.runs.weather import Weather

Weather(Path("fault.json"), ".").begin()
for _ in range(20):
    time.sleep(0.02)
    with contextlib.suppress(OSError):
        Path(sys.argv[1]).write_bytes(bytes(int(sys.argv[2])))
"""


@pytest.mark.parametrize(
    ("kind", "file", "size", "is_met"),
    [
        (Fault.FULL_DISK, "file", 5000, True),
        (Fault.FULL_DISK, "file", 100, False),
        (Fault.WRITE_ERRORS, "file", 100, True),
        (Fault.WRITE_ERRORS, "/dev/null", 100, False),
        (Fault.READ_ERRORS, "file", 100, False),
    ],
)
def test_a_fault_is_noted_as_met_only_once_it_has_failed_a_write(kind, file, size, is_met):
    fault, log = DealtFault(kinds=(kind,), rank=0, step=1, number=0, host="h", attempts=1), FaultLog(Path("fault.json"))
    log.add(fault)
    subprocess.run([sys.executable, "-B", "-c", RANK, file, str(size)], check=True, timeout=60)
    assert log.was_met(fault, kind) is is_met
