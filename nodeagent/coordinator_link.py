"""The agent's stream to the coordinator: it onboards, sends heartbeats, and reconnects after a
loss.

Every other part of the agent reports through it, and it hands each command to a `LinkListener`.
Reports are not queued while the stream is down, because onboarding reports the whole state again.
No command is carried out once the lease has expired.
"""

import asyncio
import itertools
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import grpc

from tensorway.core.deadlines import LONGEST_RETRY_PAUSE, Deadlines
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.pending import PendingRequests
from tensorway.core.release import FIRST_RELEASE, HOP_OPTIONS, Release
from tensorway.nodeagent.config import AgentConfig
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import decode_error
from tensorway.protos.coordinator_pb2_grpc import CoordinatorStub
from tensorway.protos.requests_pb2 import Reply
from tensorway.protos.runs_pb2 import RunProgress
from tensorway.protos.streams.grpc_channels import call_metadata, open_channel, rpc_error
from tensorway.protos.streams.outbox import Outbox
from tensorway.telemetry.connection_log import record_failure

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_PAUSES = (0.05, 0.05, 0.1, 0.1, 0.1, 0.25, 0.25, 0.5, LONGEST_RETRY_PAUSE)
_URGENT_RETRY_PAUSE = 0.25
_NOTABLY_QUICKER = 0.8


class LinkListener(Protocol):
    """What the link needs from the rest of the agent. `Agent` implements it."""

    def onboarding(self) -> pb.OnboardNodeAgentRequest: ...

    def progress(self) -> list[RunProgress]: ...

    def connected(self, same_coordinator: bool) -> None: ...

    def command(self, command: pb.Command) -> None: ...

    async def disconnected(self, error: TensorwayError) -> None:
        """Returns once every run that was started over the lost stream has stopped."""


