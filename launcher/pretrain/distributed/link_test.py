"""The script that `fmlaunch doctor` runs on every rank: a real all-reduce, and a look at each node."""

import sys

if __name__ == "__main__":
    del sys.path[0]  # This folder's modules must not shadow libraries of the same names.

import os
import resource
import shutil
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist

from launcher import progress
from launcher.config.training import ParallelSettings
from launcher.pretrain.distributed.context import DistributedContext, init_distributed
from launcher.pretrain.entry import reporting_errors
from launcher.runs.link_report import LINK_REPORT_NAME, LinkReport, RankReport

REPEATS = 5
GPU_ELEMENTS = 2**26
CPU_ELEMENTS = 2**22


def all_reduce_rate(context: DistributedContext, group: dist.ProcessGroup | None = None) -> float | None:
    """Bus bandwidth in bytes per second, as nccl-tests defines it. None if the sum is wrong."""
    ranks = dist.get_world_size(group)
    tensor = torch.ones(GPU_ELEMENTS if context.on_gpu else CPU_ELEMENTS, device=context.device)
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        context.to_host(tensor[:1])
        times.append(time.perf_counter() - began)
        if not torch.equal(tensor, torch.full_like(tensor, ranks)):
            return None
        tensor.fill_(1)
        context.to_host(tensor[:1])  # Or the next timing would include the filling.
        progress.report()
    return tensor.nbytes / min(times) * 2 * (ranks - 1) / ranks


def neighbouring_nodes(nodes: int, offset: int) -> list[list[int]]:
    """The ring of nodes, cut into pairs from node `offset` on. An odd one out joins the last pair."""
    ring = [(node + offset) % nodes for node in range(nodes)]
    pairs = [ring[start : start + 2] for start in range(0, nodes - 1, 2)]
    if nodes % 2:
        pairs[-1].append(ring[-1])
    return pairs


def neighbour_rates(context: DistributedContext, ranks_per_node: int) -> list[float | None]:
    """Each node with the one before and the one after it. A node with a bad link is slow with both."""
    nodes = context.world_size // ranks_per_node
    if nodes <= 2:
        return []
    rates = []
    for offset in (0, 1):
        ranks_by_group = [
            sorted(node * ranks_per_node + local_rank for node in pair for local_rank in range(ranks_per_node))
            for pair in neighbouring_nodes(nodes, offset)
        ]
        own_group, _ = dist.new_subgroups_by_enumeration(ranks_by_group)
        rates.append(all_reduce_rate(context, own_group))
    return rates


def test_links() -> None:
    """Rank 0 writes what all ranks found to the run's log folder."""
    progress.report(phase=progress.STARTING)
    context = init_distributed(ParallelSettings())
    log_dir = Path(os.environ["FMLAUNCH_LOG_DIR"])
    own_report = RankReport(
        rank=context.rank,
        host=socket.gethostname(),
        torch=str(torch.__version__),
        device=torch.cuda.get_device_name() if context.on_gpu else "CPU",
        on_gpu=context.on_gpu,
        shared_memory=shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        locked_memory=resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        infiniband=any(Path("/sys/class/infiniband").glob("*")),
        sees_run=os.path.exists(log_dir / "run.json"),
        rate=all_reduce_rate(context),
        neighbours=neighbour_rates(context, int(os.environ["LOCAL_WORLD_SIZE"])),
    )
    reports = context.all_gather(own_report)
    if context.is_main:
        LinkReport(ranks=reports).write(log_dir / LINK_REPORT_NAME)
    dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(reporting_errors(test_links))
