"""The agent's handle on one worker process, which it replaces if the process dies or freezes.

`pool` creates the handles, and ranks and attempts send their commands through them. A new process
maps its own ranks' memory before it is used, and other GPUs' when a run next reads it. A loss is
reported only after the old process has exited, so that it can no longer write.
"""

import asyncio
import json
import logging
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import Protocol

from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import TensorwayError
from tensorway.core.system.children import start_child
from tensorway.nodeagent.aio.frames import FramedSocket
from tensorway.nodeagent.workers.mappings import Mappings
from tensorway.protos.convert.values import decode_error
from tensorway.protos.runs_pb2 import Finished, Run, RunProgress
from tensorway.protos.streams.replies import AwaitedReplies
from tensorway.protos.worker_pb2 import FromWorker, ToWorker

log = logging.getLogger(__name__)

# This is long because a GPU worker has to import CuPy and compile the kernel.
_START_DEADLINE = 120.0
_RESTART_PAUSE = 1.0


class Supervisor(Protocol):
    """Receives a worker's events. `Agent` implements it."""

    @property
    def lease_until(self) -> float: ...

    def worker_finished(self, worker: "Worker", finished: Finished) -> None: ...

    def worker_progress(self, worker: "Worker", progress: RunProgress) -> None: ...

    def worker_lost(self, worker: "Worker", error: TensorwayError) -> None:
        """Called once the worker's process has exited, so it can no longer write."""

    def ports_changed(self) -> None: ...

    def agent_connected(self, node: str, sock: socket.socket) -> None: ...


