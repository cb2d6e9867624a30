"""Turns a chunk's bytes into a frame, and back. It does no I/O.

Every frame carries a checksum of the plain bytes, and `decode` returns only if it got those. So
neither a corrupt frame nor a wrong base can give wrong bytes.
"""

import numpy as np
import xxhash
import zstandard

from tensorway.backends.codecs.frames import Bytes, Codec, CorruptFrameError, Frame
from tensorway.backends.kernel import _native

# Weights hardly ever repeat, and the gain is in coding their exponents. So Zstandard is told to
# spend little on looking for matches, which also keeps it from taking short ones that do not pay.
_WINDOW_LOG = 17
_ZSTANDARD = zstandard.ZstdCompressionParameters.from_level(
    1, window_log=_WINDOW_LOG, hash_log=6, min_match=7
)
_DELTA_SLACK = 128  # the encoder stops this far from its buffer's end, or nearer


class ChunkCoder:
    """For one thread. A frame's payload may lie in its buffers, until the next call."""

    def __init__(self) -> None:
        self._buffers: dict[str, Bytes] = {}
        self._compressor = zstandard.ZstdCompressor(compression_params=_ZSTANDARD)
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << _WINDOW_LOG)

    def buffer(self, use: str, size: int) -> Bytes:
        if use not in self._buffers or len(self._buffers[use]) < size:
            self._buffers[use] = np.empty(size, np.uint8)
        return self._buffers[use][:size]

    def encode(self, chunk: Bytes, width: int, base: Bytes | None, compress: bool) -> Frame:
        """Gives a delta from `base` if that halves the chunk, and otherwise the whole chunk."""
        checksum = xxhash.xxh3_64_intdigest(chunk.data)
        if base is not None:
            delta = self.buffer("delta", len(chunk) // 2 + _DELTA_SLACK)
            length = _native.encode_delta(base, chunk, width, delta, self._bitmaps(chunk, width))
            if 0 <= length <= len(chunk) // 2:
                return Frame(Codec.DELTA, width, checksum, delta[:length])
        if compress and len(compressed := self._compress(chunk, width)) < len(chunk):
            return Frame(Codec.COMPRESSED, width, checksum, compressed)
        return Frame(Codec.PLAIN, width, checksum, chunk)

    def decode(self, frame: Frame, chunk: Bytes) -> None:
        """Fills `chunk`, which must hold a delta's base, or be a plain frame's payload."""
        if frame.codec is Codec.COMPRESSED:
            self._decompress(frame, chunk)
        elif frame.codec is Codec.DELTA:
            bitmaps = self._bitmaps(chunk, frame.width)
            if not _native.apply_delta(chunk, frame.width, frame.payload, bitmaps):
                raise CorruptFrameError("its changes do not fit the bytes that are here")
        if xxhash.xxh3_64_intdigest(chunk.data) != frame.checksum:
            raise CorruptFrameError("the bytes that it gives do not have the sender's checksum")

    def _bitmaps(self, chunk: Bytes, width: int) -> Bytes:
        """Returns the kernel's scratch: `TW_CLASSES` + 1 bitmaps of `tw_bitmap_pitch` words."""
        return self.buffer("bitmaps", 9 * (len(chunk) // width // 64 + 9) * 8)

    def _compress(self, chunk: Bytes, width: int) -> Bytes:
        planes = self.buffer("planes", len(chunk))
        _native.split_planes(planes, chunk, width)
        stream, parts = self._compressor.compressobj(size=len(chunk)), []
        for plane in planes.reshape(width, -1):  # each gets blocks, and so codes, of its own
            parts += [stream.compress(plane.data), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
        return np.frombuffer(b"".join([*parts, stream.flush()]), np.uint8)

    def _decompress(self, frame: Frame, chunk: Bytes) -> None:
        planes = self.buffer("planes", len(chunk) + 1)  # a byte more shows a frame that is too long
        try:
            size = self._decompressor.stream_reader(frame.payload.data).readinto(planes.data)
        except zstandard.ZstdError as error:
            raise CorruptFrameError(f"it cannot be decompressed: {error}") from None
        if size != len(chunk):
            raise CorruptFrameError(f"it does not decompress to the chunk's {len(chunk):,} bytes")
        _native.join_planes(chunk, planes[:size], frame.width)
