"""The torchrun command, its variables, and how both are quoted for a shell."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from launcher.config.locate import PACKAGE
from launcher.config.settings import Settings
from launcher.hardware.gpus import Detection
from launcher.hardware.network import LOOPBACK, LOOPBACK_INTERFACE
from launcher.runs.paths import RunPaths

BUNDLED_ENTRY = PACKAGE / "pretrain" / "__main__.py"
# glibc returns each large block to the system when it is freed, and the next update pays to fault it in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)} | {
    # Its caches of small blocks pin the gaps between large ones, which then cannot be reused.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
}


def own_program(name: str, module: str) -> list[str]:
    """A program of fmlaunch's own environment, whether or not that is activated."""
    path = Path(sys.executable).with_name(name)
    return [str(path)] if os.access(path, os.X_OK) else [sys.executable, "-m", module]


def torchrun_command(settings: Settings, environ: Mapping[str, str], entry_args: Iterable[str]) -> list[str]:
    launch = settings.launch
    on_path = None if settings.bundled else shutil.which("torchrun", path=environ.get("PATH"))
    address = launch.master_addr.strip("[]")
    # Underscores, as in the wrapper: torchrun before 2.0 knows no other spelling.
    options = [
        f"--nnodes={launch.nnodes}",
        f"--nproc_per_node={launch.n_gpus}",
        f"--node_rank={launch.node_rank}",
        f"--rdzv_id={settings.train.model_unique}",
        f"--rdzv_backend={launch.rdzv_backend}",
        f"--rdzv_endpoint={f'[{address}]' if ':' in address else address}:{launch.master_port}",
    ]
    if launch.rdzv_backend == "c10d":
        # Left to itself, c10d compares host names, and no node hosts the store if the endpoint is an alias.
        options.append(f"--rdzv_conf=is_host={int(launch.node_rank == 0)}")
    # `--` keeps torchrun from reading the script's options as its own. It expands $ in what follows.
    script = [word.replace("$", "$$") for word in (launch.entry or str(BUNDLED_ENTRY), *entry_args)]
    return [
        *([on_path] if on_path else own_program("torchrun", "torch.distributed.run")),
        *options,
        "--",
        *script,
    ]


def run_variables(settings: Settings, paths: RunPaths) -> dict[str, str]:
    paths = paths.absolute()
    return {
        "FMLAUNCH_RUN_ID": paths.run_id,
        "FMLAUNCH_CHECKPOINT_DIR": str(paths.checkpoints),
        "FMLAUNCH_LOG_DIR": str(paths.logs),
        "FMLAUNCH_TENSORBOARD_DIR": str(paths.tensorboard),
        "FMLAUNCH_DEVICE": settings.launch.device,
    }


def node_variables(settings: Settings, detection: Detection, cores: int, environ: Mapping[str, str]) -> dict[str, str]:
    launch = settings.launch
    tuning = {"OMP_NUM_THREADS": str(max(1, cores // (launch.n_gpus or 1)))}
    if launch.master_addr == LOOPBACK:
        tuning["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    if detection.mixed:
        tuning["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if settings.bundled and launch.device == "cpu":
        tuning |= KEEP_FREED_MEMORY
    elif settings.bundled and "PYTORCH_ALLOC_CONF" not in environ:
        tuning["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    # The user's own values win, and are repeated so that the printed command is complete.
    variables = {name: environ.get(name, value) for name, value in tuning.items()}
    if launch.device == "cpu" and settings.chosen("device"):
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif "CUDA_VISIBLE_DEVICES" in environ:
        variables["CUDA_VISIBLE_DEVICES"] = environ["CUDA_VISIBLE_DEVICES"]
    return variables


def quote(word: object) -> str:
    """One shell word, on one line: a line break in a job script could begin a directive."""
    text = str(word)
    if text.isprintable():
        return shlex.quote(text)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def shell_line(command: Iterable[object], env: Mapping[str, str] | None = None) -> str:
    return " ".join([*(f"{name}={quote(value)}" for name, value in (env or {}).items()), *map(quote, command)])
