"""Decides when NCCL operations are posted: once both ends are ready, and in one global order.

A **batch** is some consecutive chunks of one step. The sender offers a batch when it has the bytes
and the receiver has room for them. Once the receiver accepts, both ends must post it, even if their
run fails meanwhile. So no NCCL kernel waits for a peer that is busy with something else, runs can
share a communicator, and a run can be cancelled without aborting its communicator.

NCCL can deadlock unless all ranks post in the same order across communicators. The order here is by
logical time, which the two ends agree on by Skeen's algorithm. An offer proposes a time, and the
answer may only raise it. A GPU posts a batch when none of its other batches, agreed or only
offered, has an earlier time. There is no exception for a peer that is slow to answer: it may have
posted its half already, and GPUs that then posted in different orders could wait for each other.

A new pair's first batch is one byte that belongs to no step, and makes NCCL connect. It launches a
kernel like any other, so it too must take its turn.

Only the engine's thread calls this module.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tensorway.backends.gpu.device.gpu import CudaDevice
from tensorway.backends.gpu.nccl.control import ControlMessage, GpuPair, MessageKind
from tensorway.backends.gpu.nccl.launcher import GroupLauncher
from tensorway.backends.gpu.nccl.steps import NcclReceive, NcclSend, NcclStep
from tensorway.backends.gpu.steps.base import SLICES_AT_ONCE
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import TensorwayError
from tensorway.memory.cuda_driver import CudaError

_MOST_BATCHES_IN_FLIGHT = 16  # the limit for one pair, if they are small
# NCCL launches a group on a thread of its own, and usually takes less than this.
_SPIN_SECONDS = 300e-6


class ProtocolError(TensorwayError):
    """The peer sent a control message that does not fit this end's plan."""


@dataclass(eq=False)
class NcclBatch:
    pair: GpuPair
    step: NcclStep | None  # None in the batch that connects the pair
    size: int
    stop: int
    # The logical time. Ties are broken by the sender, and then by the time that it proposed.
    sort_key: tuple[int, DeviceId, int]
    is_agreed: bool
    posting: Iterator[None] | None = None


