"""How quickly this machine multiplies matrices. It is timed once and kept, so that all runs on it choose alike."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from launcher import formats
from launcher.config.training import MatmulLibrary
from launcher.hardware.host import describe_processor
from launcher.pretrain.model.onednn import has_onednn, onednn_linear, onednn_weight_grad
from launcher.storage import RecordFile, digest, temporary_beside

ROUNDS = 6
ONEDNN_MUST_LEAD_BY = 1.05
INSTRUCTION_LIMITS = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")


class MachineTiming(RecordFile):
    FORMAT = formats.MACHINE_TIMING

    machine: str
    flops_per_s: dict[MatmulLibrary, float]
    """Of a whole GPU, or of one thread of a CPU."""

    def best_rate(self, device: torch.device) -> float:
        """Of this rank, with all its threads."""
        return max(self.flops_per_s.values()) * (1 if device.type == "cuda" else torch.get_num_threads())

    @property
    def quickest_library(self) -> MatmulLibrary:
        leads = self.flops_per_s.get("onednn", 0) > ONEDNN_MUST_LEAD_BY * self.flops_per_s["torch"]
        return "onednn" if leads else "torch"


def machine_timing(device: torch.device, cache_dir: str) -> MachineTiming:
    """From the user's cache, or where that cannot be written from `cache_dir`. The first call makes it."""
    machine = describe_machine(device)
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fmlaunch")
    paths = [folder / "machines" / f"{digest(machine, 16)}.json" for folder in (user_cache, Path(cache_dir))]
    kept = next(filter(None, map(MachineTiming.peek, paths)), None)
    if kept:
        return kept
    timing = MachineTiming(machine=machine, flops_per_s=_time_alone(device))
    return next(filter(None, (_keep(timing, path) for path in paths)), timing)


def describe_machine(device: torch.device) -> str:
    """All that a timing depends on. Nodes of one kind that share a home folder share their timing."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}; torch {torch.__version__}"
    limits = [f"{name}={os.environ[name]}" for name in INSTRUCTION_LIMITS if name in os.environ]
    instructions = " ".join([torch.backends.cpu.get_cpu_capability(), *limits])
    return f"{describe_processor('model', 'cpu family')}; {instructions}; torch {torch.__version__}"


def _time_alone(device: torch.device) -> dict[MatmulLibrary, float]:
    """A timing is kept for good, so a busy moment must not spoil it: a CPU is timed by one thread's own clock."""
    if device.type == "cuda":
        return _time_products(device, time.perf_counter)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _time_products(device, time.thread_time)
    finally:
        torch.set_num_threads(threads)


def _time_products(device: torch.device, clock: Callable[[], float]) -> dict[MatmulLibrary, float]:
    """Each library's best rate, in FLOP/s, over the three products of a linear layer's two passes."""
    tokens, width, dtype = (8192, 4096, torch.float16) if device.type == "cuda" else (1024, 512, torch.float32)
    generator = torch.Generator(device).manual_seed(0)
    inputs, weight = (
        torch.randn(rows, width, generator=generator, device=device, dtype=dtype) for rows in (tokens, width)
    )
    libraries: dict[MatmulLibrary, Callable[[], tuple[Tensor, ...]]] = {
        "torch": lambda: (inputs @ weight.T, inputs @ weight, inputs.T @ inputs.clone())
    }
    if device.type == "cpu" and has_onednn():
        libraries["onednn"] = lambda: (
            onednn_linear(inputs, weight),
            onednn_linear(inputs, weight.T),
            onednn_weight_grad(inputs, inputs.clone()),
        )
    rates = dict.fromkeys(libraries, 0.0)
    for _ in range(ROUNDS):  # In turn, so that a noisy moment hits them alike.
        for name, products in libraries.items():
            began = clock()
            products()[-1][0, 0].item()  # Reading a number waits for the GPU.
            rates[name] = max(rates[name], 6 * tokens * width**2 / max(clock() - began, 1e-6))
    return rates


def _keep(timing: MachineTiming, path: Path) -> MachineTiming | None:
    """Returns what the file then holds: of two runs that time at once, the first wins."""
    temporary = temporary_beside(path)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        timing.post(temporary)
        os.link(temporary, path)
    if not MachineTiming.peek(path):  # It is damaged, or the file system has no links.
        timing.post(path)
    with contextlib.suppress(OSError):
        temporary.unlink()
    return MachineTiming.peek(path)
