"""The far end of a gRPC stream, which is an agent or a command line, and how to reply to it."""

import asyncio
import secrets
import time
from typing import NamedTuple

from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import encode_error
from tensorway.protos.requests_pb2 import Reply
from tensorway.protos.streams.outbox import Outbox


class Peer:
    """The Handler makes it and keeps it current. The Executor sends through it, or expels it."""

    def __init__(self, node: str = "", incarnation: int = 0) -> None:
        self.node = node
        self.incarnation = incarnation
        self.link = secrets.randbits(64)
        self.outbox: Outbox[pb.Command] = Outbox()
        self.heard_at = time.monotonic()
        self.streaming = False
        # The Executor sets this to have the Handler drop the peer, for this reason.
        self.expelled = ""
        self.closed = asyncio.Event()

    def hear(self) -> None:
        self.heard_at = time.monotonic()

    def send(self, command: pb.Command) -> None:
        if not self.closed.is_set():
            self.outbox.put(command)


class Requester(NamedTuple):
    """One request of one peer: where its reply goes."""

    peer: Peer
    id: int

    def reply(self, reply: Reply | None = None) -> None:
        command = pb.Command(reply=reply)
        command.reply.id = self.id
        self.peer.send(command)

    def fail(self, error: BaseException) -> None:
        self.reply(Reply(error=encode_error(error)))
