"""A coded frame, and how it crosses a channel.

Each chunk of a coded run travels as a descriptor, and then a payload of the length that it gives.
Both are sent as if they were chunks, so a transport needs to know nothing of codecs. The length is
the only number that a receiver takes from its peer, and it may not exceed the chunk's own.
"""

import struct
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import TensorwayError
from tensorway.core.plans.program import Chunk

Bytes = NDArray[np.uint8]

# The codec, the width, the payload's length as its high 16 and its low 32 bits, and the checksum.
_DESCRIPTOR = struct.Struct("<BBHIQ")


class PlainEnd(Protocol):
    """The part of a `transport.ChannelEnd` that frames need."""

    def send(self, chunk: Chunk, address: int, size: int) -> None: ...

    def receive(self, chunk: Chunk, address: int, size: int) -> None: ...


class Codec(IntEnum):
    PLAIN = 1  # the chunk's bytes as they are
    COMPRESSED = 2  # its byte planes, as one Zstandard frame
    DELTA = 3  # its changes since the base: see `kernel/deltas.c`


class Frame(NamedTuple):
    codec: Codec
    width: int  # the bytes of one element
    checksum: int  # of the chunk's plain bytes
    payload: Bytes


class CorruptFrameError(TensorwayError):
    """A frame cannot be decoded, or does not give the sender's bytes. The message says which."""


def send_frame(end: PlainEnd, chunk: Chunk, frame: Frame) -> None:
    length = divmod(len(frame.payload), 1 << 32)
    packed = _DESCRIPTOR.pack(frame.codec, frame.width, *length, frame.checksum)
    descriptor = np.frombuffer(packed, np.uint8)
    end.send(*_part(chunk, 0, descriptor))
    if len(frame.payload):
        end.send(*_part(chunk, 1, frame.payload))


def receive_frame(end: PlainEnd, chunk: Chunk, plain: Bytes, spare: Bytes) -> Frame:
    """Receives a plain payload into `plain`, and any other into `spare`. Both fit the chunk."""
    descriptor = np.empty(_DESCRIPTOR.size, np.uint8)
    end.receive(*_part(chunk, 0, descriptor))
    codec, width, high, low, checksum = _DESCRIPTOR.unpack(descriptor.data)
    length, size = high << 32 | low, chunk.stop - chunk.start
    if not Codec.PLAIN <= codec <= Codec.DELTA or width not in (1, 2, 4, 8) or size % width:
        raise CorruptFrameError(f"it names codec {codec} and elements of {width} bytes")
    if length > size or (codec == Codec.PLAIN and length < size):
        raise CorruptFrameError(f"it claims {length:,} bytes for a chunk of {size:,}")
    payload = (plain if codec == Codec.PLAIN else spare)[:length]
    if length:
        end.receive(*_part(chunk, 1, payload))
    return Frame(Codec(codec), width, checksum, payload)


def _part(chunk: Chunk, number: int, data: Bytes) -> tuple[Chunk, int, int]:
    part = chunk._replace(number=2 * chunk.number + number, stop=chunk.start + len(data))
    return part, data.ctypes.data, len(data)
