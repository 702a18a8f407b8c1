"""How quickly this machine multiplies matrices. It is timed once and kept, so that all runs on it choose alike."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from launcher import formats
from launcher.config.training import MatmulLibrary
from launcher.hardware.host import describe_processor
from launcher.pretrain.model.matmul import linear, weight_grad
from launcher.pretrain.model.onednn import has_onednn
from launcher.storage import RecordFile, digest, temporary_beside

ROUNDS = 6
# Tokens, and the widths in and out. A CPU's are those of a small model: of its attention, its MLP and its head.
GPU_LAYERS = [(8192, 4096, 4096)]
CPU_LAYERS = [(2048, 256, 256), (2048, 256, 704), (256, 256, 16384)]
ONEDNN_MUST_LEAD_BY = 1.05
"""Real steps with it are that much slower, against the others, than the timing shows."""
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
        rates = self.flops_per_s
        return max(rates, key=lambda library: rates[library] / (ONEDNN_MUST_LEAD_BY if library == "onednn" else 1))


def machine_timing(device: torch.device, cache_dir: str, with_native: bool = False) -> MachineTiming:
    """From the user's cache, or where that cannot be written from `cache_dir`. The first call makes it.

    The timing that has our own product is a file of its own, so that no file ever changes.
    """
    machine = describe_machine(device) + ("; with native" if with_native else "")
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fmlaunch")
    paths = [folder / "machines" / f"{digest(machine, 16)}.json" for folder in (user_cache, Path(cache_dir))]
    kept = next(filter(None, map(MachineTiming.peek, paths)), None)
    if kept:
        return kept
    is_there: dict[MatmulLibrary, bool] = {
        "torch": True,
        "onednn": device.type == "cpu" and has_onednn(),
        "native": with_native,
    }
    libraries = [library for library in is_there if is_there[library]]
    timing = MachineTiming(machine=machine, flops_per_s=_time_alone(device, libraries))
    return next(filter(None, (_keep(timing, path) for path in paths)), timing)


def describe_machine(device: torch.device) -> str:
    """All that a timing depends on. Nodes of one kind that share a home folder share their timing."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}; torch {torch.__version__}"
    limits = [f"{name}={os.environ[name]}" for name in INSTRUCTION_LIMITS if name in os.environ]
    instructions = " ".join([torch.backends.cpu.get_cpu_capability(), *limits])
    return f"{describe_processor('model', 'cpu family')}; {instructions}; torch {torch.__version__}"


def _time_alone(device: torch.device, libraries: list[MatmulLibrary]) -> dict[MatmulLibrary, float]:
    """A timing is kept for good, so a busy moment must not spoil it: a CPU is timed by one thread's own clock."""
    if device.type == "cuda":
        return _time_products(device, libraries, time.perf_counter)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _time_products(device, libraries, time.thread_time)
    finally:
        torch.set_num_threads(threads)


def _time_products(
    device: torch.device, libraries: list[MatmulLibrary], clock: Callable[[], float]
) -> dict[MatmulLibrary, float]:
    """Each library's best rate, in FLOP/s, over the three products of some linear layers' two passes."""
    sizes, dtype = (GPU_LAYERS, torch.float16) if device.type == "cuda" else (CPU_LAYERS, torch.float32)
    random = functools.partial(
        torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype
    )
    layers = [(random(tokens, width), random(out, width), random(tokens, out)) for tokens, width, out in sizes]
    flops = 6 * sum(map(math.prod, sizes))
    rates = dict.fromkeys(libraries, 0.0)
    for _ in range(ROUNDS):  # In turn, so that a noisy moment hits them alike.
        for library in libraries:
            began = clock()
            for inputs, weight, grad_output in layers:
                linear(library, inputs, weight)
                linear(library, grad_output, weight.T)
                weight_grad(library, grad_output, inputs).contiguous()[0, 0].item()  # Reading waits for the GPU.
            rates[library] = max(rates[library], flops / max(clock() - began, 1e-6))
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
