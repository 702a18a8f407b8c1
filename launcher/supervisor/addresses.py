"""Making sure, on the node itself, that it can reach node 0 and be reached."""

import os
import socket
import time
from dataclasses import replace

from launcher.errors import InputError, LaunchError
from launcher.hardware import network
from launcher.launch.checks import check_port
from launcher.launch.plan import LaunchPlan

# A pod's name enters the cluster's DNS some time after the pod starts.
POD_DNS_WAIT_S = 300


def settle_addresses(plan: LaunchPlan) -> LaunchPlan:
    """The plan, with an address and an interface that work from here. Raises LaunchError if there are none."""
    topology = plan.topology
    check_port(topology)
    if topology.nnodes == 1:
        return plan
    host, name = socket.gethostname(), topology.rendezvous.address.strip("[]")
    master = _resolve_patiently(name)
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


def _resolve_patiently(name: str) -> str | None:
    patience = POD_DNS_WAIT_S if "KUBERNETES_SERVICE_HOST" in os.environ else 0
    deadline = time.monotonic() + patience
    while True:
        address = network.resolve(name)
        if address or time.monotonic() >= deadline:
            return address
        time.sleep(1)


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
