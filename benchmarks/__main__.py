import argparse
import contextlib
import os
import platform
import sys
import tempfile
from pathlib import Path

from benchmarks import chats, data, devices, launching, many_ranks, recovery, shakespeare, supervisors, training, tuning
from benchmarks.harness import Options, describe_machine

USUAL = {
    "throughput": training.throughput,
    "uncompiled": training.uncompiled,
    "profile": training.profile,
    "mixed": training.mixed_lengths,
    "memory": training.peak_memory,
    "saving": training.save_stall,
    "startup": launching.first_update,
    "supervision": launching.supervision_cost,
    "dry-run": launching.dry_run,
    "scale": launching.scale,
    "snapshot": launching.snapshot,
    "report": launching.report_of_long_run,
    "token-file": launching.token_file,
    "ranks": many_ranks.run,
    "weights": many_ranks.weights,
    "launched-weights": many_ranks.launched_weights,
    "data": data.run,
    "chats": chats.run,
    "chat-turns": chats.time_by_turns,
    "chat-memory": chats.peak_memory,
}
NEED_TEXT = {"quality": shakespeare.quality, "time-to-loss": shakespeare.time_to_loss, "muon": shakespeare.muon}
ON_REQUEST = {
    "recovery": recovery.run,
    "supervisors": supervisors.run,
    "lora": tuning.lora,
    "pairs": tuning.pairs,
    "float8": training.float8,
    "estimate": devices.memory_estimate,
    "layouts": devices.layouts,
}


def main():
    benchmarks = USUAL | NEED_TEXT | ON_REQUEST
    parser = argparse.ArgumentParser("python -m benchmarks", description="Runs fmlaunch and its peers in turn.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(benchmarks)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--text", type=Path, help=f"Tiny Shakespeare, for {' and '.join(NEED_TEXT)}")
    parser.add_argument("--launch", default="", help="fmlaunch flags for recovery, such as a scheduler's")
    parser.add_argument("--faults", type=int, default=200, help="for recovery")
    args = parser.parse_args()
    names = args.names or [*USUAL, *(NEED_TEXT if args.text else ())]
    for name in names:
        if name not in benchmarks or (name in NEED_TEXT and not (args.text and args.text.is_file())):
            parser.error(f"{name} is no benchmark, or needs --text FILE")
    options = Options(args.repeats, args.text and args.text.absolute(), args.launch, args.faults)
    print(f"{describe_machine()}; Python {platform.python_version()}; median (lowest to highest) of {args.repeats}")
    sys.stdout.reconfigure(line_buffering=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(folder)
            benchmarks[name](options)


if __name__ == "__main__":
    main()