class Worker:
    def __init__(
        self,
        setup: ToWorker.Setup,
        environment: Mapping[str, str],
        deadlines: Deadlines,
        supervisor: Supervisor,
    ) -> None:
        self.devices = tuple(setup.devices)
        self.label = f"the worker of {setup.node.name}/{','.join(self.devices)}"
        self.port: int | None = None  # None while it starts
        self.plans: set[bytes] = set()
        self.counters = b"{}"
        self._setup, self._environment = setup, environment
        self._deadlines, self._supervisor = deadlines, supervisor
        self._answers = AwaitedReplies[FromWorker.Answer]()
        self.mappings = Mappings(self.ask, self.kill, deadlines)
        # The memory of its own devices' ranks, which a replacement process must map again.
        self._own: dict[int, tuple[ToWorker.Map, Sequence[int]]] = {}
        self._up = asyncio.Event()
        self._missed_pings = 0
        self._killed_for: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._restart_task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._spawn()
        self._restart_task = asyncio.create_task(self._keep_alive())

    async def stop(self) -> None:
        if self._restart_task is not None:
            self._restart_task.cancel()
            await asyncio.gather(self._restart_task, return_exceptions=True)
        await self._reap()

    def send(self, message: ToWorker, fds: Sequence[int] = ()) -> None:
        message.lease_until = self._supervisor.lease_until
        self._frames.send(message, fds)

    async def ask(self, message: ToWorker, fds: Sequence[int] = ()) -> FromWorker.Answer:
        """Waits until the worker answers or dies.

        It needs no timeout, because a worker that stops answering pings is killed.
        """
        if self._process is None:
            raise TensorwayError(f"{self.label} has died")
        with self._answers.expect() as (message.id, future):
            self.send(message, fds)
            answer = await future
        if answer.HasField("error"):
            raise decode_error(answer.error)
        return answer

    async def dial_agent(self, endpoint: Run.Endpoint) -> socket.socket:
        """Returns a connection, on which the token is proved, to the agent of another worker."""
        return socket.socket(fileno=(await self.ask(ToWorker(dial_agent=endpoint))).numbers[0])

    async def map(self, message: ToWorker.Map, fds: Sequence[int]) -> None:
        """Maps the memory of a rank on one of this worker's own devices."""
        try:
            await asyncio.wait_for(self._up.wait(), _START_DEADLINE)
        except TimeoutError:
            raise TensorwayError(f"{self.label} is not running") from None
        if error := await asyncio.shield(self.mappings.map(message, fds)):
            raise error
        self._own[message.memory] = message, fds

    async def unmap(self, memory: int) -> None:
        self._own.pop(memory, None)
        await self.mappings.unmap(memory)

    def ping(self) -> None:
        """Pings the worker, or kills it if it has missed too many pings.

        Pings are counted rather than timed, so that an agent that was itself paused does not blame
        its workers.
        """
        if self.port is None:
            return
        self.mappings.count_heartbeat()
        self._missed_pings += 1
        if self._missed_pings * self._deadlines.heartbeat > self._deadlines.silence:
            self.kill("it stopped answering")
        else:
            self.send(ToWorker(ping=True))

    def kill(self, reason: str) -> None:
        if self._process is not None:
            self._killed_for = self._killed_for or reason
            self._process.kill()
            self._frames.close()

    def counter_values(self) -> dict[str, dict[str, int]]:
        return json.loads(self.counters)

    async def _spawn(self) -> None:
        self._process, sock = start_child("tensorway.nodeagent.workers.main", self._environment)
        self._closed = closed = asyncio.Event()
        self._frames = FramedSocket(sock, self._on_frame, lambda: self._on_close(closed))
        self._missed_pings, self._killed_for = 0, None
        self.plans.clear()
        self.mappings = Mappings(self.ask, self.kill, self._deadlines)
        try:
            async with asyncio.timeout(_START_DEADLINE):
                port = (await self.ask(ToWorker(setup=self._setup))).numbers[0]
                for memory in list(self._own):
                    await self._map_again(memory)
        except TimeoutError:
            raise TensorwayError(f"{self.label} did not start in time") from None
        self.port = port
        self._up.set()

    async def _map_again(self, memory: int) -> None:
        if memory not in self._own:
            return
        mapped = self.mappings.map(*self._own[memory])
        closed = asyncio.create_task(self._closed.wait())
        await asyncio.wait([mapped, closed], return_when=asyncio.FIRST_COMPLETED)
        closed.cancel()
        if self._frames.closed:
            raise TensorwayError(f"{self.label} has died")
        if error := mapped.result():
            log.warning("%s could not map memory again: %s", self.label, error)

    async def _keep_alive(self) -> None:
        while True:
            await self._closed.wait()
            status = await self._reap()
            how = (
                f"was ended: {self._killed_for}" if self._killed_for else f"died (status {status})"
            )
            log.warning("%s %s", self.label, how)
            self._supervisor.worker_lost(self, TensorwayError(f"{self.label} {how}"))
            try:
                await self._spawn()
            except (TensorwayError, OSError) as error:
                log.error("%s could not be restarted: %s", self.label, error)
                await self._reap()
                await asyncio.sleep(_RESTART_PAUSE)
            else:
                self._supervisor.ports_changed()

    async def _reap(self) -> int | None:
        if (process := self._process) is None:
            return None
        self._frames.close()
        process.kill()
        while process.poll() is None:
            await asyncio.sleep(0.002)
        self._process = None
        self.mappings.process_exited()
        self._fail_answers()
        return process.returncode

    def _on_close(self, closed: asyncio.Event) -> None:
        if self.port is None:
            self._fail_answers()
        self.port = None
        self._up.clear()
        closed.set()

    def _fail_answers(self) -> None:
        self._answers.fail_all(f"{self.label} has died")

    def _on_frame(self, body: bytes, fds: list[int]) -> None:
        message = FromWorker.FromString(body)
        self._missed_pings = 0
        match message.WhichOneof("kind"):
            case "finished":
                self._supervisor.worker_finished(self, message.finished)
            case "pong":
                self.counters = message.pong.counters
                for progress in message.pong.runs:
                    self._supervisor.worker_progress(self, progress)
            case "agent_connected":
                sock = socket.socket(fileno=fds[0])
                self._supervisor.agent_connected(message.agent_connected, sock)
            case "answer":
                message.answer.numbers.extend(fds)
                self._answers.answer(message.answer.id, message.answer)
