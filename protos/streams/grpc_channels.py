"""Opens gRPC channels to the coordinator, for agents and for the command line.

The token and the certificates come from a `Credentials`.
"""

from typing import Any

import grpc

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.limits import MAX_MESSAGE_BYTES
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address

TOKEN_KEY = "tensorway-token"
MESSAGE_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
_CHANNEL_OPTIONS = (
    *MESSAGE_OPTIONS,
    # Clusters often set http_proxy for downloads; the coordinator is never behind it.
    ("grpc.enable_http_proxy", 0),
    # A new channel must not inherit another's dead connection or its back-off.
    ("grpc.use_local_subchannel_pool", 1),
)
_REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.UNAUTHENTICATED,
)


def open_channel(address: Address, access: Credentials, api: Any = grpc) -> Any:
    """A channel of `api`, which is `grpc` or `grpc.aio`."""
    # Without the scheme, gRPC would take a host called "unix" for a Unix socket.
    target = f"dns:///{address}"
    if access.tls_ca is None and access.tls_cert is None:
        return api.insecure_channel(target, _CHANNEL_OPTIONS)
    credentials = grpc.ssl_channel_credentials(access.tls_ca, access.tls_key, access.tls_cert)
    return api.secure_channel(target, credentials, _CHANNEL_OPTIONS)


def call_metadata(access: Credentials) -> tuple[tuple[str, str], ...]:
    return () if access.token is None else ((TOKEN_KEY, access.token),)


def rpc_error(error: Any, address: Address) -> TensorwayError:
    """Converts a gRPC error. A refusal becomes an InputError, since retrying would not help."""
    if error.code() in _REFUSALS:
        return InputError(f"the coordinator at {address} refused: {error.details()}")
    return TensorwayError(f"cannot reach the coordinator at {address}: {error.details()}")
