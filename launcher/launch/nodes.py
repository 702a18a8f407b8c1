"""How many nodes there are, which one this is, and where they meet."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from launcher.config.settings import Settings
from launcher.errors import InputError, shorten
from launcher.hardware.network import LOOPBACK, free_port
from launcher.launch.allocation import Allocation
from launcher.launch.capabilities import Capabilities
from launcher.launch.findings import Findings
from launcher.launch.hostlist import read_hosts

# A name, an IPv4 address, or an IPv6 address with or without brackets.
ADDRESS = r"[\w.%-]+|\[?[\da-fA-F]*:[\da-fA-F:.]*:[\w.%]*\]?"
# Below Linux's ephemeral range, so that no outgoing connection holds the port by chance.
DERIVED_PORTS = range(20000, 30000)


@dataclass(frozen=True)
class Nodes:
    count: int
    is_remote: bool
    """Whether they have yet to be started, on machines whose hardware is unknown here."""
    node_rank: int = 0
    master_addr: str = ""
    """Empty where only the remote nodes will know it."""
    master_port: int | None = None
    """None if it is to follow from the run's ID."""
    allocation: Allocation | None = None
    """The job that this process runs in."""
    hosts: Mapping[str, int | None] = field(default_factory=dict)
    """The machines that the user named, each with its slots. Any beyond `count` are spares."""

    @property
    def shared_job(self) -> str:
        """A name for the launch that all of its nodes know, if each of them plans it for itself."""
        if self.allocation and self.allocation.job_id:
            return self.allocation.job_id
        return self.master_addr if self.count > 1 and not self.is_remote else ""


def nodes_to_request(settings: Settings, capabilities: Capabilities, findings: Findings) -> Nodes:
    """For nodes that a scheduler will start: only their number is known here."""
    given = settings.machines
    if given.node_rank is not None:
        raise InputError(f"{settings.describe('node_rank')} is for nodes started by hand.", "Leave it out.")
    hosts: dict[str, int | None] = {}
    if capabilities.takes_hosts:
        hosts, warnings = read_hosts(settings.scheduler.hosts)
        findings.warn(*warnings)
        if not hosts:
            raise InputError(
                f"--scheduler {settings.scheduler.name} needs hosts.", "Pass --hosts g[01-04], or a hostfile."
            )
        if (given.nnodes or 0) > len(hosts):
            raise InputError(f"{settings.describe('nnodes')} is more than the {len(hosts)} hosts.", "Name more hosts.")
    count = given.nnodes or len(hosts) or 1
    if not given.nnodes:
        findings.derive("hosts" if hosts else "one node", nnodes=count)
    return Nodes(count, is_remote=True, master_addr=given.master_addr, master_port=given.master_port, hosts=hosts)


def running_nodes(settings: Settings, allocation: Allocation | None, findings: Findings) -> Nodes:
    """For a node that is running now: flags first, then the scheduler's environment."""
    given = settings.machines
    count, node_rank, address, port = given.nnodes, given.node_rank, given.master_addr, given.master_port
    if allocation and count != 1:
        reason = f"{allocation.scheduler} environment"
        if count is None:
            count = allocation.nnodes
            findings.derive(reason, nnodes=count)
        elif count != allocation.nnodes and node_rank is None:
            message = f"{settings.describe('nnodes')} differs from the job's {allocation.nnodes} nodes."
            findings.block(InputError(message, "Leave it out, or submit a new job with --scheduler."))
        if node_rank is None and allocation.node_rank is not None:
            node_rank = allocation.node_rank
            findings.derive(reason, node_rank=node_rank)
        if not address and allocation.nnodes > 1:
            address = allocation.master_addr
            findings.derive(reason, master_addr=address)
        if port is None and allocation.master_port is not None:
            port = allocation.master_port
            findings.derive(reason, master_port=port)

    if count is None:
        count = 1
        findings.derive("one node", nnodes=count)
    if count == 1 and port is None:
        port = free_port()
        findings.derive("a free port", master_port=port)

    reason, missing = "one node" if count == 1 else "not given", []
    if node_rank is None:
        node_rank = 0
        missing.append("--node_rank")
        findings.derive(reason, node_rank=node_rank)
    if not address:
        address = LOOPBACK
        missing.append("--master_addr")
        findings.derive(reason, master_addr=address)
    if missing and count > 1:
        message = f"nnodes {count} needs {' and '.join(missing)} on each node."
        findings.block(InputError(message, "Or let fmlaunch start the nodes: --scheduler ssh or slurm."))
    if node_rank >= count:
        raise InputError(f"node_rank {node_rank} must be below nnodes {count}.", "Ranks count from 0.")

    # In a batch script or under salloc, this process has to start the others itself.
    fans_out = bool(allocation and allocation.needs_srun) and count > 1 and given.node_rank is None
    return Nodes(
        count,
        is_remote=fans_out,
        node_rank=node_rank,
        master_addr=address,
        master_port=port,
        allocation=allocation,
    )


def check_master_addr(address: str) -> None:
    if address and not re.fullmatch(ADDRESS, address):
        raise InputError(f"master_addr cannot be {shorten(address)}.", "Give a name or an address, with no port.")


def port_of_run(run_id: str) -> int:
    """Nodes that cannot ask each other yet get the same port from the run's ID."""
    return DERIVED_PORTS[zlib.crc32(os.fsencode(run_id)) % len(DERIVED_PORTS)]
