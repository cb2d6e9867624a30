"""The handshake, the open request and the frames of a data connection, without any I/O.

The dialer and the listener send these bytes, and docs/backends.md lays them out.

A proof of the token is **bound**: it also covers the listener's node and port, and the TLS session
if there is one. So whoever is dialled by mistake cannot pass it on to open another worker. Workers
of release 0.1.0 know only the unbound proof, which is the one with an empty binding.
"""

import hmac
import secrets
import struct
from collections.abc import Generator
from functools import lru_cache
from typing import NamedTuple

from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.program import Chunk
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

# The caller sends this in place of its answer, and the handshake then begins again inside TLS.
START_TLS = b"TWAY start TLS".ljust(NONCE_SIZE + PROOF_SIZE)

_OPEN = struct.Struct("<HH")
_FRAME = struct.Struct("<QiIqq")  # kernel/lane.c builds the same header


class RefusedError(ConnectionError):
    """The peer lacks the token or speaks another protocol, so trying again cannot help."""


class ListenerStep(NamedTuple):
    """The listener sends `send`, then reads exactly `read` bytes.

    With `start_tls`, it runs the TLS handshake instead, and "reads" the session's binding.
    """

    send: bytes
    read: int
    start_tls: bool = False


class OpenRequest(NamedTuple):
    kind: str
    key: bytes


def binding_of(node: str, port: int, session: bytes = b"") -> bytes:
    return f"{node}/{port}/".encode() + session


def answer(token: str | None, challenge: bytes, binding: bytes = b"") -> tuple[bytes, bytes]:
    """Returns the caller's answer to a challenge, and the proof that must come back."""
    check_challenge(challenge)
    nonce = secrets.token_bytes(NONCE_SIZE)
    covered = challenge + nonce + binding
    return nonce + _proof(token, b"caller", covered), _proof(token, b"listener", covered)


def check_challenge(challenge: bytes) -> None:
    if not challenge.startswith(MAGIC):
        raise RefusedError("it is not a Tensorway worker of this version")


def listener_handshake(
    token: str | None, node: str, port: int
) -> Generator[ListenerStep, bytes, None]:
    """The listener's half of the handshake.

    The caller proves the token first. So a stranger never receives an HMAC against which it could
    test guesses of the token.
    """
    bindings = [binding_of(node, port), b""]
    challenge, answered = yield from _challenge()
    if answered == START_TLS:
        bindings = [binding_of(node, port, (yield ListenerStep(b"", 0, start_tls=True)))]
        challenge, answered = yield from _challenge()
    nonce, proof = answered[:NONCE_SIZE], answered[NONCE_SIZE:]
    for covered in (challenge + nonce + binding for binding in bindings):
        if hmac.compare_digest(proof, _proof(token, b"caller", covered)):
            yield ListenerStep(_proof(token, b"listener", covered), 0)
            return
    yield ListenerStep(bytes(PROOF_SIZE), 0)
    raise RefusedError("the caller does not have the token")


def _challenge() -> Generator[ListenerStep, bytes, tuple[bytes, bytes]]:
    challenge = MAGIC + secrets.token_bytes(NONCE_SIZE)
    return challenge, (yield ListenerStep(challenge, NONCE_SIZE + PROOF_SIZE))


def _proof(token: str | None, role: bytes, covered: bytes) -> bytes:
    return hmac.digest((token or "").encode(), role + covered, "sha256")


def open_request(kind: str, key: bytes) -> bytes:
    return _OPEN.pack(len(kind), len(key)) + kind.encode("ascii") + key


def read_open_request() -> Generator[ListenerStep, bytes, OpenRequest]:
    kind_size, key_size = _OPEN.unpack((yield ListenerStep(b"", _OPEN.size)))
    if not 0 < kind_size <= kind_size + key_size <= MAX_KEY_SIZE:
        raise RefusedError("the caller's request is malformed")
    body = yield ListenerStep(b"", kind_size + key_size)
    return OpenRequest(body[:kind_size].decode("ascii", "replace"), body[kind_size:])


def frame_header(attempt: int, chunk: Chunk) -> bytes:
    """Returns what goes before a chunk's bytes.

    The receiver never parses a header. It builds the one that its own program says must come next,
    and writes nothing unless exactly those bytes arrive. So a peer cannot choose an address or a
    length.
    """
    return _FRAME.pack(attempt, chunk.flow, chunk.edge, chunk.start, chunk.stop)


def channel_key(attempt: int, sender: DeviceId, receiver: DeviceId, stripe: int) -> bytes:
    """Names one channel of one attempt. Both ends work out the same key."""
    return attempt.to_bytes(8, "little") + _channel_digest(sender, receiver, stripe)


def inbox_key(key: bytes, is_encrypted: bool) -> bytes:
    """Keeps plain connections from ever being matched with a channel that must be encrypted."""
    return key + bytes([is_encrypted])


def attempt_of(key: bytes) -> int:
    return int.from_bytes(key[:8], "little")


@lru_cache(maxsize=4096)
def _channel_digest(sender: DeviceId, receiver: DeviceId, stripe: int) -> bytes:
    return digest_of(*(str(part).encode() for part in (sender, receiver, stripe)))
