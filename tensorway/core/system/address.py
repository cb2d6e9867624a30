"""Parses and formats network addresses of the form HOST:PORT."""

import ipaddress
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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
