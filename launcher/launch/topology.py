"""The machines of a launch, as one frozen whole."""

from dataclasses import dataclass

from launcher.hardware.gpus import Gpu
from launcher.launch.devices import Devices
from launcher.launch.nodes import Nodes


@dataclass(frozen=True)
class Rendezvous:
    """Where torchrun's agents meet."""

    backend: str
    address: str
    port: int
    address_is_given: bool
    port_is_given: bool
    """What the user named is never replaced by something that would work better."""
    timeout_s: float
    """How long a node waits for the others."""


@dataclass(frozen=True)
class Topology:
    nodes: Nodes
    devices: Devices
    rendezvous: Rendezvous

    @property
    def is_remote(self) -> bool:
        return self.nodes.is_remote

    @property
    def nnodes(self) -> int:
        return self.nodes.count

    @property
    def node_rank(self) -> int:
        return self.nodes.node_rank

    @property
    def nproc_per_node(self) -> int:
        """1 where it is not known yet."""
        return self.devices.per_node or 1

    @property
    def world_size(self) -> int:
        return self.nnodes * self.nproc_per_node

    @property
    def used_gpus(self) -> tuple[Gpu, ...]:
        return self.devices.gpus[: self.nproc_per_node]

    @property
    def node_names(self) -> list[str]:
        """By node rank, for messages."""
        hosts = self.nodes.allocation.hosts if self.nodes.allocation else []
        return hosts if len(hosts) == self.nnodes else [f"node {rank}" for rank in range(self.nnodes)]

    def global_rank(self, local_rank: int) -> int:
        return ranks_of_node(self.node_rank, self.nproc_per_node)[local_rank]

    def local_rank(self, rank: int) -> int | None:
        """None for a rank of another node."""
        own = ranks_of_node(self.node_rank, self.nproc_per_node)
        return own.index(rank) if rank in own else None


def ranks_of_node(node_rank: int, nproc_per_node: int) -> range:
    return range(node_rank * nproc_per_node, (node_rank + 1) * nproc_per_node)
