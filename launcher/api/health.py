"""What `fmlaunch doctor` makes of its ranks' reports."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from launcher.storage import Json
from launcher.units import GIB, size

OK, WARNING, FAILED = "ok", "warning", "failed"
OPEN_FILES_WANTED = 4096
SLOW_LINK_SHARE = 0.5


@dataclass(frozen=True)
class Finding:
    check: str
    result: str
    detail: str


def judge_ranks(ranks: list[Json]) -> Iterator[Finding]:
    def finding(check: str, unwell: list[Json], severity: str, fault: str, fine: str) -> Finding:
        hosts = ", ".join(list(dict.fromkeys(rank["host"] for rank in unwell))[:8])
        return Finding(check, severity, f"{hosts}: {fault}") if unwell else Finding(check, OK, fine)

    usual = statistics.mode((rank["torch"], rank["device"]) for rank in ranks)
    odd = [rank for rank in ranks if (rank["torch"], rank["device"]) != usual]
    running = f"torch {usual[0]} on {usual[1]}"
    yield finding("torch", odd, WARNING, f"not {running}, as the others", f"{running} works")
    blind = [rank for rank in ranks if not rank["sees_run"]]
    yield finding("work folder", blind, FAILED, "it is not shared; choose another --work_dir", "all nodes see it")
    # NCCL passes data between a node's ranks through /dev/shm, which Docker limits to 64 MiB.
    cramped = [rank for rank in ranks if rank["on_gpu"] and rank["shared_memory"] < GIB]
    smallest = size(min(rank["shared_memory"] for rank in ranks))
    yield finding("/dev/shm", cramped, WARNING, f"only {smallest}; give the container --shm-size 8g", smallest)
    few = [rank for rank in ranks if 0 <= rank["open_files"] < OPEN_FILES_WANTED]
    fewest = min(rank["open_files"] for rank in ranks)
    yield finding("open files", few, WARNING, f"only {fewest}; put `ulimit -n 65536` in --setup", str(fewest))
    unpinned = [rank for rank in ranks if rank["infiniband"] and 0 <= rank["locked_memory"] < GIB]
    fault = "InfiniBand needs `ulimit -l unlimited`"
    yield finding("locked memory", unpinned, WARNING, fault, "unlimited, or there is no InfiniBand")

    wrong = [rank for rank in ranks if None in (rank["rate"], *rank["neighbours"])]
    rate = min(rank["rate"] or 0 for rank in ranks)
    fine = f"{len(ranks)} ranks, bus bandwidth {rate / 1e9:.2f} GB/s" if len(ranks) > 1 else "one rank, so no link"
    yield finding("all-reduce", wrong, FAILED, "the sum came out wrong; have it checked", fine)
    if ranks[0]["neighbours"] and not wrong:
        best = max(max(rank["neighbours"]) for rank in ranks)
        slow = [rank for rank in ranks if max(rank["neighbours"]) < SLOW_LINK_SHARE * best]
        yield finding("links", slow, WARNING, "slow with both neighbours; try --exclude", "no node stands out")
