"""The torchrun command, its variables, and how both are quoted for a shell."""

import math
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.config.launching import EntrySettings
from launcher.config.locate import PACKAGE
from launcher.config.settings import Settings
from launcher.hardware.host import usable_cores, usable_threads
from launcher.hardware.network import LOOPBACK, LOOPBACK_INTERFACE
from launcher.launch.topology import Topology
from launcher.runs.paths import RunPaths

# Printed commands and queued jobs hold this path, so it must not move.
BUNDLED_ENTRY = PACKAGE / "pretrain" / "__main__.py"
KEEP_FREED_MEMORY = {
    # glibc returns each large block to the system when it is freed, and the next step pays to fault it in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    # Its caches of small blocks pin the gaps between large ones, which then cannot be reused.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


@dataclass(frozen=True)
class EntryPoint:
    """The script that every rank runs."""

    script: str
    """A file; or, if `is_module`, a module's name."""
    args: tuple[str, ...]
    is_bundled: bool
    is_module: bool
    torchrun: tuple[str, ...]
    """The words that run torchrun in the script's environment."""


def own_program(name: str, module: str) -> list[str]:
    """A program of fmlaunch's own environment, whether or not that is activated."""
    path = Path(sys.executable).with_name(name)
    return [str(path)] if os.access(path, os.X_OK) else [sys.executable, "-m", module]


def choose_entry_point(entry: EntrySettings, args: Sequence[str], environ: Mapping[str, str]) -> EntryPoint:
    """The user's own gets the torchrun on their PATH, if there is one."""
    on_path = shutil.which("torchrun", path=environ.get("PATH")) if entry.target else None
    torchrun = [on_path] if on_path else own_program("torchrun", "torch.distributed.run")
    return EntryPoint(
        script=entry.target or str(BUNDLED_ENTRY),
        args=tuple(args),
        is_bundled=not entry.target,
        is_module=bool(entry.module),
        torchrun=tuple(torchrun),
    )


def torchrun_command(entry_point: EntryPoint, topology: Topology, run_id: str) -> list[str]:
    """For remote nodes it is node 0's, with placeholders for what only that node will know."""
    rendezvous = topology.rendezvous
    address = rendezvous.address.strip("[]") or "NODE0"
    if ":" in address:
        address = f"[{address}]"
    # Underscores, as in the wrapper: torchrun before 2.0 knows no other spelling.
    options = [
        f"--nnodes={topology.nnodes}",
        f"--nproc_per_node={topology.devices.per_node or 'gpu'}",
        f"--node_rank={topology.node_rank}",
        f"--rdzv_id={run_id}",
        f"--rdzv_backend={rendezvous.backend}",
        f"--rdzv_endpoint={address}:{rendezvous.port}",
    ]
    conf = []
    if rendezvous.backend == "c10d":
        # Left to itself, c10d compares host names, and no node hosts the store if the endpoint is an alias.
        conf.append(f"is_host={int(topology.node_rank == 0)}")
    if topology.nnodes > 1:
        # A c10d node that comes before node 0 waits for the store as for a read.
        timeouts = ("join_timeout", "read_timeout") if rendezvous.backend == "c10d" else ("timeout",)
        conf += [f"{name}={math.ceil(rendezvous.timeout_s)}" for name in timeouts]
    if conf:
        options.append(f"--rdzv_conf={','.join(conf)}")
    if entry_point.is_module:
        options.append("--module")
    # `--` keeps torchrun from reading the script's options as its own. It expands $ in what follows.
    script = [word.replace("$", "$$") for word in (entry_point.script, *entry_point.args)]
    return [*entry_point.torchrun, *options, "--", *script]


def launch_variables(
    settings: Settings, paths: RunPaths, topology: Topology, environ: Mapping[str, str]
) -> dict[str, str]:
    """What torchrun gets on top of the user's environment. Remote nodes add their own tuning."""
    paths = paths.absolute()
    variables = {
        "FMLAUNCH_RUN_ID": paths.run_id,
        "FMLAUNCH_CHECKPOINT_DIR": str(paths.checkpoints),
        "FMLAUNCH_LOG_DIR": str(paths.logs),
        "FMLAUNCH_TENSORBOARD_DIR": str(paths.tensorboard),
        "FMLAUNCH_DEVICE": topology.devices.kind,
    }
    if not settings.bundled:  # Also for `auto`, or a run that a job launches would inherit that job's value.
        variables["FMLAUNCH_RESUME"] = settings.text("resume") or "auto"
    if topology.is_remote:
        return variables
    # The user's own values win, and are repeated so that the printed command is complete.
    for name, value in _tuning(topology, settings.bundled, environ).items():
        variables[name] = environ.get(name, value)
    threads = variables["OMP_NUM_THREADS"]
    is_from_pbs = "PBS_JOBID" in environ and threads == environ.get("NCPUS") and threads.isdigit()
    if is_from_pbs and int(threads) * topology.nproc_per_node > usable_threads():
        # PBS sets it to the cores of the whole node, and not of one rank.
        variables["OMP_NUM_THREADS"] = str(max(1, min(int(threads), usable_cores()) // topology.nproc_per_node))
    if settings.machines.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif "CUDA_VISIBLE_DEVICES" in environ:
        variables["CUDA_VISIBLE_DEVICES"] = environ["CUDA_VISIBLE_DEVICES"]
    return variables


def _tuning(topology: Topology, bundled: bool, environ: Mapping[str, str]) -> dict[str, str]:
    tuning = {"OMP_NUM_THREADS": str(max(1, usable_cores() // topology.nproc_per_node))}
    if topology.rendezvous.address == LOOPBACK:
        tuning["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    if topology.devices.mixed:
        tuning["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As NVML numbers them.
    if bundled and topology.devices.kind == "cpu":
        tuning |= KEEP_FREED_MEMORY
    elif bundled and "PYTORCH_ALLOC_CONF" not in environ:
        tuning["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return tuning


def quote(word: object) -> str:
    """One shell word, on one line: a line break in a job script could begin a directive."""
    text = str(word)
    if text.isprintable():
        return shlex.quote(text)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def shell_line(command: Iterable[object], env: Mapping[str, str] | None = None) -> str:
    """A command with its variables, ready to paste into bash."""
    assignments = [f"{name}={quote(value)}" for name, value in (env or {}).items()]
    return " ".join([*assignments, *map(quote, command)])


def command_for(verb: str, paths: RunPaths, *more: str) -> str:
    """The fmlaunch command that a message suggests for a run."""
    words = ["fmlaunch", verb, paths.run_id]
    if os.path.abspath(paths.work_dir) != os.path.abspath("data"):
        words += ["--work_dir", paths.work_dir]
    return shell_line([*words, *more])
