"""Chooses the address at which other nodes reach this one, where nobody has declared it.

`discovery` calls it. It sends no packet.
"""

import contextlib
import ipaddress
import logging
import socket
from pathlib import Path

import psutil

from tensorway.core.errors import InputError
from tensorway.core.system.address import LOOPBACK, Address, family_of, is_loopback, resolve
from tensorway.nodeagent.config import AgentConfig

log = logging.getLogger(__name__)


def own_address(config: AgentConfig, spans_machines: bool) -> str:
    """The address from which the coordinator is reached, unless only this machine could use it.

    `spans_machines` says that the coordinator listens beyond loopback. An agent beside it often
    reaches it over loopback all the same, since Debian gives a host's own name 127.0.1.1.
    """
    address = _address_towards(config.coordinator)
    may_listen = config.access.token or config.access.insecure
    if is_loopback(address) and spans_machines and may_listen and (main := _main_address()):
        log.info("other nodes will reach this one at %s: pass --address to choose another", main)
        return main
    return address


def warn_if_loopback(address: str, network: str) -> None:
    # A name that does not resolve is reported by the worker that listens on it.
    with contextlib.suppress(InputError):
        if all(map(is_loopback, resolve(address))):
            log.warning(
                "no other machine can reach this node on network %r, because %s is loopback here: "
                "pass --address, or give its IP address in the cluster file",
                network,
                address,
            )


def _address_towards(coordinator: Address) -> str:
    if is_loopback(coordinator.host):
        return LOOPBACK
    try:
        candidates = resolve(coordinator.host)
    except InputError as error:
        raise InputError(f"cannot tell this node's address ({error}): pass --address") from None
    for ip in candidates:
        # Connecting a datagram socket sends nothing; it only picks the route, if there is one.
        with contextlib.suppress(OSError), socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
            probe.connect((ip, coordinator.port))
            return probe.getsockname()[0]
    raise InputError(f"cannot tell this node's address (no route to {coordinator}): pass --address")


def _main_address() -> str | None:
    """An address of the interface that has the default route, or else of any that is up."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    defaults = {route[0] for route in routes if int(route[7], 16) == 0}  # Column 7 is the mask.
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = [
        (name, ipaddress.ip_address(each.address))
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if name in up and each.family in (socket.AF_INET, socket.AF_INET6)
    ]
    usable = [(name, ip) for name, ip in found if not (ip.is_loopback or ip.is_link_local)]
    usable.sort(key=lambda each: (each[0] not in defaults, each[1].version))
    return str(usable[0][1]) if usable else None
