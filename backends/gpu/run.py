"""One run on the GPU backend, from its start until the GPU has finished with its memory.

The engine calls `begin`, then `advance` until that returns True, and then `end`. Even a failed run
must wait for the work that it has already queued.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tensorway.backends.codecs.channels import CodedChannels
from tensorway.backends.gpu.assembly import PreparedProgram, StepAssembly
from tensorway.backends.gpu.nccl.control import GpuPair, MessageKind
from tensorway.backends.gpu.nccl.pool import PairPool
from tensorway.backends.gpu.nccl.steps import NcclSend, NcclStep
from tensorway.backends.gpu.steps.base import GpuStep, RunState
from tensorway.backends.gpu.steps.coded import coded_steps
from tensorway.backends.gpu.steps.slice_size import SliceSizer
from tensorway.backends.gpu.steps.slots import GpuSlot
from tensorway.backends.gpu.steps.tcp import TcpChannelDriver, TcpStep
from tensorway.backends.threads import ThreadPool
from tensorway.backends.transport import DataTransport, RunChannels
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.program import Channel, Chunk, chunk_order
from tensorway.core.plans.run import Progress, RunResult
from tensorway.memory.cuda_driver import CudaError, event_completed

# A failed run lets its last NCCL batches finish, so that their communicators need not be aborted.
# It waits this share of the link timeout for a peer that does not answer, and the second share for
# any peer. Kernels start in order, so its own may also be stuck behind another run's. After the
# second share it therefore gives up that run's peer if it is silent, and after the third in any
# case. All three waits end before the agent would kill the worker.
_SILENT_PEER_SHARE = 0.08
_ANY_PEER_SHARE = 0.22
_ANY_RUN_SHARE = 0.3


class GpuContext(NamedTuple):
    """What all the runs of a backend share."""

    pairs: PairPool
    transport: DataTransport
    threads: ThreadPool
    copy_sizer: SliceSizer
    link_timeout: float
    call_soon: Callable[[Callable[[], None]], None]


class GpuRun:
    """Only the engine's thread drives it. Any thread may call `fail` and `progress`."""

    def __init__(self, context: GpuContext, state: RunState) -> None:
        self._context, self.state = context, state
        self._tcp = context.transport.channels(state.run)
        self._assembly = StepAssembly(state)
        self._unfinished: list[GpuStep] = []
        self._nccl_steps: list[NcclStep] = []
        self._channels: list[TcpChannelDriver] = []
        self._has_begun = False
        self._failed_at: float | None = None
        self._fence: list[Any] | None = None
        self._pinged: set[GpuPair] = set()

    def begin(self, prepared: PreparedProgram | Exception | None) -> None:
        """Builds and connects the steps. `prepared` is None if this GPU has nothing to do."""
        self._has_begun = self.state.dirty = True
        if isinstance(prepared, Exception):
            self.state.fail(prepared)
        elif prepared and not self.state.error:
            try:
                self._assembly.build(prepared, self._context.copy_sizer)
                self._connect(prepared)
            except Exception as error:
                self.state.fail(error)

    def fail(self, error: Exception) -> None:
        self._context.call_soon(partial(self.state.fail, error))

    def advance(self) -> bool:
        """Does whatever can be done without waiting, and returns whether the run is over."""
        state = self.state
        for step in list(state.steps_in_flight):
            step.poll()
        if state.dirty and not state.error:
            state.dirty = False
            try:
                self._advance_steps()
            except CudaError:
                raise
            except TensorwayError as error:
                state.fail(error)
        if state.error:
            state.dirty = False
            return self._drain()
        return self._has_begun and not (self._unfinished or self._is_in_use())

    @property
    def is_waiting_for_gpu(self) -> bool:
        return bool(self.state.steps_in_flight or self.state.error)

    def progress(self) -> Progress:
        waiting = [s.pair.peer for s in self._nccl_steps if s.is_waiting_for_peer]
        peers = tuple(dict.fromkeys((*waiting, *self._tcp.waiting_for)))
        return Progress(self._written(), self.state.moved + self._tcp.moved, peers)

    def end(self) -> RunResult:
        state, sent = self.state, Counter(self._tcp.sent)
        for step in self._nccl_steps:
            self._context.pairs.detach(step)
            assert step.channel
            if isinstance(step, NcclSend) and step.channel.peer.node != state.device.node:
                sent[step.channel.peer.node, step.channel.network] += step.completed - step.start
        for ring in self._assembly.rings:
            ring.end_wait()
        self._assembly.release()
        self._tcp.close(state.error is None)
        return RunResult(state.error, dict(+sent), self._written(), self._tcp.send_seconds)

    def _written(self) -> int:
        return sum(step.written for step in self._assembly.steps)

    def _connect(self, prepared: PreparedProgram) -> None:
        program, state = prepared.program, self.state
        ends: RunChannels | CodedChannels = self._tcp
        if state.run.coding is not None:
            described = {state.device: coded_steps(program, prepared.tables, prepared.ranks)}
            ends = CodedChannels(self._tcp.end, state.run, state.lease.check, described)
        by_channel: dict[Channel, dict[int, TcpStep]] = {}
        for number, step in enumerate(self._assembly.steps):
            if step.start == step.stop:
                continue
            self._unfinished.append(step)
            if isinstance(step, NcclStep):
                self._context.pairs.attach(step)
                self._nccl_steps.append(step)
            elif isinstance(step, TcpStep) and step.channel:
                by_channel.setdefault(step.channel, {})[number] = step
        for channel, steps in by_channel.items():
            end = ends.end(state.device, channel)
            chunks = chunk_order(program, steps, self.state.run.pages)
            transfer = end.send if channel.outgoing else end.receive
            made = TcpChannelDriver(self.state, steps, chunks, transfer, self._context.call_soon)
            self._context.threads.submit(made.serve)
            self._channels.append(made)

    def _advance_steps(self) -> None:
        for channel in self._channels:
            channel.collect()
        for ring in self._assembly.rings:
            ring.grant_free_slots(self._grant)
        for step in self._unfinished:
            step.advance()
        for channel in self._channels:
            channel.advance()
        self._unfinished = [step for step in self._unfinished if not step.is_over]

    def _grant(self, chunk: Chunk, slot: GpuSlot) -> None:
        self._assembly.steps[chunk.step].grant(chunk, slot)

    def _is_in_use(self) -> bool:
        state = self.state
        return bool(
            state.pending_batches
            or state.steps_in_flight
            or any(c.is_serving for c in self._channels)
        )

    def _drain(self) -> bool:
        """Winds a failed run down, and returns whether nothing can touch its memory any more."""
        if self._failed_at is None:
            self._failed_at = time.monotonic()
            self._cancel_at_peers()
        self._break_stuck_pairs(self._failed_at)
        is_aborting = not all(abort.is_set() for abort in self.state.aborts)
        if not self._has_begun or self._is_in_use() or is_aborting:
            return False
        # A step may have failed after it queued work but before it recorded an event. So wait for a
        # new event on every stream.
        if self._fence is None:
            self._fence = [self.state.gpu.record(stream) for stream in self._assembly.streams]
        if is_over := all(map(event_completed, self._fence)):
            self.state.gpu.return_events(self._fence)
        return is_over

    def _cancel_at_peers(self) -> None:
        self._tcp.abort()
        for channel in self._channels:
            channel.stop()
        for pair in {step.pair for step in self._nccl_steps}:
            pair.queue_message(MessageKind.CANCEL, (self.state.run.attempt, 0, 0))

    def _break_stuck_pairs(self, failed_at: float) -> None:
        waited = (time.monotonic() - failed_at) / self._context.link_timeout
        if waited < _SILENT_PEER_SHARE:
            return
        pairs = self._context.pairs
        stuck: set[GpuPair] = {step.pair for step in self._nccl_steps if step.in_flight}
        stuck |= {b.pair for b in pairs.order.pending if b.step and b.step.state is self.state}
        lost = {pair for pair in stuck if pair.heard_at < failed_at or waited > _ANY_PEER_SHARE}
        if any(step.in_flight or self._fence for step in self._nccl_steps):
            lost |= self._lost_in_the_way(failed_at, waited)
        for pair in lost:
            if not pair.is_closed:
                pairs.break_pair(pair, TimeoutError("an operation on it did not end"))

    def _lost_in_the_way(self, failed_at: float, waited: float) -> set[GpuPair]:
        """Returns the pairs, of any run, to give up so that this run's kernels can end."""
        in_the_way = self._context.pairs.in_the_way
        if waited > _ANY_RUN_SHARE:
            return in_the_way
        if waited > _ANY_PEER_SHARE:
            return {pair for pair in in_the_way & self._pinged if pair.heard_at < failed_at}
        for pair in in_the_way - self._pinged:
            self._pinged.add(pair)
            pair.queue_message(MessageKind.PING)
        return set()
