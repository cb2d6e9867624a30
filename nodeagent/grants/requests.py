"""A client's request, as the parts of the agent that may answer it pass it around."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from tensorway.protos.requests_pb2 import Reply, Request


class RequestKey(NamedTuple):
    client: Hashable
    request: int  # the client's own id for it


class ClientRequest(NamedTuple):
    key: RequestKey
    request: Request
    reply: Callable[[Reply], None]

    def answer(self, reply: Reply) -> None:
        reply.id = self.key.request
        self.reply(reply)


class Forwarder(Protocol):
    """The way to the coordinator. `RequestForwarder` implements it."""

    def hand_over(self, asked: ClientRequest) -> None:
        """Sends a request on. If that cannot be done, the client is told why."""

    def cancel(self, key: RequestKey) -> None: ...
