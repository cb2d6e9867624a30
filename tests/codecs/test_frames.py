"""Coded frames with no process or socket: round trips, sizes, and a short seeded fuzz.

Set TENSORWAY_FUZZ_ROUNDS for a longer fuzz.
"""

import ctypes
import os
import struct

import ml_dtypes
import numpy as np
import pytest
import zstandard

from tensorway.backends.codecs.coder import ChunkCoder
from tensorway.backends.codecs.frames import (
    Codec,
    CorruptFrameError,
    receive_frame,
    send_frame,
)
from tensorway.backends.kernel import _native
from tensorway.core.plans.program import Chunk

ROUNDS = int(os.environ.get("TENSORWAY_FUZZ_ROUNDS", "1500"))
GUARD = 256


@pytest.fixture(params=[True, False], ids=["vectors", "plain"])
def any_build(request):
    _native.use_vectors(request.param)
    yield
    _native.use_vectors(True)


class Tape:
    """A channel end that writes to a byte string, or reads from one."""

    def __init__(self, data=b""):
        self.data = bytearray(data)

    def send(self, chunk, address, size):
        self.data += ctypes.string_at(address, chunk.stop - chunk.start)

    def receive(self, chunk, address, size):
        assert 0 < chunk.stop - chunk.start <= size
        if len(self.data) < size:
            raise EOFError
        ctypes.memmove(address, bytes(self.data[:size]), size)
        del self.data[:size]


def chunk_of(data):
    return Chunk(0, 0, 0, 0, 0, 0, data.nbytes)


def sent(new, base=None, compress=False):
    tape, old = Tape(), None if base is None else base.view(np.uint8)
    frame = ChunkCoder().encode(new.view(np.uint8), new.itemsize, old, compress)
    send_frame(tape, chunk_of(new), frame)
    return bytes(tape.data)


def received(data, base, coder=None):
    """Decodes between guard bytes, which must stay as they are whatever happens."""
    memory = np.full((2, base.nbytes + 2 * GUARD), 0xA5, np.uint8)
    plain, spare = memory[:, GUARD:-GUARD]
    plain[:] = base.view(np.uint8)
    try:
        (coder or ChunkCoder()).decode(
            receive_frame(Tape(data), chunk_of(base), plain, spare), plain
        )
    finally:
        assert (memory[:, :GUARD] == 0xA5).all() and (memory[:, -GUARD:] == 0xA5).all()
    return plain.tobytes()


