"""The credentials of a daemon or a command: the shared token, and the certificates for gRPC."""

import hmac
import os
from dataclasses import dataclass, field
from pathlib import Path

from tensorway.core.errors import InputError
from tensorway.core.system.address import is_loopback


@dataclass(frozen=True)
class Credentials:
    """One process's credentials.

    `tls_ca` is the certificate authority that it trusts. A coordinator that has one also requires a
    certificate from whoever connects.
    """

    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    tls_cert: bytes | None = field(default=None, repr=False)
    tls_key: bytes | None = field(default=None, repr=False)
    tls_ca: bytes | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        token = self.token
        if token is not None and not (token and token.isascii() and token.isprintable()):
            raise InputError("the token must be one line of ASCII text, and not empty")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InputError("--tls-cert and --tls-key go together")

    @classmethod
    def load(
        cls,
        *,
        token_file: str | None = None,
        insecure: bool = False,
        tls_cert: str | None = None,
        tls_key: str | None = None,
        tls_ca: str | None = None,
    ) -> "Credentials":
        """Read the named files, or else the TENSORWAY_TOKEN* and TENSORWAY_TLS_* variables."""
        saved = _read(token_file, "TENSORWAY_TOKEN_FILE")
        token = os.environ.get("TENSORWAY_TOKEN", "").strip() or None
        if saved is not None:
            token = saved.decode("utf-8-sig", errors="replace").strip()
        return cls(
            token,
            insecure,
            _read(tls_cert, "TENSORWAY_TLS_CERT"),
            _read(tls_key, "TENSORWAY_TLS_KEY"),
            _read(tls_ca, "TENSORWAY_TLS_CA"),
        )

    def admits(self, presented: str | bytes | None) -> bool:
        if self.token is None:
            return True
        if not isinstance(presented, bytes):
            presented = (presented or "").encode(errors="replace")
        return hmac.compare_digest(presented, self.token.encode())

    def check_listen(self, host: str, what: str) -> None:
        """Refuse to listen beyond loopback without a token, unless `insecure` is set."""
        if not (is_loopback(host) or self.token or self.insecure):
            raise InputError(
                f"{what} would listen on {host}, beyond loopback, with no secret: "
                "set TENSORWAY_TOKEN, or pass --token-file or --insecure"
            )


def _read(path: str | None, variable: str) -> bytes | None:
    path = path or os.environ.get(variable)
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
