"""Parses, formats and resolves network addresses of the form HOST:PORT."""

import ipaddress
import socket
from typing import NamedTuple

from tensorway.core.errors import InputError

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse `HOST:PORT` or `[IPV6]:PORT`. An empty host means loopback."""
        host, _, port = text.strip().rpartition(":")
        if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
            raise InputError(f"{text!r} is not an address: write HOST:PORT")
        if "/" in host:
            raise InputError(f"{text!r} is not an address: write HOST:PORT, with no scheme")
        return cls(host.removeprefix("[").removesuffix("]") or LOOPBACK, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_host(text: str) -> str:
    """Parse a host with no port. An IPv6 address may be in brackets, as it is before a port."""
    host = text.strip()
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    if _ip_address(host) is None and set(host) & set(":/[] "):
        raise InputError(f"{text!r} is not an IP address or a host name: write it with no port")
    return host


def is_loopback(host: str) -> bool:
    """Whether the host is loopback on every machine. It looks up no name."""
    if (ip := _ip_address(host)) is None:
        return host.lower() == "localhost"
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def resolve(host: str) -> list[str]:
    """Return all of a host's IP addresses, in the order in which to try them."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot resolve {host!r}: {error}") from None
    # Only a link-local address needs its zone, as in fe80::1%eth0, which getaddrinfo strips.
    return [host] if "%" in host else list(dict.fromkeys(str(entry[4][0]) for entry in found))


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def own_addresses(host: str) -> list[str]:
    """Return those of a host's IP addresses on which this machine can listen.

    A name may have others too. `localhost` often has ::1 even where IPv6 is turned off.
    """
    if host == "::":
        return [host]  # Without IPv6, gRPC takes this for 0.0.0.0.
    if found := [ip for ip in resolve(host) if _can_bind(ip)]:
        return found
    raise InputError(f"{host} is not an address of this machine")


def _can_bind(ip: str) -> bool:
    try:
        with socket.socket(family_of(ip)) as probe:
            probe.bind(socket.getaddrinfo(ip, 0, family_of(ip))[0][4])
    except OSError:
        return False
    return True


def _ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
