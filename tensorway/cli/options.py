"""The options that several commands share, and the functions that read their values."""

import argparse
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from tensorway.core.errors import InputError
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import LOOPBACK, Address

if TYPE_CHECKING:
    from tensorway.client.control import CoordinatorSession

T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a parser that raises InputError, so that argparse can use it as a `type`."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


address = checked(Address.parse)


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text.removesuffix("s"))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return value


def add_seconds(parser: argparse.ArgumentParser, flag: str, default: float, about: str) -> None:
    text = f"{about} (default: %(default)g)"
    parser.add_argument(flag, type=seconds, default=default, metavar="SECONDS", help=text)


def add_coordinator(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--coordinator",
        type=address,
        metavar="HOST:PORT",
        help="the coordinator's address (default: $TENSORWAY_COORDINATOR)",
    )


def coordinator_of(args: argparse.Namespace, alternative: str = "") -> Address:
    """Returns the coordinator's address, from the flag or the environment.

    `alternative` is another flag that the error should suggest if there is no address.
    """
    if args.coordinator is not None:
        return args.coordinator
    if text := os.environ.get("TENSORWAY_COORDINATOR", "").strip():
        try:
            return Address.parse(text)
        except InputError as error:
            raise InputError(f"TENSORWAY_COORDINATOR: {error}") from None
    other = f" or {alternative}" if alternative else ""
    raise InputError(f"pass --coordinator HOST:PORT{other}, or set TENSORWAY_COORDINATOR")


def add_access(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("access")
    group.add_argument(
        "--token-file", metavar="FILE", help="a file with the token (default: $TENSORWAY_TOKEN)"
    )
    group.add_argument(
        "--insecure", action="store_true", help="allow listening beyond loopback with no token"
    )
    group.add_argument("--tls-cert", metavar="FILE", help="this process's certificate, as PEM")
    group.add_argument("--tls-key", metavar="FILE", help="that certificate's private key, as PEM")
    group.add_argument("--tls-ca", metavar="FILE", help="the CA certificate to check peers against")


def access_of(args: argparse.Namespace) -> Credentials:
    return Credentials.load(
        token_file=args.token_file,
        insecure=args.insecure,
        tls_cert=args.tls_cert,
        tls_key=args.tls_key,
        tls_ca=args.tls_ca,
    )


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print only one JSON object")


def connect(args: argparse.Namespace) -> "CoordinatorSession":
    """Connects to the coordinator. The parser needs `add_coordinator` and `add_access`."""
    from tensorway.client.control import CoordinatorSession

    return CoordinatorSession(coordinator_of(args), access_of(args))


def add_daemon_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cluster", metavar="FILE", help="the cluster file")
    parser.add_argument(
        "--http", type=address, metavar="HOST:PORT", help="serve health and metrics here"
    )
    parser.add_argument(
        "--trace-port",
        type=checked(_port_or_address),
        metavar="[HOST:]PORT",
        help="serve trace requests here",
    )
    parser.add_argument(
        "--metrics-token-file",
        metavar="FILE",
        help="a file with a second token, which can only read /metrics "
        "(default: $TENSORWAY_METRICS_TOKEN)",
    )
    add_access(parser)


def daemon_access_of(args: argparse.Namespace) -> Credentials:
    return access_of(args).with_metrics_token(args.metrics_token_file)


def _port_or_address(text: str) -> Address:
    return Address.parse(text if ":" in text else f"{LOOPBACK}:{text}")
