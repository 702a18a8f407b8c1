"""Keeping a rank on the cores next to its GPU. Its host memory then lies there too, for offload and for saves."""

import contextlib
import os
from pathlib import Path

import torch

from launcher.pretrain.distributed.context import DistributedContext

PCI_DEVICES = Path("/sys/bus/pci/devices")


def bind_near_gpu(context: DistributedContext) -> None:
    """Call it once the data is prepared, which takes all of a node's cores, and before memory is pinned."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not context.on_gpu or local_ranks == 1:
        return
    addresses = [
        f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"  # type: ignore[attr-defined]
        for gpu in map(torch.cuda.get_device_properties, range(local_ranks))
    ]
    cores = cores_for(context.local_rank, addresses, os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # It may have ended.
            os.sched_setaffinity(int(thread), cores)


def cores_for(local_rank: int, addresses: list[str], allowed: set[int]) -> set[int]:
    """All that are `allowed`, where those near its GPU would be less than the rank's share of them."""
    near = [_cores_near(address) & allowed for address in addresses]
    own = near[local_rank]
    return own if own and len(own) // near.count(own) >= len(allowed) // len(addresses) else allowed


def _cores_near(address: str) -> set[int]:
    try:
        mask = int((PCI_DEVICES / address / "local_cpus").read_text().replace(",", ""), 16)
    except (OSError, ValueError):
        return set()
    return {core for core in range(mask.bit_length()) if mask >> core & 1}
