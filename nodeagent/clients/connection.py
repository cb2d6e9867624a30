"""The agent's end of one client's connection.

`Agent` creates one for each client. It handles attaches and locks on this node, and forwards the
other requests to the coordinator. When the connection ends, every rank that the client attached is
detached, and every request that it made is cancelled.
"""

import asyncio
import itertools
import logging
import math
import socket
from collections.abc import Callable, Sequence

from google.protobuf.message import DecodeError

from tensorway.core.deadlines import FINALIZE_DEADLINE
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.limits import MAX_PENDING_REQUESTS, check_limit
from tensorway.core.tensors.history import History
from tensorway.nodeagent.aio.background import BackgroundTasks
from tensorway.nodeagent.aio.frames import FramedSocket
from tensorway.nodeagent.clients.forwarding import RequestForwarder
from tensorway.nodeagent.clients.handles import PassedHandles
from tensorway.nodeagent.clients.liveness import Liveness
from tensorway.nodeagent.coordinator_link import CoordinatorLink
from tensorway.nodeagent.grants.requests import RequestKey
from tensorway.nodeagent.ranks.rank import Rank
from tensorway.nodeagent.ranks.registry import RankRegistry
from tensorway.protos import local_pb2 as pb
from tensorway.protos.convert.contents import decode_history
from tensorway.protos.convert.values import decode_error, encode_error
from tensorway.protos.coordinator_pb2 import Report
from tensorway.protos.requests_pb2 import Reply, Request, Selection
from tensorway.protos.streams.framing import close_all
from tensorway.protos.streams.replies import AwaitedReplies
from tensorway.protos.values_pb2 import Names

log = logging.getLogger(__name__)

_CLIENT_REQUESTS = (
    "copy",
    "cancel",
    "inspect",
    "ready",
    "withdraw",
    "await_tag",
    "describe",
    "summarize",
)


