"""Making sure, on the node itself, that it can reach node 0 and be reached."""

import os
import socket
import time
from dataclasses import replace

from launcher.errors import EXIT_NO_LEADER, InputError, LaunchError
from launcher.hardware import network
from launcher.launch.checks import check_port
from launcher.launch.plan import LaunchPlan
from launcher.runs.lease import node_lease
from launcher.runs.stop import StopMonitor

# A pod's name enters the cluster's DNS some time after the pod starts.
POD_DNS_WAIT_S = 300


class NoLeader(LaunchError):
    """Node 0 has not started, or has not come back. The scheduler is to start this node again."""

    exit_status = EXIT_NO_LEADER


def settle_addresses(plan: LaunchPlan, stop: StopMonitor) -> LaunchPlan:
    """The plan, with an address and an interface that work from here. Raises LaunchError if there are none."""
    topology = plan.topology
    check_port(topology)
    if topology.nnodes == 1:
        return plan
    host, name = socket.gethostname(), topology.rendezvous.address.strip("[]")
    master = _resolve_patiently(name, plan, stop)
    fallback_variable = plan.capabilities.node0_address_variable
    if not master and fallback_variable and not topology.rendezvous.address_is_given:
        master = os.environ.get(fallback_variable)
        plan = plan.meeting_at(address=master)
    if not master:
        raise InputError(f"{host} cannot resolve {name}, the name of node 0.", "Pass its address as --master_addr.")

    own = network.resolve(host)
    has_usable_name = own is not None and not network.is_loopback(own)
    if has_usable_name or "GLOO_SOCKET_IFNAME" in os.environ or "GLOO_SOCKET_IFNAME" in plan.env:
        return plan
    # gloo would advertise what the host's own name resolves to, such as Debian's 127.0.1.1.
    first_hosts = topology.nodes.allocation.hosts[:2] if topology.nodes.allocation else []
    peers = [master, *filter(None, map(network.resolve, first_hosts))]
    interface = _interface_towards(peers)
    # With no route to a peer, all nodes are on this machine; unless this is node 0, and knows no name but its own.
    if not interface and topology.node_rank == 0 and peers == [own] and own != network.LOOPBACK:
        interface = _only_interface(master)
    return replace(plan, env={**plan.env, "GLOO_SOCKET_IFNAME": interface}) if interface else plan


def _resolve_patiently(name: str, plan: LaunchPlan, stop: StopMonitor) -> str | None:
    """A Job's pods do not start together, and one that is pending has no name at all."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return network.resolve(name)
    deadline, has_leader = time.monotonic() + plan.recovery.start_timeout, False
    while not (address := network.resolve(name)) and time.monotonic() < deadline and not stop.poll():
        if not has_leader and node_lease(plan.paths.control, 0).holder(watch=False):
            has_leader = True
            deadline = min(deadline, time.monotonic() + POD_DNS_WAIT_S)
        time.sleep(2)
    if not (address or has_leader) and plan.capabilities.restarts_nodes:
        raise NoLeader("Node 0 has not started.", "This pod starts again.")
    return address


def _interface_towards(peers: list[str]) -> str | None:
    interfaces = network.outward_interfaces()
    for peer in peers:
        own_address = None if network.is_loopback(peer) else network.route_to(peer)
        if own_address and own_address in interfaces:
            return interfaces[own_address]
    return None


def _only_interface(own_address: str) -> str | None:
    names = sorted(set(network.outward_interfaces().values()))
    if len(names) > 1:
        raise LaunchError(
            f"{socket.gethostname()} resolves to {own_address}, which other nodes cannot reach.",
            f"Set GLOO_SOCKET_IFNAME to one of {', '.join(names)}, or mend /etc/hosts.",
        )
    return names[0] if names else None
