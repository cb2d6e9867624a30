"""Wraps a run's channel ends, so that its chunks travel as coded frames.

A source encodes each chunk, and a sink decodes it. A delta means the same to every destination, so
relays and sinks pass it on as it came. Each frame names its codec, and a sender that cannot make a
delta simply sends the whole chunk.
"""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tensorway.backends.codecs.coder import ChunkCoder
from tensorway.backends.codecs.frames import (
    Bytes,
    Codec,
    CorruptFrameError,
    Frame,
    PlainEnd,
    receive_frame,
    send_frame,
)
from tensorway.backends.codecs.rewinder import Rewinder
from tensorway.backends.kernel.build import MappedRank
from tensorway.backends.kernel.stream import HostStream
from tensorway.backends.kernel.table import CopyTable
from tensorway.core.cluster.topology import DeviceId, HopOptions, TransportKind
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.program import Binding, Channel, Chunk
from tensorway.core.plans.run import Run
from tensorway.memory.history_ring import HistoryRing

_NOTHING = np.zeros(0, np.uint8)


class CodedStep(NamedTuple):
    """A SEND or RECEIVE, as its backend describes it."""

    channel: Channel
    stage: Hashable  # equal for a RECEIVE and the SENDs that pass its chunks on
    table: CopyTable | None  # None at a relay
    source: tuple[Binding, MappedRank] | None  # what it reads, if that is a source


class CodedChannels:
    """Hands out a run's coded ends, and holds what they share.

    `steps` are by device, and then by number. The caller still aborts and closes the plain ends.
    """

    def __init__(
        self,
        plain_end: Callable[[DeviceId, Channel], PlainEnd],
        run: Run,
        check_lease: Callable[[], None],
        steps: Mapping[DeviceId, Mapping[int, CodedStep]],
    ) -> None:
        coding = run.coding
        assert coding is not None and run.pages == 1
        self.base, self.check_lease = coding.base, check_lease
        self._plain_end, self._steps = plain_end, steps
        sends = [step for own in steps.values() for step in own.values() if step.channel.outgoing]
        by_tcp = [step.channel.transport is TransportKind.TCP for step in sends]
        self._forwards = Counter(step.stage for step, tcp in zip(sends, by_tcp, strict=True) if tcp)
        self._feeds_nccl = {step.stage for step, tcp in zip(sends, by_tcp, strict=True) if not tcp}
        self._rewinders = {
            binding: Rewinder(HistoryRing(records.ring), records.extents, rank)
            for binding, rank in {step.source for step in sends if step.source}
            if (records := coding.records.get((binding.set_name, binding.rank)))
        }
        # The frames that wait to be passed on: one reference for each send that is still to come.
        self._kept: dict[tuple[Hashable, int], list[Frame]] = {}
        self._lock = threading.Lock()
        self._local = threading.local()

    def end(self, device: DeviceId, channel: Channel) -> "CodedEnd":
        return CodedEnd(self, self._plain_end(device, channel), device, self._steps[device])

    @property
    def coder(self) -> ChunkCoder:
        """The calling thread's. A lane may serve many channels, which then share its buffers."""
        if not hasattr(self._local, "coder"):
            self._local.coder = ChunkCoder()
        coder: ChunkCoder = self._local.coder
        return coder

    def needs_plain_bytes(self, step: CodedStep) -> bool:
        return step.table is not None or step.stage in self._feeds_nccl

    def keep(self, step: CodedStep, chunk: Chunk, frame: Frame) -> None:
        """Keeps a received frame for the sends that pass it on.

        A sink never waits for those, so it keeps only deltas, which are small, and encodes any
        other chunk again. Of a plain frame, a relay keeps only the width: the bytes are in a slot.
        """
        count = self._forwards[step.stage]
        if count and (step.table is None or frame.codec is Codec.DELTA):
            payload = _NOTHING if frame.codec is Codec.PLAIN else frame.payload.copy()
            with self._lock:
                self._kept[step.stage, chunk.start] = [frame._replace(payload=payload)] * count

    def take(self, step: CodedStep, chunk: Chunk) -> Frame | None:
        with self._lock:
            frames = self._kept.pop((step.stage, chunk.start), [])
            if len(frames) > 1:
                self._kept[step.stage, chunk.start] = frames[1:]
        return frames[0] if frames else None

    def base_of(self, step: CodedStep, chunk: Chunk, plain: Bytes) -> Bytes | None:
        """A source's chunk as it was at the base, if the history can still say."""
        if not (step.source and step.table and (rewinder := self._rewinders.get(step.source[0]))):
            return None
        base = self.coder.buffer("base", len(plain))
        base[:] = plain
        return base if rewinder.rewind(step.table, chunk.start, base) else None


