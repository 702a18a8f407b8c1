"""Making sure, on the node itself, that it can reach node 0 and be reached."""

import os
import socket
import time
from dataclasses import replace

from launcher.errors import InputError, LaunchError
from launcher.hardware import network
from launcher.launch.command import torchrun_command
from launcher.launch.plan import LaunchPlan

# A pod's name enters the cluster's DNS some time after the pod starts.
POD_DNS_WAIT_S = 300


def with_endpoint(plan: LaunchPlan, **endpoint: str | int) -> LaunchPlan:
    settings = plan.settings.derive("chosen on the node", **endpoint)
    return replace(plan, settings=settings, command=torchrun_command(settings, os.environ, plan.entry_args))


def check_port(plan: LaunchPlan) -> None:
    port = plan.settings.launch.master_port
    if plan.node_rank == 0 and port and plan.settings.chosen("master_port") and not network.port_is_free(port):
        raise InputError(f"master_port {port} is in use on {socket.gethostname()}; choose another, or leave it out.")


def settle_addresses(plan: LaunchPlan) -> LaunchPlan:
    check_port(plan)
    if plan.nnodes == 1:
        return plan
    host, name = socket.gethostname(), plan.settings.launch.master_addr.strip("[]")
    deadline = time.monotonic() + POD_DNS_WAIT_S * ("KUBERNETES_SERVICE_HOST" in os.environ)
    while not (master := network.resolve(name)) and time.monotonic() < deadline:
        time.sleep(1)
    # Slurm's node names need not be in DNS. The job's script runs srun on node 0, whose address it passes on.
    if not master and plan.settings.launch.scheduler == "slurm" and not plan.settings.chosen("master_addr"):
        master = os.environ.get("SLURM_LAUNCH_NODE_IPADDR")
        plan = with_endpoint(plan, master_addr=master or name)
    if not master:
        raise InputError(f"{host} cannot resolve {name}, the name of node 0.", "Pass its address as --master_addr.")
    own = network.resolve(host)
    if (own and not network.is_loopback(own)) or "GLOO_SOCKET_IFNAME" in os.environ | plan.env:
        return plan
    # gloo would advertise what the host's own name resolves to, such as Debian's 127.0.1.1.
    peers = [master, *map(network.resolve, plan.allocation.hosts[:2] if plan.allocation else [])]
    if interface := _interface_towards([peer for peer in peers if peer], plan.node_rank == 0 and master == own):
        return replace(plan, env=plan.env | {"GLOO_SOCKET_IFNAME": interface})
    return plan


def _interface_towards(peers: list[str], knows_only_itself: bool) -> str | None:
    interfaces = network.outward_interfaces()
    for peer in peers:
        if not network.is_loopback(peer) and (address := network.route_to(peer)) in interfaces:
            return interfaces[str(address)]
    # Otherwise all nodes are on this machine, unless this is node 0 and its own name is the only one it has.
    if not knows_only_itself or len(peers) > 1 or peers == [network.LOOPBACK] or not interfaces:
        return None
    if len(set(interfaces.values())) > 1:
        raise LaunchError(
            f"{socket.gethostname()} resolves to {peers[0]}, which other nodes cannot reach.",
            f"Set GLOO_SOCKET_IFNAME to one of {', '.join(sorted(set(interfaces.values())))}, or mend /etc/hosts.",
        )
    return next(iter(interfaces.values()))
