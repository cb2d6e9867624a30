"""Checks the token of every RPC, before any of its messages is read."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from tensorway.core.system.access import Credentials
from tensorway.protos.streams.grpc_channels import TOKEN_KEY

_HEALTH = "/grpc.health.v1.Health/"


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, access: Credentials) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        presented = dict(details.invocation_metadata).get(TOKEN_KEY)
        if details.method.startswith(_HEALTH) or self._access.admits(presented):
            return await continuation(details)

        async def refuse(_: object, context: Any) -> None:
            message = "the token is wrong" if presented else "it needs a token: set TENSORWAY_TOKEN"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

        # Refuse with a stream handler for every method: gRPC would read a unary call's whole
        # message before it called the handler.
        return grpc.stream_stream_rpc_method_handler(refuse)
