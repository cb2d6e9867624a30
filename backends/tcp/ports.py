"""Opens a worker's listening sockets: one port, on each of its node's addresses."""

import contextlib
import errno
import socket
from collections.abc import Sequence

from tensorway.backends.tcp.nics import Nics, bind_to_nic
from tensorway.core.errors import InputError, TensorwayError

_TRIES = 20
_BACKLOG = 1024
_EVERYWHERE = ("0.0.0.0", "::")

_Host = tuple[socket.AddressFamily, str]


def listen(hosts: Sequence[str], ports: range, nics: Nics) -> list[socket.socket]:
    """Takes the first of `ports` that is free on every host and on loopback, or any if empty."""
    wanted = dict.fromkeys(each for host in (*hosts, "127.0.0.1") for each in _own_addresses(host))
    everywhere = {family for family, host in wanted if host in _EVERYWHERE}
    chosen = [(f, host) for f, host in wanted if f not in everywhere or host in _EVERYWHERE]
    for port in ports or [0] * _TRIES:
        if servers := _listen_on(chosen, port, nics):
            return servers
    where = ", ".join(host for _, host in chosen)
    if ports:
        raise InputError(f"no port of --data-ports {ports[0]}-{ports[-1]} is free on {where}")
    raise TensorwayError(f"no port is free on all of {where}")


def _listen_on(hosts: list[_Host], port: int, nics: Nics) -> list[socket.socket]:
    with contextlib.ExitStack() as undo:
        servers = []
        for family, host in hosts:
            try:
                server = socket.create_server((host, port), family=family, backlog=_BACKLOG)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    return []
                raise TensorwayError(f"cannot listen for data on {host}: {error}") from None
            servers.append(undo.enter_context(server))
            port = server.getsockname()[1]
            if nic := nics.contested_nic(host):
                with contextlib.suppress(PermissionError):  # The dialer warns of this.
                    servers.append(undo.enter_context(_twin_on_nic(server, nic)))
        for server in servers:
            server.setblocking(False)
        undo.pop_all()
    return servers


def _twin_on_nic(server: socket.socket, nic: str) -> socket.socket:
    """Returns a socket for the connections that arrive by `nic`, which then also answer by it.

    The first socket still takes those that a wrong ARP answer has sent to another NIC.
    """
    with contextlib.ExitStack() as undo:
        twin = undo.enter_context(socket.socket(server.family))
        bind_to_nic(twin, nic)
        twin.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        for each in (server, twin):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        twin.bind(server.getsockname())
        twin.listen(_BACKLOG)
        undo.pop_all()
    return twin


def _own_addresses(host: str) -> list[_Host]:
    """A name may also have addresses that this machine lacks, such as one of IPv6."""
    try:
        answers = socket.getaddrinfo(host or "0.0.0.0", 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise TensorwayError(f"cannot listen for data on {host}: {error}") from None
    every: list[_Host] = [(family, str(address[0])) for family, *_, address in answers]
    return [each for each in every if _is_own(*each)] or every[:1]


def _is_own(family: socket.AddressFamily, address: str) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
