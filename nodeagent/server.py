"""Runs the agent as a process: starts its parts in order, and stops them in reverse order.

`tensorway agent` calls `run_agent`. Clients are accepted only after the workers have started and
the node has onboarded.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path

from tensorway.core.system.agent_socket import default_socket
from tensorway.core.system.daemon import run_daemon
from tensorway.nodeagent.agent import Agent
from tensorway.nodeagent.clients.listener import ClientListener
from tensorway.nodeagent.config import AgentConfig
from tensorway.nodeagent.coordinator_link import CoordinatorLink
from tensorway.nodeagent.hardware.discovery import (
    declared_node,
    with_addresses,
    with_certificate,
    with_devices,
)
from tensorway.nodeagent.hardware.expectations import check_hardware
from tensorway.nodeagent.jobs.host import JobHost
from tensorway.protos.coordinator_pb2 import DescribeNodeResponse
from tensorway.telemetry.instruments import Instruments, WorkerTelemetry

log = logging.getLogger(__name__)


def run_agent(config: AgentConfig, ready: Callable[[Path], None]) -> None:
    """Serves until SIGTERM or SIGINT, and then lets running transfers end."""
    if config.cluster is not None:
        # Check the agent's own cluster file now, so that a mistake in it is reported without
        # waiting for a coordinator.
        node = with_devices(*declared_node(config, DescribeNodeResponse()))
        for member in node.networks:
            if member.address is not None:
                config.access.check_listen(member.address, f"node {node.name!r}")
        with_certificate(node, config.access)
    run_daemon(lambda stopping: _Service(config, ready).run(stopping))


class _Service:
    def __init__(self, config: AgentConfig, ready: Callable[[Path], None]) -> None:
        self._config, self._ready = config, ready
        self._agent: Agent | None = None
        self._stack = contextlib.AsyncExitStack()

    async def run(self, stopping: asyncio.Event) -> None:
        async with self._stack:
            serving = asyncio.create_task(self._serve())
            await _first_of(serving, self._background(stopping.wait()))
            try:
                if self._agent is not None and not serving.done():
                    await self._agent.drain()
            finally:
                serving.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await serving

    async def _serve(self) -> None:
        config, stack = self._config, self._stack
        listener = ClientListener(config.socket or default_socket(config.name), config.socket_group)
        stack.callback(listener.close)
        children = _DeferredWorkers()
        instruments = Instruments(config.name, config.http, config.trace, config.access, children)
        stack.enter_context(instruments)
        link = CoordinatorLink(config)
        description = await link.describe_node()
        declared, registers = declared_node(config, description)
        node = with_addresses(with_devices(declared, registers), config, description.spans_machines)
        node = with_certificate(node, config.access)
        check_hardware(node, bool(declared.devices), config)
        jobs = JobHost(listener.path, config.data_dir)
        stack.push_async_callback(jobs.close)
        agent = Agent(config, node, link, jobs, instruments.record)
        stack.push_async_callback(agent.workers.stop)
        await agent.workers.start()
        self._agent, children.workers = agent, agent.workers
        self._background(agent.watch())
        linked = self._background(link.stay_connected(agent))
        await _first_of(linked, self._background(link.up.wait()))
        if not linked.done():
            self._background(listener.accept(agent.admit))
            log.info("the agent is ready", extra={"socket": str(listener.path)})
            self._ready(listener.path)
        await asyncio.shield(linked)

    def _background(self, work: Coroutine[None, None, object]) -> asyncio.Task[object]:
        async def stop() -> None:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        task = asyncio.create_task(work)
        self._stack.push_async_callback(stop)
        return task


class _DeferredWorkers:
    """Stands in for the workers until they exist.

    The instruments start before the workers do, so that they can show why an agent is still waiting
    for its coordinator.
    """

    workers: WorkerTelemetry | None = None

    def counters(self) -> Sequence[Mapping[str, Mapping[str, int]]]:
        return self.workers.counters() if self.workers else []

    def start_recording(self) -> None:
        if self.workers:
            self.workers.start_recording()

    def stop_recording(self) -> Sequence[bytes]:
        return self.workers.stop_recording() if self.workers else []


async def _first_of(*tasks: asyncio.Task[object]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
