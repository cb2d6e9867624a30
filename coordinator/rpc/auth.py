"""Checks the token of every RPC, before any of its messages is read.

Health checks need no token. They are answered without reading their request, which could otherwise
be as large as any other message.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from tensorway.core.system.access import Credentials
from tensorway.protos.streams.grpc_channels import TOKEN_KEY

MAX_HEALTH_WATCHES = 64
_HEALTH = "/grpc.health.v1.Health/"
_WHOLE_SERVER = health_pb2.HealthCheckRequest()


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, access: Credentials, checks: health.aio.HealthServicer) -> None:
        self._access, self._checks = access, checks
        self._watches = 0
        self._open_methods = {f"{_HEALTH}Check": self._check, f"{_HEALTH}Watch": self._watch}

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        presented = dict(details.invocation_metadata).get(TOKEN_KEY)
        if self._access.admits(presented):
            return await continuation(details)

        async def refuse(_: object, context: Any) -> None:
            message = "the token is wrong" if presented else "it needs a token: set TENSORWAY_TOKEN"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

        # Every method gets a stream handler here: gRPC would read a unary call's whole message
        # before it called the handler.
        return grpc.stream_stream_rpc_method_handler(
            self._open_methods.get(details.method, refuse),
            response_serializer=health_pb2.HealthCheckResponse.SerializeToString,
        )

    async def _check(self, _: object, context: Any) -> None:
        await context.write(await self._checks.Check(_WHOLE_SERVER, context))

    async def _watch(self, _: object, context: Any) -> None:
        if self._watches >= MAX_HEALTH_WATCHES:
            message = "the coordinator is at its limit MAX_HEALTH_WATCHES"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self._watches += 1
        try:
            await self._checks.Watch(_WHOLE_SERVER, context)
        finally:
            self._watches -= 1
