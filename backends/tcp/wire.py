"""The handshake and the open request of a data connection, without any I/O.

The dialer and the listener send these bytes, and docs/backends.md lays them out. Workers of release
0.1.0 expect exactly them. The chunks that follow are framed by `frames`.
"""

import hmac
import secrets
import struct
from collections.abc import Generator
from functools import lru_cache
from typing import NamedTuple

from tensorway.core.cluster.topology import DeviceId
from tensorway.core.tensors.layout import digest_of

MAGIC = b"TWAY\x00\x00\x00\x01"  # the last four bytes are the version of this format
NONCE_SIZE = 16
PROOF_SIZE = 32
CHALLENGE_SIZE = len(MAGIC) + NONCE_SIZE
MAX_KEY_SIZE = 1024

CHANNEL = "channel"  # the kind of connection that carries chunks
# The listener's two replies: it accepts an open request, and it has read all of a run's chunks.
OPENED = b"O"
FINISHED = b"F"

_OPEN = struct.Struct("<HH")


class RefusedError(ConnectionError):
    """The peer lacks the token or speaks another protocol, so trying again cannot help."""


class ListenerStep(NamedTuple):
    """The listener sends `send`, then reads exactly `read` bytes."""

    send: bytes
    read: int


class OpenRequest(NamedTuple):
    kind: str
    key: bytes


def _proof(token: str | None, role: bytes, challenge: bytes, nonce: bytes) -> bytes:
    return hmac.digest((token or "").encode(), role + challenge + nonce, "sha256")


def answer(token: str | None, challenge: bytes) -> tuple[bytes, bytes]:
    """Returns the caller's answer to a challenge, and the proof that must come back."""
    if not challenge.startswith(MAGIC):
        raise RefusedError("it is not a Tensorway worker of this version")
    nonce = secrets.token_bytes(NONCE_SIZE)
    sent = nonce + _proof(token, b"caller", challenge, nonce)
    return sent, _proof(token, b"listener", challenge, nonce)


def listener_handshake(token: str | None) -> Generator[ListenerStep, bytes, None]:
    """The listener's half of the handshake.

    The caller proves the token first. So a stranger never receives an HMAC against which it could
    test guesses of the token.
    """
    challenge = MAGIC + secrets.token_bytes(NONCE_SIZE)
    answered = yield ListenerStep(challenge, NONCE_SIZE + PROOF_SIZE)
    nonce, proof = answered[:NONCE_SIZE], answered[NONCE_SIZE:]
    if not hmac.compare_digest(proof, _proof(token, b"caller", challenge, nonce)):
        yield ListenerStep(bytes(PROOF_SIZE), 0)
        raise RefusedError("the caller does not have the token")
    yield ListenerStep(_proof(token, b"listener", challenge, nonce), 0)


def open_request(kind: str, key: bytes) -> bytes:
    return _OPEN.pack(len(kind), len(key)) + kind.encode("ascii") + key


def read_open_request() -> Generator[ListenerStep, bytes, OpenRequest]:
    kind_size, key_size = _OPEN.unpack((yield ListenerStep(b"", _OPEN.size)))
    if not 0 < kind_size <= kind_size + key_size <= MAX_KEY_SIZE:
        raise RefusedError("the caller's request is malformed")
    body = yield ListenerStep(b"", kind_size + key_size)
    return OpenRequest(body[:kind_size].decode("ascii", "replace"), body[kind_size:])


def channel_key(attempt: int, sender: DeviceId, receiver: DeviceId, stripe: int) -> bytes:
    """Names one channel of one attempt. Both ends work out the same key."""
    return attempt.to_bytes(8, "little") + _channel_digest(sender, receiver, stripe)


def attempt_of(key: bytes) -> int:
    return int.from_bytes(key[:8], "little")


@lru_cache(maxsize=4096)
def _channel_digest(sender: DeviceId, receiver: DeviceId, stripe: int) -> bytes:
    return digest_of(*(str(part).encode() for part in (sender, receiver, stripe)))
