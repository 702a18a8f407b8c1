"""Ports, names and interfaces. Nothing here sends a packet, though a name may be looked up."""

import contextlib
import socket
import sys

import psutil

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def port_is_free(port: int) -> bool:
    # torch's store binds every address, with SO_REUSEADDR.
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def resolve(host: str) -> str | None:
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return None
    return min(addresses, key=lambda address: ":" in address)


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def route_to(address: str) -> str | None:
    """This machine's address as `address` would see it."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # Connecting a datagram socket only asks the routing table.
        return str(probe.getsockname()[0])
    return None


def outward_interfaces() -> dict[str, str]:
    """Interface by address, for those that could reach another machine."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in up and not name.startswith(("lo", "docker", "virbr", "br-", "veth"))
        if address.family in (socket.AF_INET, socket.AF_INET6) and not address.address.startswith("fe80")
    }
