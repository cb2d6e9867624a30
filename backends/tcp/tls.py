"""TLS 1.3 for data connections, from the standard library.

Both ends show a certificate that the cluster's CA has signed, and the caller checks that the
listener's holds the address that it dialled. The dialer and the listener run the handshake.
"""

import contextlib
import os
import socket
import ssl
from collections.abc import Iterator
from typing import Any, cast

from tensorway.core.errors import InputError
from tensorway.core.system import linux
from tensorway.core.system.access import Credentials

_NOT_READY = (ssl.SSLWantReadError, ssl.SSLWantWriteError)


class TlsSocket(ssl.SSLSocket):
    """Behaves as a plain non-blocking socket does, so that other code need not tell them apart."""

    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        try:
            return super().recv(buflen, flags)
        except _NOT_READY:
            raise BlockingIOError from None

    def shutdown(self, how: int) -> None:
        # The inherited method first turns TLS off, and another thread could then send in the clear.
        socket.socket.shutdown(self, how)

    def carry(self, view: memoryview, outgoing: bool) -> int:
        """Moves what it can without waiting. See `_native.Tunnel`."""
        move, done = self.send if outgoing else self.recv_into, 0
        try:
            while done < len(view) and (count := move(view[done:])):
                done += count
        except _NOT_READY:
            return done or -1
        return done

    def session_binding(self) -> bytes:
        """Returns the caller's Finished message, which only this session's two ends can know."""
        binding = self.get_channel_binding("tls-unique")
        if not binding:
            raise ConnectionError("the TLS session has no channel binding")
        return binding


class Tls:
    """A worker's certificate, and the CA that it trusts."""

    def __init__(self, access: Credentials) -> None:
        self._caller = _context(ssl.PROTOCOL_TLS_CLIENT, access)
        self._listener = _context(ssl.PROTOCOL_TLS_SERVER, access)
        # Connections are pooled, so no session is ever resumed.
        self._listener.num_tickets = 0

    def wrap(self, connection: socket.socket, dialled: str | None = None) -> TlsSocket:
        """Takes over a connection, which is the caller's if `dialled` is given."""
        context = self._listener if dialled is None else self._caller
        wrapped = context.wrap_socket(
            connection, dialled is None, do_handshake_on_connect=False, server_hostname=dialled
        )
        return cast(TlsSocket, wrapped)


def why_no_tls(access: Credentials) -> str:
    """Returns why a process with these credentials cannot encrypt, in the form of `Node.no_tls`."""
    missing = [
        flags
        for flags, value in (
            ("--tls-cert, --tls-key", access.tls_cert),
            ("--tls-ca", access.tls_ca),
        )
        if value is None
    ]
    if missing:
        return f"has no certificate for that: its agent lacks {', '.join(missing)}"
    try:
        _context(ssl.PROTOCOL_TLS_CLIENT, access)
    except (ssl.SSLError, ValueError) as error:
        return f"cannot load its --tls-cert, --tls-key and --tls-ca: {error}"
    return ""


def check_certificate(access: Credentials, address: str) -> None:
    """Raises InputError unless peers that dial `address` could accept this process's certificate.

    It shakes hands with itself in memory. Peers may trust another CA than it does, so here it also
    trusts its own certificate.
    """
    assert access.tls_cert is not None
    caller, listener = (
        _context(side, access) for side in (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER)
    )
    caller.load_verify_locations(cadata=access.tls_cert.decode("ascii", "ignore"))
    caller.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    near = caller.wrap_bio(back, there, server_hostname=address)
    try:
        for end in (near, listener.wrap_bio(there, back, server_side=True), near):
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        raise InputError(
            f"peers that dial {address} would refuse --tls-cert: {explain(error)}"
        ) from None


def explain(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message
    return (error.reason or str(error)).replace("_", " ").lower()


def _context(side: Any, access: Credentials) -> ssl.SSLContext:
    assert access.tls_cert is not None and access.tls_key is not None and access.tls_ca is not None
    context = ssl.SSLContext(side)
    context.sslsocket_class = TlsSocket
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.hostname_checks_common_name = False
    context.load_verify_locations(cadata=access.tls_ca.decode("ascii", "ignore"))
    with _as_file(access.tls_cert + b"\n" + access.tls_key) as path:
        # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(path, password="")
    return context


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` reads a key only from a path. This one is in memory, so the key reaches no disk."""
    with os.fdopen(linux.memfd_create("key", linux.MFD_CLOEXEC), "wb") as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"
