"""This host's processor, and the cores and memory that this process may use, which in a job are not the machine's."""

import contextlib
import ctypes
import math
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
M_MMAP_THRESHOLD = -3
LARGE_ALLOCATION = 2**18


def describe_processor(*fields: str) -> str:
    """The architecture, and the values of those lines of /proc/cpuinfo that begin with one of `fields`."""
    words = [platform.machine()]
    with contextlib.suppress(OSError):
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        words += [line.partition(": ")[2] for line in first_core if line.startswith(fields)]
    return " ".join(words)


def usable_threads() -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity() or []) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    quotas = [words for words in _limits("cpu.max") if words[0] != "max"]
    old_style = zip(_limits("cpu.cfs_quota_us", "cpu"), _limits("cpu.cfs_period_us", "cpu"), strict=False)
    quotas += [quota + period for quota, period in old_style if quota != ["-1"]]
    return min([allowed or 1, *(math.ceil(int(quota) / int(period)) for quota, period in quotas)])


def usable_cores() -> int:
    """Physical cores: a second thread on a core slows matrix products down."""
    threads = usable_threads()
    if threads <= 2:
        return threads
    return min(threads, psutil.cpu_count(logical=False) or threads)


def usable_memory() -> int:
    limits = [*_limits("memory.max"), *_limits("memory.limit_in_bytes", "memory")]
    return min([psutil.virtual_memory().total, *(int(words[0]) for words in limits if words[0] != "max")])


def map_large_allocations() -> None:
    """From now on, each goes back to the system when it is freed.

    glibc otherwise puts up to 32 MiB on its heap, where small blocks that stay can keep the gaps from being used again.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_MMAP_THRESHOLD, LARGE_ALLOCATION)


def _limits(name: str, controller: str = "") -> Iterator[list[str]]:
    """The file's words in this process's control group and in each above it."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                for folder in [Path(group), *Path(group).parents]:
                    with contextlib.suppress(OSError):
                        yield (CGROUPS / controller / folder.relative_to("/") / name).read_text().split()
