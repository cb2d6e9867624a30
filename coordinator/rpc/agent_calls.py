"""Passes the command line's requests on to agents: the steps of a job, and requests for traces.

The Handler calls it, on the gRPC loop. These requests never reach the Executor. When a session
ends, each agent that ran a step of its job is told, so that it can clean up.
"""

import asyncio
import time
from collections.abc import Callable, Mapping

from tensorway.coordinator.peer import Peer, Requester
from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.core.limits import MAX_PENDING_REQUESTS, check_limit
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import decode_error
from tensorway.protos.requests_pb2 import Reply, Request, Traces
from tensorway.protos.streams.replies import AwaitedReplies
from tensorway.telemetry.recording import Recording, check_duration

_CLOCK_SAMPLES = 8
_TRACE_SLACK = 20.0


class AgentCalls:
    """A call ends when the agent answers, or when the agent's or the session's stream ends."""

    def __init__(self, agents: Mapping[str, Peer], record: Callable[[float], bytes]) -> None:
        self._agents = agents
        self._record = record
        self._replies = AwaitedReplies[Reply]()
        self._tasks: dict[asyncio.Task[None], Peer] = {}
        self._called: dict[Peer, set[Peer]] = {}

    def start(self, session: Peer, request: Request) -> None:
        task = asyncio.create_task(self._serve(Requester(session, request.id), request))
        self._tasks[task] = session
        task.add_done_callback(self._tasks.pop)

    def answer(self, peer: Peer, reply: Reply) -> None:
        self._replies.answer(reply.id, reply, peer)

    def drop(self, peer: Peer) -> None:
        """Ends the calls of an agent or a session whose stream has ended."""
        self._replies.fail_all(f"node {peer.node} was lost", peer)
        for task, session in self._tasks.items():
            if session is peer:
                task.cancel()
        for agent in self._called.pop(peer, ()):
            agent.send(pb.Command(call=pb.Call(session=f"{peer.link:x}", end_session=True)))

    async def _serve(self, requester: Requester, request: Request) -> None:
        try:
            check_limit("MAX_PENDING_REQUESTS", MAX_PENDING_REQUESTS, len(self._tasks), "calls")
            if request.HasField("node_call"):
                requester.reply(await self._job_step(requester.peer, request))
            else:
                requester.reply(Reply(traces=await self._trace(request.trace_ms)))
        except TensorwayError as error:
            requester.fail(error)

    async def _job_step(self, session: Peer, request: Request) -> Reply:
        node = request.node_call.node
        if (agent := self._agents.get(node)) is None:
            known = listed(sorted(self._agents)) or "none"
            raise InputError(f"unknown node {node!r}: the nodes are {known}")
        self._called.setdefault(session, set()).add(agent)
        call = pb.Call(session=f"{session.link:x}", job=request.node_call.payload)
        return await self._call(agent, call)

    async def _call(self, agent: Peer, call: pb.Call) -> Reply:
        with self._replies.expect(agent) as (call.id, future):
            agent.send(pb.Command(call=call))
            reply = await future
        if reply.HasField("error"):
            raise decode_error(reply.error)
        return reply

    async def _trace(self, duration_ms: int) -> Traces:
        check_duration(duration_ms)
        own, *agents = await asyncio.gather(
            self._trace_coordinator(duration_ms),
            *(self._trace_agent(agent, duration_ms) for agent in self._agents.values()),
        )
        return Traces(processes=[own, *agents])

    async def _trace_coordinator(self, duration_ms: int) -> Traces.Process:
        data = await asyncio.to_thread(self._record, duration_ms)
        return Traces.Process(label="coordinator", data=data)

    async def _trace_agent(self, agent: Peer, duration_ms: int) -> Traces.Process:
        try:
            async with asyncio.timeout(duration_ms / 1000 + _TRACE_SLACK):
                data = (await self._call(agent, pb.Call(trace_ms=duration_ms))).payload
                # The quickest round trip leaves the least doubt about when the clock was read.
                _, offset = min([await self._clock(agent) for _ in range(_CLOCK_SAMPLES)])
        except (TensorwayError, TimeoutError) as error:
            data, offset = Recording(0, 0, notes=[str(error) or "it did not answer"]).encode([]), 0
        return Traces.Process(label=agent.node, clock_offset_ns=offset, data=data)

    async def _clock(self, agent: Peer) -> tuple[int, int]:
        """The round trip's duration, and how far the agent's clock is behind ours, both in ns."""
        before = time.monotonic_ns()
        theirs = (await self._call(agent, pb.Call(clock=True))).number
        after = time.monotonic_ns()
        return after - before, (before + after) // 2 - theirs