class CodedEnd:
    """Like a `transport.ChannelEnd`, it moves each chunk through a buffer that the caller gives.

    With a `stream`, it packs and unpacks that buffer itself. With none, a sink of a run that has a
    base must put its present bytes of the chunk in the buffer before it calls `receive`.
    """

    def __init__(
        self, run: CodedChannels, end: PlainEnd, device: DeviceId, steps: Mapping[int, CodedStep]
    ) -> None:
        self._run, self._end, self._device, self._steps = run, end, device, steps

    def send(self, chunk: Chunk, address: int, size: int, stream: HostStream | None = None) -> None:
        run, step, plain = self._run, self._steps[chunk.step], _view(chunk, address, size)
        frame = run.take(step, chunk)
        if frame is None or frame.codec is Codec.PLAIN:
            if stream is not None:
                stream.pack(chunk.start, chunk.stop, address)
            width = frame.width if frame else _width(step.table, chunk)
            compress = bool(step.channel.options & HopOptions.COMPRESS)
            frame = run.coder.encode(plain, width, run.base_of(step, chunk, plain), compress)
        send_frame(self._end, chunk, frame)

    def receive(
        self, chunk: Chunk, address: int, size: int, stream: HostStream | None = None
    ) -> int:
        """Returns the bytes written to the stream. It writes none unless the frame is good."""
        run, step, plain = self._run, self._steps[chunk.step], _view(chunk, address, size)
        what = "frame"
        try:
            frame = receive_frame(self._end, chunk, plain, run.coder.buffer("payload", len(plain)))
            if frame.codec is Codec.DELTA and run.needs_plain_bytes(step):
                if run.base is None or step.table is None:
                    raise CorruptFrameError("it is a delta, and there is no base here")
                what = f"delta from version {run.base}"
                if stream is not None:
                    stream.pack(chunk.start, chunk.stop, address)
            if frame.codec is Codec.PLAIN or run.needs_plain_bytes(step):
                run.coder.decode(frame, plain)
        except CorruptFrameError as error:
            peer = step.channel.peer
            raise TensorwayError(
                f"{self._device} refused a {what} sent by {peer}: {error}"
            ) from None
        run.keep(step, chunk, frame)
        run.check_lease()
        return 0 if stream is None else stream.unpack(chunk.start, chunk.stop, address)


def _view(chunk: Chunk, address: int, size: int) -> Bytes:
    length = chunk.stop - chunk.start
    if length > size:
        raise TensorwayError(f"a slot of {size:,} bytes cannot hold a chunk of {length:,}")
    interface = {"version": 3, "data": (address, False), "typestr": "|u1", "shape": (length,)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _width(table: CopyTable | None, chunk: Chunk) -> int:
    """The size of the chunk's last elements. They are its narrowest, so it divides the length."""
    if table is None:  # a relay that NCCL feeds knows no dtype, and most weights have two bytes
        return 2 - (chunk.stop - chunk.start) % 2
    row = bisect_left(table.rows["start"], chunk.stop) - 1
    return int(table.rows["wire_itemsize"][row])
