"""The bytes on a data connection, without any I/O. docs/backends.md lays them out."""

import hmac
import secrets
import struct
from collections.abc import Generator
from functools import lru_cache
from typing import NamedTuple

from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.program import Chunk
from tensorway.core.tensors.layout import digest_of

MAGIC = b"TWAY\x00\x00\x00\x01"  # ends in the version of this format
NONCE_SIZE = 16
PROOF_SIZE = 32
CHALLENGE_SIZE = len(MAGIC) + NONCE_SIZE
MAX_KEY_SIZE = 1024

CHANNEL = "channel"  # the kind of connection that carries chunks
OPENED = b"O"
FINISHED = b"F"

_OPEN = struct.Struct("<HH")
_FRAME = struct.Struct("<QiIqq")


class RefusedError(ConnectionError):
    """The peer is not one of ours, so trying again cannot help."""


class Reply(NamedTuple):
    """The listener sends `send`, then reads exactly `read` bytes."""

    send: bytes
    read: int


class Opening(NamedTuple):
    kind: str
    key: bytes


def _proof(token: str | None, role: bytes, challenge: bytes, nonce: bytes) -> bytes:
    return hmac.digest((token or "").encode(), role + challenge + nonce, "sha256")


def answer(token: str | None, challenge: bytes) -> tuple[bytes, bytes]:
    """What a caller sends, and the proof that it must get back."""
    if not challenge.startswith(MAGIC):
        raise RefusedError("it is not a Tensorway worker of this version")
    nonce = secrets.token_bytes(NONCE_SIZE)
    sent = nonce + _proof(token, b"caller", challenge, nonce)
    return sent, _proof(token, b"listener", challenge, nonce)


def greet(token: str | None) -> Generator[Reply, bytes, None]:
    """The listener's half. The caller proves first, so a stranger gets nothing to guess against."""
    challenge = MAGIC + secrets.token_bytes(NONCE_SIZE)
    answered = yield Reply(challenge, NONCE_SIZE + PROOF_SIZE)
    nonce, proof = answered[:NONCE_SIZE], answered[NONCE_SIZE:]
    if not hmac.compare_digest(proof, _proof(token, b"caller", challenge, nonce)):
        yield Reply(bytes(PROOF_SIZE), 0)
        raise RefusedError("the caller does not have the token")
    yield Reply(_proof(token, b"listener", challenge, nonce), 0)


def open_request(kind: str, key: bytes) -> bytes:
    return _OPEN.pack(len(kind), len(key)) + kind.encode("ascii") + key


def read_opening() -> Generator[Reply, bytes, Opening]:
    kind_size, key_size = _OPEN.unpack((yield Reply(b"", _OPEN.size)))
    if not 0 < kind_size <= kind_size + key_size <= MAX_KEY_SIZE:
        raise RefusedError("the caller's request is malformed")
    body = yield Reply(b"", kind_size + key_size)
    return Opening(body[:kind_size].decode("ascii", "replace"), body[kind_size:])


def channel_key(attempt: int, sender: DeviceId, receiver: DeviceId, stripe: int) -> bytes:
    return attempt.to_bytes(8, "little") + _channel_digest(sender, receiver, stripe)


def attempt_of(key: bytes) -> int:
    return int.from_bytes(key[:8], "little")


@lru_cache(maxsize=4096)
def _channel_digest(sender: DeviceId, receiver: DeviceId, stripe: int) -> bytes:
    return digest_of(*(str(part).encode() for part in (sender, receiver, stripe)))


def frame_header(attempt: int, chunk: Chunk) -> bytes:
    """A receiver never parses one: it knows what must come, and compares."""
    return _FRAME.pack(attempt, chunk.flow, chunk.edge, chunk.start, chunk.stop)
