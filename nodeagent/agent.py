"""Connects the parts of one node's agent: its coordinator link, workers, ranks and clients.

`server` creates the one `Agent`. The coordinator link and the workers report their events to it,
and it passes each event to the part that handles it. Everything here runs on the agent's loop.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable

from tensorway.core.cluster.topology import Node
from tensorway.core.errors import TensorwayError
from tensorway.core.limits import MAX_CLIENTS
from tensorway.core.release import FEATURES, RELEASE
from tensorway.nodeagent.aio.background import BackgroundTasks
from tensorway.nodeagent.clients.connection import ClientConnection
from tensorway.nodeagent.clients.forwarding import RequestForwarder
from tensorway.nodeagent.config import AgentConfig
from tensorway.nodeagent.coordinator_link import CoordinatorLink
from tensorway.nodeagent.grants.service import Grants
from tensorway.nodeagent.jobs.host import JobHost
from tensorway.nodeagent.ranks.registry import RankRegistry
from tensorway.nodeagent.runs.commands import AttemptCommands
from tensorway.nodeagent.workers.handle import Worker
from tensorway.nodeagent.workers.pool import WorkerPool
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
        link: CoordinatorLink,
        jobs: JobHost,
        record_trace: Callable[[float], bytes],
    ) -> None:
        self._record_trace = record_trace
        self._config, self._node, self._link, self._jobs = config, node, link, jobs
        self.workers = WorkerPool(node, config, link.deadlines, self)
        self._ranks = RankRegistry(node, self.workers, link)
        self._commands = AttemptCommands(node.name, self._ranks, self.workers, link, link.deadlines)
        self._forwarder = RequestForwarder(link)
        self._grants = Grants(node.name, link, self._forwarder, self._ranks, self._commands)
        self._forwarder.grants, self._ranks.on_unmap = self._grants, self._grants.rank_changed
        self._clients: set[ClientConnection] = set()
        self._sessions: set[str] = set()
        self._background = BackgroundTasks()

    def admit(self, sock: socket.socket, pid: int) -> None:
        """Starts serving a client that has just connected to the local socket."""
        if len(self._clients) >= MAX_CLIENTS:
            log.warning(
                "refused a client: the agent is at its limit MAX_CLIENTS of %d", MAX_CLIENTS
            )
            sock.close()
            return
        client = ClientConnection(
            sock, pid, self._ranks, self._link, self._forwarder, self._clients.discard
        )
        self._clients.add(client)
        welcome = Welcome(
            node=encode_node(self._node),
            deadline=self._link.deadlines.total,
            release=RELEASE,
            features=sorted(FEATURES),
        )
        client.frames.send(ToClient(welcome=welcome))

    async def watch(self) -> None:
        """Pings every worker and client once per heartbeat, to find those that have frozen."""
        while True:
            await asyncio.sleep(self._link.deadlines.heartbeat)
            for each in (*self.workers, *self._clients):
                each.ping()
            self._grants.tick()

    async def drain(self) -> None:
        """Refuses new transfers, and gives the running ones until the deadline to end."""
        await self._link.confirm(pb.Report(draining=True))
        self._grants.end_all()
        until = time.monotonic() + self._link.deadlines.total
        while self._commands.attempts and time.monotonic() < until:
            await asyncio.sleep(0.01)
        # Wait for one more round trip, so that the last results have reached their clients.
        await self._link.confirm(pb.Report(unlocked=True))

    # The methods of `LinkListener`, which the coordinator link calls.

    def onboarding(self) -> pb.OnboardNodeAgentRequest:
        cluster = self._config.cluster
        request = pb.OnboardNodeAgentRequest(
            node=encode_node(self._node),
            uplinks=map(encode_uplink, cluster.topology.uplinks if cluster else ()),
            ports=self.workers.ports,
            ranks=[rank.describe() for rank in self._ranks],
            release=RELEASE,
            features=sorted(FEATURES),
        )
        self._grants.describe(request)
        return request

    def progress(self) -> list[RunProgress]:
        attempts = self._commands.attempts.values()
        return [each.progress() for each in attempts if each.running or each.committing]

    def connected(self, same_coordinator: bool) -> None:
        self._forwarder.connected(same_coordinator)
        self._grants.connected()

    async def disconnected(self, error: TensorwayError) -> None:
        self._forwarder.disconnected()
        self._grants.disconnected()
        while self._sessions:
            self._background.run(self._jobs.end(self._sessions.pop()))
        await self._commands.abandon(error)

    def command(self, command: pb.Command) -> None:
        match command.WhichOneof("kind"):
            case "reply":
                self._forwarder.answer(command.reply)
            case "call":
                self._background.run(self._answer(command.call))
            case "grants":
                self._grants.command(command.grants)
            case "evict":
                if (rank := self._ranks.get(command.evict.attachment)) is not None:
                    rank.owner.evict(rank, command.evict.reason)
            case _:
                self._commands.command(command)

    # The methods of `Supervisor`, which the workers' handles call.

    @property
    def lease_until(self) -> float:
        return self._link.lease_until

    def worker_finished(self, worker: Worker, finished: Finished) -> None:
        if (attempt := self._commands.attempts.get(finished.attempt)) is not None:
            attempt.worker_finished(worker, finished)

    def worker_progress(self, worker: Worker, progress: RunProgress) -> None:
        attempt = self._commands.attempts.get(progress.attempt)
        if attempt is not None and worker in attempt.running:
            attempt.running[worker] = progress

    def worker_lost(self, worker: Worker, error: TensorwayError) -> None:
        self.ports_changed()
        for attempt in list(self._commands.attempts.values()):
            attempt.worker_lost(worker, error)
        self._grants.end_all()  # They name its port.

    def agent_connected(self, node: str, sock: socket.socket) -> None:
        self._grants.accept(node, sock)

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