class ClientConnection:
    def __init__(
        self,
        sock: socket.socket,
        pid: int,
        ranks: RankRegistry,
        link: CoordinatorLink,
        forwarder: RequestForwarder,
        on_close: Callable[["ClientConnection"], None],
    ) -> None:
        self.frozen = False
        self._ranks, self._link, self._forwarder = ranks, link, forwarder
        self._on_close = on_close
        self._liveness = Liveness(pid, link.deadlines)
        self._own: dict[int, Rank] = {}
        self._handles = PassedHandles()
        self._evicted: dict[int, str] = {}
        self._locking: dict[int, asyncio.Task[None]] = {}
        self._attaching: dict[int, asyncio.Task[None]] = {}
        self._unanswered: dict[int, Rank] = {}
        self._unnumbered = itertools.count(1 << 63)  # ids for requests that want no reply
        self._finalizing = AwaitedReplies[Reply]()
        self._background = BackgroundTasks()
        self.frames = FramedSocket(
            sock, self._on_frame, lambda: self._background.run(self._closed())
        )

    def ping(self) -> None:
        if self._liveness.should_ping():
            self.frames.send(pb.ToClient(ping=self._link.deadlines.total))
        self._set_frozen(self._liveness.is_frozen())

    async def finalize(self, rank: Rank, tensors: Names | None, pull: int) -> None:
        """Has the client copy out its staged arrays and run `after`, and waits for it."""
        if self.frozen or self.frames.closed:
            raise TensorwayError(f"the process of {rank} is {'frozen' if self.frozen else 'gone'}")
        message = pb.Finalize(attachment=rank.attachment, tensors=tensors, pull=pull)
        message.overlapping.names.extend(name for group in rank.overlaps for name in group)
        with self._finalizing.expect() as (message.id, future):
            self._unanswered[message.id], rank.finalizing = rank, True
            self.frames.send(pb.ToClient(finalize=message))
            try:
                reply = await asyncio.wait_for(future, FINALIZE_DEADLINE)
                if reply.HasField("error"):
                    raise decode_error(reply.error)
            except TimeoutError:
                raise TensorwayError(f"{rank} did not take the new version in time") from None
            except TensorwayError as error:
                raise TensorwayError(f"{rank} could not take the new version: {error}") from None

    def announce_copy(self, rank: Rank) -> None:
        """Tells the client about a copy that it did not pull. The message needs no answer."""
        self.frames.send(pb.ToClient(finalize=pb.Finalize(attachment=rank.attachment)))

    def evict(self, rank: Rank, reason: str) -> None:
        self._evicted[rank.attachment] = reason
        self._own.pop(rank.attachment, None)
        self._background.run(self._ranks.detach(rank, "was replaced"))

    def _on_frame(self, body: bytes, fds: list[int]) -> None:
        try:
            message = pb.ToAgent.FromString(body)
        except DecodeError:
            close_all(fds)
            raise
        self._liveness.heard()
        self._set_frozen(False)
        try:
            self._dispatch(message, fds)
        except TensorwayError as error:
            self._reply(Reply(id=message.id, error=encode_error(error)))
        finally:
            close_all(fds)

    def _dispatch(self, message: pb.ToAgent, fds: list[int]) -> None:
        match message.WhichOneof("kind"):
            case "request":
                self._forward(message.id, message.request)
            case "pong":
                pass
            case "finalized":
                self._finalized(message.finalized)
            case "handles":
                self._handles.add(message.handles, fds)
                self._reply(Reply(id=message.id))
            case _:
                pending = len(self._background.tasks)
                check_limit("MAX_PENDING_REQUESTS", MAX_PENDING_REQUESTS, pending, "requests")
                taken = self._handles.take(message) + fds
                fds.clear()
                task = self._background.run(self._answer(message, taken))
                task.add_done_callback(lambda _: close_all(taken))
                if message.HasField("lock"):
                    self._locking[message.id] = task
                    task.add_done_callback(lambda _: self._locking.pop(message.id, None))
                elif message.HasField("attach"):
                    attachment = message.attach.rank.state.attachment
                    self._attaching[attachment] = task
                    task.add_done_callback(lambda _: self._attaching.pop(attachment, None))

    async def _answer(self, message: pb.ToAgent, fds: list[int]) -> None:
        try:
            reply = Reply(id=message.id, number=await self._act(message, fds))
        except Exception as error:
            if not isinstance(error, TensorwayError):
                log.exception("a client's request failed")
            reply = Reply(id=message.id, error=encode_error(error))
        self._reply(reply)

    async def _act(self, message: pb.ToAgent, fds: list[int]) -> int | None:
        if any(
            math.isnan(each.timeout) for each in (message.attach, message.lock, message.suspend)
        ):
            # A NaN would break the order of the loop's timers.
            raise InputError("a timeout must be a number")
        match message.WhichOneof("kind"):
            case "attach":
                rank = await self._ranks.attach(self, message.attach, fds)
                self._own[rank.attachment] = rank
            case "lock":
                locks, lock = self._ranks.locks[self._rank(message.lock.attachment)], message.lock
                if lock.HasField("write"):
                    return await locks.write(message.id, lock.write, lock.timeout)
                return await locks.read(message.id, lock.timeout)
            case "unlock":
                rank, history = self._rank(message.unlock.attachment), message.unlock.history
                await self._unlock(rank, message.unlock.lock, True, decode_history(history))
            case "abandon":
                await self._abandon(message.abandon)
            case "remap":
                await self._ranks.remap(self._rank(message.remap.attachment), message.remap, fds)
            case "suspend":
                rank = self._rank(message.suspend.attachment)
                await self._ranks.suspend(rank, message.suspend.timeout)
            case "detach":
                # A client whose attach times out sends a detach. Let the attach finish first, or
                # its rank would stay attached.
                if (attaching := self._attaching.get(message.detach)) is not None:
                    await asyncio.wait([attaching])
                self._evicted.pop(message.detach, None)
                if message.detach in self._own:
                    await self._ranks.detach(self._own.pop(message.detach))
            case _:
                raise InputError("this agent does not know that request: upgrade it")
        return None

    async def _abandon(self, request: int) -> None:
        """Cancels a request that the client has given up on, and releases any lock it took."""
        self._forwarder.cancel(RequestKey(self, request))
        if (waiting := self._locking.get(request)) is not None:
            waiting.cancel()
        for rank in [rank for rank in self._own.values() if self._ranks.locks[rank].has(request)]:
            await self._unlock(rank, request, False)

    async def _unlock(
        self, rank: Rank, lock: int, completed: bool, history: History | None = None
    ) -> None:
        if self._ranks.locks[rank].unlock(lock, completed, history):
            # Wait for the coordinator, so that once `write` returns, a pull from any node finds the
            # new version.
            await self._link.confirm(Report(state=rank.state()))

    def _forward(self, request_id: int, request: Request) -> None:
        if request.WhichOneof("kind") not in _CLIENT_REQUESTS:
            raise InputError("a client cannot ask that of its agent")
        puller = None
        if request.copy.HasField("pulling_rank"):
            puller = self._rank_named(request.copy.destinations, request.copy.pulling_rank)
        request.id = request_id or next(self._unnumbered)
        reply = self._reply if request_id else lambda _: None
        self._forwarder.forward(RequestKey(self, request.id), request, reply, puller)

    def _rank_named(self, destinations: Sequence[Selection], number: int) -> Rank:
        names = [destination.set for destination in destinations]
        for rank in self._own.values():
            if [rank.info.set] == names and rank.info.rank == number:
                return rank
        raise TensorwayError(f"rank {number} of {', '.join(names)} is no longer attached")

    def _rank(self, attachment: int) -> Rank:
        if attachment in self._evicted:
            raise TensorwayError(f"this rank was replaced:{self._evicted[attachment]}")
        if attachment not in self._own:
            raise InputError("this rank is not attached")
        return self._own[attachment]

    def _reply(self, reply: Reply) -> None:
        if reply.id:
            self.frames.send(pb.ToClient(reply=reply))

    def _finalized(self, reply: Reply) -> None:
        if (rank := self._unanswered.pop(reply.id, None)) is not None:
            rank.finalizing = False
            if not rank.closed:
                self._ranks.locks[rank].released()
        self._finalizing.answer(reply.id, reply)

    def _set_frozen(self, frozen: bool) -> None:
        if frozen == self.frozen:
            return
        self.frozen = frozen
        if frozen:
            self._finalizing.fail_all("its process is frozen")
        for rank in self._own.values():
            rank.publish()

    async def _closed(self) -> None:
        self._finalizing.fail_all("its process died")
        self._handles.close()
        # An attach that was under way may add a rank during the first pass, so make two.
        for _ in range(2):
            own, self._own = self._own, {}
            await asyncio.gather(*(self._ranks.detach(rank, "died") for rank in own.values()))
            self._forwarder.cancel_all(self)
            others = self._background.tasks - {asyncio.current_task()}
            await asyncio.gather(*others, return_exceptions=True)
        self._on_close(self)
