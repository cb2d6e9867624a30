"""One run, from its start until the GPU will touch nothing of it again."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorway.backends.gpu.assembly import Assembly, Prepared
from tensorway.backends.gpu.nccl.pair import Kind, Link
from tensorway.backends.gpu.nccl.pairs import Links
from tensorway.backends.gpu.nccl.steps import NcclSend, NcclStep
from tensorway.backends.gpu.steps.base import RunState, Step
from tensorway.backends.gpu.steps.pace import Pace
from tensorway.backends.gpu.steps.slots import Slot
from tensorway.backends.gpu.steps.tcp import TcpChannel, TcpStep
from tensorway.backends.tcp.transport import Transport
from tensorway.backends.threads import ThreadPool
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.program import Channel, Chunk, Program, chunk_order
from tensorway.core.plans.run import Outcome, Progress
from tensorway.memory.cuda_driver import CudaError, has_happened

# A failed run lets its last turns end by themselves, which spares their communicators. These are
# how long, in link timeouts: for a peer that does not answer, and for any peer. Both are within the
# time after which the agent kills the worker.
_SILENT_PEER = 0.08
_ANY_PEER = 0.22


class Resources(NamedTuple):
    """What all the runs of a backend share."""

    links: Links
    transport: Transport
    threads: ThreadPool
    copy_pace: Pace
    link_timeout: float
    call_soon: Callable[[Callable[[], None]], None]


class Running:
    """The engine's thread drives it. Any thread may ask for its progress."""

    def __init__(self, resources: Resources, state: RunState) -> None:
        self._resources, self.state = resources, state
        self._tcp = resources.transport.links(state.run)
        self._assembly = Assembly(state)
        self._unfinished: list[Step] = []
        self._nccl_steps: list[NcclStep] = []
        self._channels: list[TcpChannel] = []
        self._has_begun = False
        self._failed_at: float | None = None
        self._fence: list[Any] | None = None

    def begin(self, prepared: Prepared | Exception | None) -> None:
        """None stands for a plan with no program for this GPU."""
        self._has_begun = self.state.is_stirred = True
        if isinstance(prepared, Exception):
            self.state.fail(prepared)
        elif prepared and not self.state.error:
            try:
                self._assembly.build(prepared, self._resources.copy_pace)
                self._connect(prepared.program)
            except Exception as error:
                self.state.fail(error)

    def advance(self) -> bool:
        """Do whatever can be done now. Whether the run is over."""
        state = self.state
        for step in list(state.flying):
            step.poll()
        if state.is_stirred and not state.error:
            state.is_stirred = False
            try:
                self._advance_steps()
            except CudaError:
                raise
            except TensorwayError as error:
                state.fail(error)
        if state.error:
            state.is_stirred = False
            return self._drain()
        return self._has_begun and not (self._unfinished or self._is_in_use())

    @property
    def is_waiting_for_gpu(self) -> bool:
        return bool(self.state.flying or self.state.error)

    def progress(self) -> Progress:
        waiting = [s.link.peer for s in self._nccl_steps if s.is_waiting_for_peer]
        peers = tuple(dict.fromkeys((*waiting, *self._tcp.waiting_for)))
        return Progress(self._written(), self.state.moved + self._tcp.moved, peers)

    def end(self) -> Outcome:
        state, sent = self.state, Counter(self._tcp.sent)
        for step in self._nccl_steps:
            self._resources.links.detach(step)
            assert step.channel
            if isinstance(step, NcclSend) and step.channel.peer.node != state.device.node:
                sent[step.channel.peer.node, step.channel.network] += step.landed - step.start
        for ring in self._assembly.rings:
            ring.end_wait()
        self._assembly.release()
        self._tcp.close(state.error is None)
        return Outcome(state.error, dict(+sent), self._written())

    def _written(self) -> int:
        return sum(step.written for step in self._assembly.steps)

    def _connect(self, program: Program) -> None:
        by_channel: dict[Channel, dict[int, TcpStep]] = {}
        for number, step in enumerate(self._assembly.steps):
            if step.start == step.stop:
                continue
            self._unfinished.append(step)
            if isinstance(step, NcclStep):
                self._resources.links.attach(step)
                self._nccl_steps.append(step)
            elif isinstance(step, TcpStep) and step.channel:
                by_channel.setdefault(step.channel, {})[number] = step
        for channel, steps in by_channel.items():
            link = self._tcp.link(self.state.device, channel)
            chunks = chunk_order(program, steps, self.state.run.pages)
            transfer = link.send if channel.outgoing else link.receive
            made = TcpChannel(self.state, steps, chunks, transfer, self._resources.call_soon)
            self._resources.threads.submit(made.serve)
            self._channels.append(made)

    def _advance_steps(self) -> None:
        for channel in self._channels:
            channel.collect()
        for ring in self._assembly.rings:
            ring.lend(self._grant)
        for step in self._unfinished:
            step.advance()
        for channel in self._channels:
            channel.advance()
        self._unfinished = [step for step in self._unfinished if not step.is_over]

    def _grant(self, chunk: Chunk, slot: Slot) -> None:
        self._assembly.steps[chunk.step].grant(chunk, slot)

    def _is_in_use(self) -> bool:
        state = self.state
        return bool(state.turns or state.flying or any(c.is_serving for c in self._channels))

    def _drain(self) -> bool:
        if self._failed_at is None:
            self._failed_at = time.monotonic()
            self._tell_peers()
        self._break_stuck_links(self._failed_at)
        if not self._has_begun or self._is_in_use() or any(t.is_alive() for t in self.state.aborts):
            return False
        # Work may have been queued with no flight to show for it.
        if self._fence is None:
            self._fence = [self.state.gpu.record(stream) for stream in self._assembly.streams]
        if is_over := all(map(has_happened, self._fence)):
            self.state.gpu.return_events(self._fence)
        return is_over

    def _tell_peers(self) -> None:
        self._tcp.abort()
        for channel in self._channels:
            channel.stop()
        for link in {step.link for step in self._nccl_steps}:
            link.tell(Kind.CANCEL, (self.state.run.attempt, 0, 0))

    def _break_stuck_links(self, failed_at: float) -> None:
        waited = (time.monotonic() - failed_at) / self._resources.link_timeout
        if waited < _SILENT_PEER:
            return
        links = self._resources.links
        stuck: set[Link] = {step.link for step in self._nccl_steps if step.flights}
        stuck |= {turn.link for turn in links.turns.pending if turn.step.state is self.state}
        for link in stuck:
            if not link.is_closed and (link.heard_at < failed_at or waited > _ANY_PEER):
                links.break_link(link, TimeoutError("an operation on it did not end"))