class BatchOrder:
    """The batches of one GPU that have been offered or agreed, but not yet posted."""

    def __init__(
        self,
        gpu: CudaDevice,
        device: DeviceId,
        break_pair: Callable[[GpuPair, Exception], None],
    ) -> None:
        self._device, self._break_pair = device, break_pair
        self._gpu, self._launcher = gpu, GroupLauncher(gpu)
        self._connect_stream = gpu.take_stream()
        self._connect_byte = gpu.upload(np.zeros(1, np.uint8), self._connect_stream)
        self._clock = 0
        self.pending: list[NcclBatch] = []

    def offer_to_connect(self, pair: GpuPair) -> None:
        self._clock += 1
        pair.offers.append(self._add(pair, None, 0, self._device, self._clock))
        pair.queue_message(MessageKind.CONNECT, time=self._clock)

    def on_connect(self, pair: GpuPair, offer: ControlMessage) -> None:
        if not pair.set_up:
            raise ProtocolError("it offered to connect a pair that is connected")
        self._accept(pair, None, offer)

    def offer(self, pair: GpuPair) -> None:
        """Offers batches until the pair has enough in flight, longest-waiting run first."""
        while pair.batches_in_flight < SLICES_AT_ONCE or (
            pair.batches_in_flight < _MOST_BATCHES_IN_FLIGHT
            and pair.bytes_in_flight < pair.sizer.size
        ):
            ready = [
                (pair.last_served.get(key[0], 0), step.reserved / step.stop, key, stop)
                for key, step in pair.steps.items()
                if isinstance(step, NcclSend)
                and (stop := step.next_offer(pair.sizer.size)) > step.reserved
            ]
            if not ready:
                return
            *_, key, stop = min(ready)
            self._clock = pair.last_served[key[0]] = self._clock + 1
            batch = self._add(pair, pair.steps[key], stop, self._device, self._clock)
            pair.offers.append(batch)
            pair.batches_in_flight += 1
            pair.bytes_in_flight += batch.size
            pair.queue_message(MessageKind.OFFER, key, stop, self._clock)

    def on_offer(self, pair: GpuPair, offer: ControlMessage) -> None:
        """Accepts a sender's offer, or refuses it if its run has failed or ended here."""
        step = pair.steps.get(offer.step_key)
        if not isinstance(step, NcclReceive) or step.state.error:
            pair.queue_message(MessageKind.REFUSE)
            return
        if not step.can_accept(offer.position):
            raise ProtocolError("it offered bytes that this end's plan does not expect")
        self._accept(pair, step, offer)

    def on_answer(self, pair: GpuPair, answer: ControlMessage) -> None:
        """Applies the receiver's ACCEPT or REFUSE to the pair's oldest open offer."""
        if not pair.offers:
            raise ProtocolError("it answered an offer that was not made")
        batch = pair.offers.popleft()
        if answer.kind == MessageKind.ACCEPT:
            self._clock = max(self._clock, answer.time)
            batch.sort_key, batch.is_agreed = (answer.time, *batch.sort_key[1:]), True
            return
        pair.batches_in_flight -= 1
        pair.bytes_in_flight -= batch.size
        self._remove(batch)

    def drop(self, pair: GpuPair) -> list[NcclBatch]:
        """Forgets a broken pair's batches, and returns those that NCCL may still partly launch."""
        dropped = [batch for batch in self.pending if batch.pair is pair]
        for batch in dropped:
            self._remove(batch)
        return [batch for batch in dropped if batch.posting]

    def post(self, may_begin: bool) -> None:
        """Posts every batch that is agreed and has no earlier batch in its way.

        Without `may_begin`, it only finishes the batch that it has begun.
        """
        # NCCL must have one launch in progress at most, so a batch that has begun goes first.
        for batch in sorted(self.pending, key=lambda each: (not each.posting, each.sort_key)):
            if not (batch.is_agreed and (may_begin or batch.posting) and self._post(batch)):
                return

    def _post(self, batch: NcclBatch) -> bool:
        """Continues to post a batch, and returns whether NCCL has launched all of it."""
        if batch.posting is None:
            batch.posting = self._begin(batch)
        until = time.monotonic() + _SPIN_SECONDS
        try:
            for _ in batch.posting:
                if time.monotonic() > until:
                    return False
        except CudaError:
            raise
        # The peer has posted its half of the batch. Nothing will now match it, so the communicator
        # is lost.
        except TensorwayError as error:
            self._break_pair(batch.pair, error)
            return False
        self._remove(batch)
        return True

    def _begin(self, batch: NcclBatch) -> Iterator[None]:
        if batch.step:
            return batch.step.post(self._launcher, batch.stop)
        assert batch.pair.set_up
        address, stream = self._connect_byte.address, self._connect_stream
        return batch.pair.set_up.connect(self._gpu, self._launcher, address, stream)

    def _accept(self, pair: GpuPair, step: NcclStep | None, offer: ControlMessage) -> None:
        self._clock = max(self._clock + 1, offer.time)
        self._add(pair, step, offer.position, pair.peer, offer.time).is_agreed = True
        pair.queue_message(MessageKind.ACCEPT, time=self._clock)

    def _add(
        self, pair: GpuPair, step: NcclStep | None, stop: int, sender: DeviceId, proposed: int
    ) -> NcclBatch:
        size = stop - step.reserved if step else 0
        batch = NcclBatch(pair, step, size, stop, (self._clock, sender, proposed), False)
        if step:
            step.reserve(stop)
            step.state.pending_batches += 1
        self.pending.append(batch)
        return batch

    def _remove(self, batch: NcclBatch) -> None:
        self.pending.remove(batch)
        if batch.step:
            batch.step.state.pending_batches -= 1
            batch.step.state.dirty = True
