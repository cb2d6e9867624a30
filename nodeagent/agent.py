"""The NodeAgent: joins the link, the workers, the ranks and the clients of one node."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable

from tensorway.core.cluster.topology import Node
from tensorway.core.errors import TensorwayError
from tensorway.core.limits import MAX_CLIENTS
from tensorway.core.release import FEATURES, RELEASE
from tensorway.nodeagent.aio.background import Background
from tensorway.nodeagent.clients.connection import ClientConnection
from tensorway.nodeagent.clients.forwarding import Forwarding
from tensorway.nodeagent.config import AgentConfig
from tensorway.nodeagent.coordinator_link import Link
from tensorway.nodeagent.jobs.host import JobHost
from tensorway.nodeagent.ranks.registry import Ranks
from tensorway.nodeagent.runs.commands import Transfers
from tensorway.nodeagent.workers.handle import Worker
from tensorway.nodeagent.workers.pool import Workers
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import encode_error, encode_node, encode_uplink
from tensorway.protos.local_pb2 import ToClient, Welcome
from tensorway.protos.requests_pb2 import Reply
from tensorway.protos.runs_pb2 import Finished, RunProgress

log = logging.getLogger(__name__)


class Agent:
    def __init__(
        self,
        config: AgentConfig,
        node: Node,
        link: Link,
        jobs: JobHost,
        record_trace: Callable[[float], bytes],
    ) -> None:
        self._record_trace = record_trace
        self._config, self._node, self._link, self._jobs = config, node, link, jobs
        self.workers = Workers(node, config.access.token, link.deadlines, self)
        self._ranks = Ranks(node, self.workers, link)
        self._transfers = Transfers(node.name, self._ranks, self.workers, link, link.deadlines)
        self._forwarding = Forwarding(link, self._transfers.shortcuts)
        self._clients: set[ClientConnection] = set()
        self._sessions: set[str] = set()
        self._background = Background()

    def admit(self, sock: socket.socket, pid: int) -> None:
        if len(self._clients) >= MAX_CLIENTS:
            log.warning(
                "refused a client: the agent is at its limit MAX_CLIENTS of %d", MAX_CLIENTS
            )
            sock.close()
            return
        client = ClientConnection(
            sock, pid, self._ranks, self._link, self._forwarding, self._clients.discard
        )
        self._clients.add(client)
        welcome = Welcome(node=encode_node(self._node), deadline=self._link.deadlines.total)
        client.frames.send(ToClient(welcome=welcome))

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(self._link.deadlines.heartbeat)
            for each in (*self.workers, *self._clients):
                each.ping()

    async def drain(self) -> None:
        """Let running transfers end, for as long as the deadline, and take on no others."""
        await self._link.confirm(pb.Report(draining=True))
        self._transfers.shortcuts.revoke()
        until = time.monotonic() + self._link.deadlines.total
        while self._transfers.attempts and time.monotonic() < until:
            await asyncio.sleep(0.01)
        # A round trip, so that the last results have reached their clients.
        await self._link.confirm(pb.Report(unlocked=True))

    # What the link asks.

    def onboarding(self) -> pb.OnboardNodeAgentRequest:
        cluster = self._config.cluster
        return pb.OnboardNodeAgentRequest(
            node=encode_node(self._node),
            uplinks=map(encode_uplink, cluster.topology.uplinks if cluster else ()),
            ports=self.workers.ports,
            ranks=[rank.describe() for rank in self._ranks],
            release=RELEASE,
            features=sorted(FEATURES),
        )

    def progress(self) -> list[RunProgress]:
        return [each.progress() for each in self._transfers.attempts.values() if each.running]

    def connected(self, same_coordinator: bool) -> None:
        self._forwarding.connected(same_coordinator)

    async def disconnected(self, error: TensorwayError) -> None:
        self._forwarding.disconnected()
        while self._sessions:
            self._background.run(self._jobs.end(self._sessions.pop()))
        await self._transfers.abandon(error)

    def command(self, command: pb.Command) -> None:
        match command.WhichOneof("kind"):
            case "reply":
                self._forwarding.answer(command.reply)
            case "call":
                self._background.run(self._answer(command.call))
            case "evict":
                if (rank := self._ranks.get(command.evict.attachment)) is not None:
                    rank.owner.evict(rank, command.evict.reason)
            case _:
                self._transfers.command(command)

    # What the workers tell.

    @property
    def lease_until(self) -> float:
        return self._link.lease_until

    def worker_finished(self, worker: Worker, finished: Finished) -> None:
        if (attempt := self._transfers.attempts.get(finished.attempt)) is not None:
            attempt.worker_finished(worker, finished)

    def worker_progress(self, worker: Worker, progress: RunProgress) -> None:
        attempt = self._transfers.attempts.get(progress.attempt)
        if attempt is not None and worker in attempt.running:
            attempt.running[worker] = progress

    def worker_lost(self, worker: Worker, error: TensorwayError) -> None:
        self.ports_changed()
        for attempt in list(self._transfers.attempts.values()):
            attempt.worker_lost(worker, error)

    def ports_changed(self) -> None:
        self._link.send(pb.Report(ports=self.workers.ports))

    async def _answer(self, call: pb.Call) -> None:
        reply = Reply(id=call.id)
        try:
            match call.WhichOneof("kind"):
                case "job":
                    self._sessions.add(call.session)
                    reply.payload = await self._jobs.call(call.session, call.job)
                case "end_session":
                    self._sessions.discard(call.session)
                    await self._jobs.end(call.session)
                case "clock":
                    reply.number = time.monotonic_ns()
                case "trace_ms":
                    reply.payload = await asyncio.to_thread(self._record_trace, call.trace_ms)
        except Exception as error:
            reply.error.CopyFrom(encode_error(error))
        self._link.send(pb.Report(reply=reply))
