"""The frames that carry chunks on a channel's connection.

`TcpChannelEnd` owns the connection and hands each chunk to a frame format. It knows nothing of a
frame's layout, so another format is another class with the same `transfer` method. Both ends must
use the same format, and a worker of release 0.1.0 knows only `PlainFrames` (see `core.release`).
"""

import struct
from collections.abc import Callable

from tensorway.backends.kernel import _native
from tensorway.core.plans.program import Chunk

# attempt, flow, edge, start, stop. The copy kernel needs start and stop to come last, because it
# fills them in itself when one call moves several frames.
_HEADER = struct.Struct("<QiIqq")


class PlainFrames:
    """One frame for each chunk: a header, and then the chunk's bytes as they are.

    The receiver never parses a header. It builds the one that its own program says must come next,
    and writes nothing unless exactly those bytes arrive. So a peer cannot choose an address or a
    length.
    """

    def __init__(self, attempt: int, outgoing: bool) -> None:
        self._attempt, self._outgoing = attempt, outgoing

    def transfer(
        self,
        fd: "int | _native.Tunnel",
        first: Chunk,
        stop: int,
        slot: tuple[int, int],
        stream: bytes,
        bypass_cache: bool,
        deadline: float,
        tick: Callable[[int], float],
        frame_ends: int,
    ) -> int:
        """Sends or receives the chunks from `first` up to byte `stop`.

        The other arguments and the result are those of `_native.transfer`. An unexpected frame
        raises ConnectionError.
        """
        header = _HEADER.pack(self._attempt, first.flow, first.edge, first.start, first.stop)
        return _native.transfer(
            fd,
            self._outgoing,
            header,
            stream,
            first.start,
            stop,
            *slot,
            bypass_cache,
            deadline,
            tick,
            frame_ends,
        )
