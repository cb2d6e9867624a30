"""Makes a connection leave by the NIC of the network that its plan names.

Linux picks a NIC from the destination alone. So of two NICs in one subnet, the first would carry
everything. The dialer and the listener ask here which address and NIC a socket should have.
"""

import contextlib
import ipaddress
import socket
from typing import NamedTuple

import psutil

from tensorway.core.cluster.topology import Node
from tensorway.core.system.address import is_loopback

_Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


class Source(NamedTuple):
    """What to bind a new connection to. Either may be empty, which leaves it to the system."""

    address: str = ""
    nic: str = ""


class Nics:
    def __init__(self, node: Node) -> None:
        declared = {m.network: m.address for m in node.networks if m.address}
        declared = {name: host for name, host in declared.items() if not is_loopback(host)}
        self._nic_of = _machine_addresses() if declared else {}
        self._own: dict[str, list[_Interface]] = {}
        for network, host in declared.items():
            with contextlib.suppress(OSError, UnicodeError):  # The listener reports a bad name.
                found = {str(each[4][0]) for each in socket.getaddrinfo(host, 0)}
                self._own[network] = [each for each in self._nic_of if str(each.ip) in found]
        # With one address there is nothing to choose, and routes to other subnets stay as they are.
        self._has_choice = len(set(declared.values())) > 1

    def source(self, network: str, peer_address: str) -> Source:
        peer = ipaddress.ip_address(peer_address)
        if peer.is_loopback or any(peer == each.ip for each in self._nic_of):
            return Source()
        for own in self._own.get(network, ()):
            if peer in own.network and (nic := self.contested_nic(str(own.ip))):
                return Source(str(own.ip), nic)
            if self._has_choice and own.version == peer.version:
                return Source(str(own.ip))
        return Source()

    def contested_nic(self, address: str) -> str:
        """Returns the NIC that has this address, if another NIC is in its subnet. Else ""."""
        for own, nic in self._nic_of.items():
            rivals = (each for each, other in self._nic_of.items() if other != nic)
            if str(own.ip) == address and any(own.ip in each.network for each in rivals):
                return nic
        return ""


def bind_to_nic(connection: socket.socket, nic: str) -> None:
    """Raises PermissionError before Linux 5.7, unless the process has CAP_NET_RAW."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, nic.encode())


def _machine_addresses() -> dict[_Interface, str]:
    found = {}
    for label, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            is_ip = each.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and each.netmask and "%" not in each.address:
                prefix = int(ipaddress.ip_address(each.netmask)).bit_count()
                found[ipaddress.ip_interface(f"{each.address}/{prefix}")] = label.split(":")[0]
    return found
