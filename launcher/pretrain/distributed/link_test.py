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
from launcher.config.job import TrainJob
from launcher.pretrain.distributed.context import World, choose_device, join_world
from launcher.pretrain.entry import reporting_errors
from launcher.storage import Json, write_json

REPEATS = 5


def all_reduce_rate(world: World, group: dist.ProcessGroup | None = None) -> float | None:
    """Bus bandwidth in bytes a second, as nccl-tests defines it. None if the sum is wrong."""
    ranks = dist.get_world_size(group)
    tensor = torch.ones(2**26 if world.on_gpu else 2**22, device=world.device)
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        world.read(tensor[0])
        times.append(time.perf_counter() - began)
        if not torch.equal(tensor, torch.full_like(tensor, ranks)):
            return None
        world.read(tensor.fill_(1)[0])
        progress.report()
    return tensor.nbytes / min(times) * 2 * (ranks - 1) / ranks


def neighbour_rates(world: World, per_node: int) -> list[float | None]:
    """Each node with the one before and the one after it. A node with a bad link is slow with both."""
    nodes, rates = world.size // per_node, []
    for offset in (0, 1) if nodes > 2 else ():
        order = [(node + offset) % nodes for node in range(nodes)]
        sets = [order[at : at + 2 + (at + 3 == nodes)] for at in range(0, nodes - 1, 2)]
        group, _ = dist.new_subgroups_by_enumeration(
            [sorted(n * per_node + r for n in one for r in range(per_node)) for one in sets]
        )
        rates.append(all_reduce_rate(world, group))
    return rates


def describe_rank(world: World) -> Json:
    return {
        "rank": world.rank,
        "host": socket.gethostname(),
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if world.on_gpu else "CPU",
        "on_gpu": world.on_gpu,
        "shared_memory": shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "locked_memory": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "infiniband": any(Path("/sys/class/infiniband").glob("*")),
        "sees_run": os.path.exists(os.path.join(os.environ["FMLAUNCH_LOG_DIR"], "run.json")),
    }


def test_links() -> None:
    progress.report(phase=progress.STARTING)
    world = join_world(TrainJob.from_values({}), choose_device())
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    own = describe_rank(world) | {"rate": all_reduce_rate(world), "neighbours": neighbour_rates(world, per_node)}
    ranks = world.gather(own)
    if world.is_main:
        write_json(Path(os.environ["FMLAUNCH_LOG_DIR"], "doctor.json"), {"ranks": ranks})
    dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(reporting_errors(test_links))
