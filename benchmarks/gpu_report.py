"""All that a machine with a GPU can tell about fmlaunch, in one file. On a CPU it is a rehearsal."""

import argparse
import datetime
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import HERE, describe_machine

BENCH = [sys.executable, "-u", "-m", "benchmarks", "--repeats=1"]
PARTS = {
    "tests": [sys.executable, "-m", "pytest", "-q", "--tb=short", "--numprocesses=6", "tests/pretrain/test_cuda.py"],
    "peers": [*BENCH, "throughput"],
    "profile": [*BENCH, "profile"],
    "memory": [*BENCH, "estimate"],
    "features": [*BENCH, "float8", "mixed", "saving"],
    "layouts": [*BENCH, "layouts"],
}
PART_LIMIT_S = 590


def run_part(name, env):
    """Returns its section of the report, and whether it ran to its end with no error."""
    began, lines = time.time(), []
    command = ["timeout", "--kill-after=5", str(PART_LIMIT_S), *PARTS[name]]
    with subprocess.Popen(
        command, cwd=HERE.parent, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(f"    {line}")
    outcome = {0: "Ran", 124: "RAN OUT OF TIME"}.get(process.returncode, "FAILED")
    summary = f"{outcome} in {time.time() - began:.0f} s, on {datetime.date.today()}, at commit {commit()}."
    return f"## {name}\n\n{summary}\n{describe_machine()}.\n\n{''.join(lines)}\n", process.returncode == 0


def commit():
    described = subprocess.run("git describe --always --dirty", shell=True, cwd=HERE, capture_output=True, text=True)
    return described.stdout.strip() or "unknown"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"), help="its other parts are kept")
    args = parser.parse_args()
    for name in set(args.parts) - PARTS.keys():
        parser.error(f"{name} is no part")
    earlier = args.output.read_text() if args.output.exists() else ""
    sections = {match[1]: match[0] for match in re.finditer(r"(?ms)^## (\w+)\n.*?(?=^## |\Z)", earlier)}
    failed = []
    with tempfile.TemporaryDirectory() as compiled_code:
        env = {"TORCHINDUCTOR_CACHE_DIR": compiled_code} | os.environ | {"HF_HUB_OFFLINE": "1"}
        for name in args.parts or PARTS:
            sections[name], is_done = run_part(name, env)
            failed += [] if is_done else [name]
            args.output.write_text("# fmlaunch's GPU report\n\n" + "".join(sections.get(part, "") for part in PARTS))
    print(f"Wrote {args.output}")
    sys.exit(f"These parts failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
