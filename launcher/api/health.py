"""What `fmlaunch doctor` makes of its ranks' reports."""

import statistics
from collections.abc import Iterator

from launcher.runs.link_report import RankReport
from launcher.storage import Record
from launcher.strenum import StrEnum
from launcher.units import GIB, size

OPEN_FILES_WANTED = 4096
SLOW_LINK_SHARE = 0.5
HOSTS_SHOWN = 8


class CheckResult(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


class HealthCheck(Record):
    check: str
    result: CheckResult
    detail: str


def judge_ranks(ranks: list[RankReport]) -> Iterator[HealthCheck]:
    yield from _judge_nodes(ranks)
    yield from _judge_links(ranks)


def _check(
    name: str, unwell: list[RankReport], fault: str, fine: str, severity: CheckResult = CheckResult.WARNING
) -> HealthCheck:
    if not unwell:
        return HealthCheck(check=name, result=CheckResult.OK, detail=fine)
    hosts = list(dict.fromkeys(rank.host for rank in unwell))[:HOSTS_SHOWN]
    return HealthCheck(check=name, result=severity, detail=f"{', '.join(hosts)}: {fault}")


def _judge_nodes(ranks: list[RankReport]) -> Iterator[HealthCheck]:
    version, device = statistics.mode((rank.torch, rank.device) for rank in ranks)
    yield _check(
        "torch",
        [rank for rank in ranks if (rank.torch, rank.device) != (version, device)],
        fault=f"not torch {version} on {device}, as the others",
        fine=f"torch {version} on {device} works",
    )
    yield _check(
        "work folder",
        [rank for rank in ranks if not rank.sees_run],
        fault="it is not shared; choose another --work_dir",
        fine="all nodes see it",
        severity=CheckResult.FAILED,
    )
    # NCCL passes data between a node's ranks through /dev/shm, which Docker limits to 64 MiB.
    smallest = size(min(rank.shared_memory for rank in ranks))
    yield _check(
        "/dev/shm",
        [rank for rank in ranks if rank.on_gpu and rank.shared_memory < GIB],
        fault=f"only {smallest}; give the container --shm-size 8g",
        fine=smallest,
    )
    fewest = min(rank.open_files for rank in ranks)
    yield _check(
        "open files",
        [rank for rank in ranks if 0 <= rank.open_files < OPEN_FILES_WANTED],
        fault=f"only {fewest}; put `ulimit -n 65536` in --setup",
        fine=str(fewest),
    )
    yield _check(
        "locked memory",
        [rank for rank in ranks if rank.infiniband and 0 <= rank.locked_memory < GIB],
        fault="InfiniBand needs `ulimit -l unlimited`",
        fine="unlimited, or there is no InfiniBand",
    )


def _judge_links(ranks: list[RankReport]) -> Iterator[HealthCheck]:
    wrong = [rank for rank in ranks if None in (rank.rate, *rank.neighbours)]
    rate = min(rank.rate or 0 for rank in ranks)
    yield _check(
        "all-reduce",
        wrong,
        fault="the sum came out wrong; have it checked",
        fine=f"{len(ranks)} ranks, bus bandwidth {rate / 1e9:.2f} GB/s" if len(ranks) > 1 else "one rank, so no link",
        severity=CheckResult.FAILED,
    )
    if wrong or not ranks[0].neighbours:
        return
    best_rates = [max(rate or 0 for rate in rank.neighbours) for rank in ranks]
    yield _check(
        "links",
        [rank for rank, best in zip(ranks, best_rates, strict=True) if best < SLOW_LINK_SHARE * max(best_rates)],
        fault="slow with both neighbours; try --exclude",
        fine="no node stands out",
    )