class CoordinatorLink:
    def __init__(self, config: AgentConfig) -> None:
        self.deadlines = Deadlines()
        # Workers may write to users' memory until this time. The lease counts from when the last
        # answered heartbeat was sent, so however the stream fails, it expires before the
        # coordinator declares this node lost. It outlasts the stream, for granted copies' sake.
        self.lease_until = 0.0
        self.release = FIRST_RELEASE  # of the coordinator that was last reached
        self.heard_at = -math.inf  # when the current or last lease began
        self.ids = itertools.count(1)
        self.up = asyncio.Event()
        self.last_failure = "it has not answered yet"
        self._config = config
        self._metadata = call_metadata(config.access)
        self._incarnation = secrets.randbits(64)
        self._coordinator = 0
        self._outbox: Outbox[pb.Report] | None = None
        self._unconfirmed = PendingRequests[asyncio.Future[None]](self.ids)
        self._failures = 0
        self._round_trip = math.inf

    @property
    def has_lease(self) -> bool:
        return time.monotonic() < self.lease_until

    async def describe_node(self) -> pb.DescribeNodeResponse:
        """Asks the coordinator about this node, and retries for as long as it is unreachable."""
        request = pb.DescribeNodeRequest(name=self._config.name)
        while True:
            description = await self._try(
                lambda stub: stub.DescribeNode(
                    request, metadata=self._metadata, timeout=self.deadlines.silence
                )
            )
            if description is not None:
                self.deadlines = Deadlines(description.deadline)
                return description

    async def stay_connected(self, listener: LinkListener) -> None:
        """Reconnects whenever the stream ends. Raises InputError if this agent is refused."""
        while True:
            await self._try(lambda stub: self._serve(stub, listener))

    def send(self, report: pb.Report) -> None:
        """Sends a report, or drops it if there is no stream."""
        if self._outbox is not None:
            self._outbox.put(report)

    def confirm(self, report: pb.Report) -> asyncio.Future[None]:
        """Sends a report at once, and returns a future for its confirmation.

        The future completes when the coordinator has acted on the report, or when the stream is
        lost. It raises if the coordinator refused the report.
        """
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if self._outbox is None:
            future.set_result(None)
        else:
            report.id = self._unconfirmed.add(future)
            self.send(report)
        return future

    async def wait_connected(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self.up.wait()
        except TimeoutError:
            raise WaitTimeoutError(self.unreachable()) from None

    def unreachable(self) -> str:
        name, address = self._config.name, self._config.coordinator
        return f"node {name} has lost the coordinator at {address}: {self.last_failure}"

    async def _try(self, use: Callable[[CoordinatorStub], Awaitable[T]]) -> T | None:
        """Calls `use` once. If the coordinator cannot be reached, pauses and returns None.

        Each try opens a new gRPC channel, so that no dead connection or stale DNS answer is reused.
        """
        config = self._config
        try:
            async with open_channel(config.coordinator, config.access, grpc.aio) as channel:
                return await use(CoordinatorStub(channel))
        except grpc.aio.AioRpcError as failure:
            error = rpc_error(failure, config.coordinator)
            refused = isinstance(error, InputError)
            record = record_failure(
                config.name,
                config.coordinator,
                failure.details(),
                retry_count=self._failures,
                will_retry=not refused,
            )
            if refused:
                raise InputError(f"{error} ({record})") from None
            self.last_failure = str(record)
        await asyncio.sleep(self._retry_pause())
        self._failures += 1
        return None

    def _retry_pause(self) -> float:
        pause = _RETRY_PAUSES[min(self._failures, len(_RETRY_PAUSES) - 1)]
        # A pending pull survives the coordinator's restart only if the agent reconnects before the
        # pull times out, so retry often until then.
        urgent = time.monotonic() < self.heard_at + self.deadlines.give_up
        return min(pause, _URGENT_RETRY_PAUSE) if urgent else pause

    async def _serve(self, stub: CoordinatorStub, listener: LinkListener) -> None:
        # Check with a short timeout that the coordinator is there, since onboarding has a long one.
        probe = pb.DescribeNodeRequest()
        told = await stub.DescribeNode(
            probe, metadata=self._metadata, timeout=self.deadlines.silence
        )
        request = listener.onboarding()
        if HOP_OPTIONS not in told.features:
            _refuse_hop_options(request)
        request.incarnation = self._incarnation
        self._outbox = outbox = Outbox[pb.Report]()
        try:
            response = await stub.OnboardNodeAgent(
                request, metadata=self._metadata, timeout=3 * self.deadlines.total
            )
            same, self._coordinator = (
                response.incarnation == self._coordinator,
                response.incarnation,
            )
            self.deadlines.update(response.deadline)
            self.release = Release(
                response.release or FIRST_RELEASE.number, frozenset(response.features)
            )
            self._renew(time.monotonic())
            self._failures, self._round_trip = 0, math.inf
            self.up.set()
            listener.connected(same)
            log.info("onboarded", extra={"coordinator": str(self._config.coordinator)})
            self.last_failure = await self._stream(stub, response.link, outbox, listener)
            log.warning("%s", self.unreachable())
        finally:
            was_up, self._outbox = self.up.is_set(), None
            self.up.clear()
            for future in self._unconfirmed.pop_all():
                if not future.done():
                    future.set_result(None)
            if was_up:
                await listener.disconnected(TensorwayError(self.unreachable()))

    async def _stream(
        self, stub: CoordinatorStub, link: int, outbox: Outbox[pb.Report], listener: LinkListener
    ) -> str:
        """Runs the stream until it ends, and returns the reason."""
        call = stub.Link(metadata=self._metadata)

        async def write() -> str:
            while True:
                await call.write(pb.Upstream(link=link, reports=await outbox.take()))

        work = (self._read(call, listener), write(), self._send_heartbeats(listener))
        tasks = [asyncio.create_task(each) for each in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return "the connection broke"
        finally:
            call.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send_heartbeats(self, listener: LinkListener) -> str:
        while (now := time.monotonic()) < self.lease_until:
            self.send(pb.Report(heartbeat=pb.Heartbeat(sent_at=now, runs=listener.progress())))
            await asyncio.sleep(self.deadlines.heartbeat)
        return f"no heartbeat was answered for {self.deadlines.silence:g} s"

    async def _read(self, call: Any, listener: LinkListener) -> str:
        while (batch := await call.read()) is not grpc.aio.EOF:
            for command in batch.commands:
                # If this process was frozen, the socket may still hold commands from a stream that
                # the coordinator has long since closed.
                if time.monotonic() > self.lease_until:
                    return "this node was out of touch for too long"
                try:
                    self._dispatch(command, listener)
                except Exception:
                    log.exception("a command failed")
                    return "a command failed"
        return "it closed the stream"

    def _renew(self, since: float) -> None:
        self.heard_at, self.lease_until = since, since + self.deadlines.silence

    def _note_round_trip(self, seconds: float) -> None:
        """Only the quickest counts, since a slow echo may just have met a busy process."""
        if seconds < _NOTABLY_QUICKER * self._round_trip:
            self._round_trip = seconds
            self.send(pb.Report(round_trip=seconds))

    def _dispatch(self, command: pb.Command, listener: LinkListener) -> None:
        if command.HasField("heartbeat"):
            self._renew(command.heartbeat.sent_at)
            self._note_round_trip(time.monotonic() - command.heartbeat.sent_at)
        elif command.HasField("reply") and (future := self._unconfirmed.pop(command.reply.id)):
            _settle(future, command.reply)
        else:
            listener.command(command)


def _refuse_hop_options(request: pb.OnboardNodeAgentRequest) -> None:
    """A coordinator that does not know these options would plan plain hops without a word."""
    members = request.node.networks
    if any(m.encrypt or m.outbound_only for m in members) or any(
        u.encrypt for u in request.uplinks
    ):
        raise InputError(
            "the cluster file has encrypt: true or inbound: false, but the coordinator runs "
            f"release {FIRST_RELEASE.number}, which knows neither: upgrade it"
        )


def _settle(future: asyncio.Future[None], reply: Reply) -> None:
    if future.done():
        return
    if reply.HasField("error"):
        future.set_exception(decode_error(reply.error))
    else:
        future.set_result(None)