def random_pair(rng):
    """Two versions of a chunk, with changes of any density and size, evenly or in bursts."""
    dtype = np.dtype(f"u{rng.choice([1, 2, 4, 8])}")
    count = int(rng.choice([1, 63, 64, 65, 1000, 5003]))
    old = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype) >> dtype.type(rng.integers(8))
    changed = rng.random(count) < rng.choice([0, 0.002, 0.05, 0.3])
    if rng.random() < 0.3:
        changed[(start := rng.integers(count)) : start + count // 8] = True
    sizes = np.frombuffer(rng.bytes(old.nbytes), dtype) >> dtype.type(
        rng.integers(8 * old.itemsize)
    )
    sizes = rng.choice([np.ones_like(old), sizes, np.full_like(old, np.iinfo(dtype).max // 2 + 1)])
    return old, np.where(changed, np.where(rng.random(count) < 0.5, old + sizes, old - sizes), old)


def adam_step(rate, count=1 << 18):
    rng = np.random.default_rng(0)
    masters = rng.normal(0, 0.02, count).astype(np.float32)
    update = (rate * rng.normal(0, 0.3, count)).astype(np.float32)
    return masters.astype(ml_dtypes.bfloat16), (masters + update).astype(ml_dtypes.bfloat16)


def test_every_frame_gives_back_the_senders_bytes(any_build):
    rng, codecs = np.random.default_rng(1), set()
    for _ in range(400):
        old, new = random_pair(rng)
        data = sent(new, old if rng.random() < 0.7 else None, compress=rng.random() < 0.5)
        assert received(data, old) == new.tobytes()
        assert len(data) <= new.nbytes + 16
        codecs.add((data[0], new.itemsize))
    assert len(codecs) == 3 * 4


def test_a_delta_is_the_same_with_and_without_vectors():
    rng = np.random.default_rng(2)
    pairs = [random_pair(rng) for _ in range(100)]
    with_vectors = [sent(new, old) for old, new in pairs]
    _native.use_vectors(False)
    try:
        assert [sent(new, old) for old, new in pairs] == with_vectors
    finally:
        _native.use_vectors(True)


def test_a_delta_written_by_hand_is_applied():
    """It pins the format, on which nodes of different releases must agree."""
    elements = np.arange(100, 108, dtype=np.uint16)
    # Lowest bit first. Class 0 has 1 change, of size 1. Its mean gap has 3 bits, so its Rice codes
    # have 2 low bits: the gap 5 is 0 1, then 1 0. The sign is negative.
    bits = "1" + "1000" + "0000001" + "110000" + "01" + "10" + "1" + "10000" * 7
    delta = bytes([255] * 7) + int(bits[::-1], 2).to_bytes(8, "little")
    scratch = np.empty(1024, np.uint8)
    assert _native.apply_delta(elements.view(np.uint8), 2, np.frombuffer(delta, np.uint8), scratch)
    assert elements.tolist() == [100, 101, 102, 103, 104, 104, 106, 107]


@pytest.mark.parametrize("rate", [1e-6, 4e-6])
def test_a_change_of_an_optimizer_step_takes_about_a_byte(rate):
    old, new = adam_step(rate)
    changes = np.count_nonzero(old.view(np.uint16) != new.view(np.uint16))
    assert 0.005 < changes / len(old) < 0.04
    assert len(sent(new, old)) < changes


def test_weights_compress_to_seven_tenths():
    weights, _ = adam_step(0)
    assert len(sent(weights, compress=True)) < 0.7 * weights.nbytes


@pytest.mark.parametrize("wrong", ["one other bit", "applied already"])
def test_a_delta_on_another_base_is_refused(wrong):
    old, new = adam_step(1e-6, 4096)
    base = new.copy() if wrong == "applied already" else old.copy()
    base.view(np.uint16)[7] ^= wrong == "one other bit"
    with pytest.raises(CorruptFrameError):
        received(sent(new, old), base)


@pytest.mark.parametrize(
    ("codec", "width", "length", "words"),
    [
        (Codec.DELTA, 2, 65, "claims 65 bytes for a chunk of 64"),
        (Codec.COMPRESSED, 2, (1 << 48) - 1, "claims 281,474,976,710,655 bytes"),
        (Codec.PLAIN, 2, 63, "claims 63 bytes"),
        (9, 2, 64, "codec 9"),
        (Codec.PLAIN, 0, 64, "elements of 0 bytes"),
    ],
)
def test_a_bad_descriptor_is_refused_before_its_payload_is_read(codec, width, length, words):
    descriptor = struct.pack("<BBHIQ", codec, width, *divmod(length, 1 << 32), 0)
    with pytest.raises(CorruptFrameError, match=words):
        received(descriptor, np.zeros(32, np.uint16))


@pytest.mark.parametrize("size", [1000, 4097, 1 << 24])
def test_a_frame_that_decompresses_to_another_size_is_refused(size):
    payload = zstandard.compress(bytes(size))
    data = struct.pack("<BBHIQ", Codec.COMPRESSED, 2, 0, len(payload), 0) + payload
    with pytest.raises(CorruptFrameError, match="decompress"):
        received(data, np.zeros(2048, np.uint16))


def damaged(rng, data):
    data, way = bytearray(data), rng.integers(5)
    at = int(rng.integers(len(data)))
    if way == 0:
        data[at] ^= 1 << rng.integers(8)
    elif way == 1:
        data[at : at + 8] = bytes([rng.choice([0, 255])] * 8)
    elif way == 2:
        data[16:] = rng.bytes(len(data) - 16)
    elif way == 3:
        data[16:] = data[16:at] + rng.bytes(rng.integers(4))
    else:
        data[0], data[1] = rng.integers(1, 4), rng.choice([1, 2, 4, 8])
    if way == 3 or rng.random() < 0.5:  # so that the damage gets past the descriptor
        data[2:8] = struct.pack("<HI", 0, len(data) - 16)
    return data


def test_a_damaged_frame_is_refused_or_still_gives_the_senders_bytes(any_build):
    rng, coder, refused = np.random.default_rng(3), ChunkCoder(), 0
    for _ in range(ROUNDS // 15):
        old, new = random_pair(rng)
        data = sent(new, old if rng.random() < 0.7 else None, compress=True)
        for _ in range(15):
            try:
                assert received(damaged(rng, data), old, coder) == new.tobytes()
            except (CorruptFrameError, EOFError):
                refused += 1
    assert refused > ROUNDS / 2
