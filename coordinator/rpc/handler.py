"""The gRPC service. It answers heartbeats, and hands the rest to the Executor."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable
from typing import Any

import grpc

from tensorway.coordinator.config import CoordinatorConfig
from tensorway.coordinator.executor import Executor
from tensorway.coordinator.peer import Peer, Requester
from tensorway.coordinator.rpc.agent_calls import AgentCalls
from tensorway.coordinator.tasks import Leave, Onboard, Reports, Tick
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import TensorwayError, listed
from tensorway.core.limits import MAX_PENDING_REQUESTS, MAX_UNREAD_MESSAGES
from tensorway.core.release import FEATURES, RELEASE
from tensorway.core.system.address import is_loopback, resolve
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import encode_node
from tensorway.protos.coordinator_pb2_grpc import CoordinatorServicer
from tensorway.protos.values_pb2 import Node

log = logging.getLogger(__name__)

Context = Any  # grpc.aio.ServicerContext


class Handler(CoordinatorServicer):
    def __init__(
        self, config: CoordinatorConfig, executor: Executor, record: Callable[[float], bytes]
    ) -> None:
        self._config = config
        self._deadlines = Deadlines(config.deadline)
        self._executor = executor
        self._incarnation = secrets.randbits(64)
        self._agents: dict[str, Peer] = {}
        self._sessions: set[Peer] = set()
        self._calls = AgentCalls(self._agents, record)
        self._spans_machines = not all(map(is_loopback, resolve(config.listen.host)))

    async def DescribeNode(
        self, request: pb.DescribeNodeRequest, context: Context
    ) -> pb.DescribeNodeResponse:
        response = pb.DescribeNodeResponse(
            deadline=self._deadlines.total, spans_machines=self._spans_machines, features=FEATURES
        )
        cluster = self._config.cluster
        if cluster is not None and request.name in cluster.topology.by_name:
            response.node.CopyFrom(encode_node(cluster.topology.node(request.name)))
            if (declared := cluster.registers.get(request.name)) is not None:
                response.registers.SetInParent()  # an empty set is declared, too
                response.registers.sizes.extend(declared.sizes)
        elif cluster is not None and request.name:
            known = listed(cluster.topology.by_name)
            log.warning("node %r is not in the cluster file, which has %s", request.name, known)
        return response

    async def OnboardNodeAgent(
        self, request: pb.OnboardNodeAgentRequest, context: Context
    ) -> pb.OnboardNodeAgentResponse:
        name = request.node.name
        while (holder := self._agents.get(name)) is not None:
            if holder.incarnation == request.incarnation:
                self._drop(holder, "it has connected again")
            elif await self._is_alive(holder):
                message = f"an agent named {name!r} is already running"
                await context.abort(grpc.StatusCode.ALREADY_EXISTS, message)
        peer = self._agents[name] = Peer(name, request.incarnation)
        self._add_declared_options(request.node)
        task = Onboard(peer, request)
        # The agent sends no heartbeat until it is onboarded, so it is not timed until then.
        peer.heard_at = math.inf
        task.done.add_done_callback(lambda _: peer.hear())
        self._executor.post(task)
        try:
            await asyncio.shield(asyncio.wrap_future(task.done))
        except (TensorwayError, ValueError) as error:
            self._drop(peer, "it was refused")
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return pb.OnboardNodeAgentResponse(
            link=peer.link,
            incarnation=self._incarnation,
            deadline=self._deadlines.total,
            release=RELEASE,
            features=sorted(FEATURES),
        )

    def _add_declared_options(self, node: Node) -> None:
        """Neither an agent's own file nor an older agent may drop what this one asks of a hop."""
        cluster = self._config.cluster
        declared = cluster and cluster.topology.by_name.get(node.name)
        asked = {member.network: member for member in declared.networks} if declared else {}
        for member in node.networks:
            if wanted := asked.get(member.network):
                member.outbound_only |= not wanted.inbound
                member.encrypt |= wanted.encrypt
                member.compress |= wanted.compress

    async def Link(self, _: object, context: Context) -> None:
        first = await asyncio.wait_for(context.read(), self._deadlines.total)
        link = 0 if first is grpc.aio.EOF else first.link
        peer = next((each for each in self._agents.values() if each.link == link), None)
        if peer is None or peer.streaming:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "onboard again")
            return
        peer.streaming = True
        self._receive(peer, first)
        await self._serve(peer, context)

    async def Session(self, _: object, context: Context) -> None:
        peer = Peer()
        self._sessions.add(peer)
        await self._serve(peer, context)

    async def watch(self) -> None:
        """Drops agents that have gone silent.

        It runs on the event loop, so that a busy Executor cannot make an agent look dead.
        """
        while True:
            await asyncio.sleep(self._deadlines.heartbeat)
            now = time.monotonic()
            for peer in list(self._agents.values()):
                if (quiet := now - peer.heard_at) > self._deadlines.node_lost:
                    self._drop(peer, f"it has been silent for {quiet:.1f} s")
                elif peer.expelled:
                    self._drop(peer, peer.expelled)
            for peer in [*self._agents.values(), *self._sessions]:
                if peer.outbox.backlog > MAX_UNREAD_MESSAGES:
                    self._drop(peer, "it has passed the limit MAX_UNREAD_MESSAGES")
            self._executor.post(Tick())

    def close(self) -> None:
        for peer in [*self._agents.values(), *self._sessions]:
            peer.closed.set()

    async def _is_alive(self, peer: Peer) -> bool:
        """Waits until the peer sends another heartbeat, or is dropped."""
        asked_at = time.monotonic() + self._deadlines.heartbeat
        while peer.heard_at < asked_at and not peer.closed.is_set():
            await asyncio.sleep(self._deadlines.heartbeat / 4)
        return not peer.closed.is_set()

    async def _serve(self, peer: Peer, context: Context) -> None:
        async def read() -> None:
            while (batch := await context.read()) is not grpc.aio.EOF:
                self._receive(peer, batch)

        async def write() -> None:
            while True:
                await context.write(pb.Downstream(commands=await peer.outbox.take()))

        tasks = [asyncio.create_task(work) for work in (read(), write(), peer.closed.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._drop(peer, "its connection closed")
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _receive(self, peer: Peer, batch: pb.Upstream) -> None:
        if peer.closed.is_set():
            return
        peer.hear()
        if reports := [report for report in batch.reports if not self._handle_here(peer, report)]:
            self._executor.post(Reports(peer, reports))

    def _handle_here(self, peer: Peer, report: pb.Report) -> bool:
        """Handles a report that needs no registry. Returns False if the Executor must see it."""
        match report.WhichOneof("kind"):
            case "heartbeat":
                sent_at = report.heartbeat.sent_at
                echo = pb.Heartbeat(sent_at=sent_at, deadline=self._deadlines.total)
                peer.send(pb.Command(heartbeat=echo))
                return not report.heartbeat.runs
            case "reply":
                self._calls.answer(peer, report.reply)
                return True
            case "request" if report.request.WhichOneof("kind") in ("node_call", "trace_ms"):
                self._calls.start(peer, report.request)
                return True
            case "request" if (
                self._executor.backlog > MAX_PENDING_REQUESTS
                and report.request.WhichOneof("kind") not in ("cancel", "ready", "withdraw")
            ):
                busy = TensorwayError("the coordinator is at its limit MAX_PENDING_REQUESTS")
                Requester(peer, report.request.id).fail(busy)
                return True
        return False

    def _drop(self, peer: Peer, reason: str) -> None:
        if self._agents.get(peer.node) is peer:
            del self._agents[peer.node]
        elif peer in self._sessions:
            self._sessions.remove(peer)
        else:
            return
        peer.closed.set()
        self._calls.drop(peer)
        self._executor.post(Leave(peer, reason))
