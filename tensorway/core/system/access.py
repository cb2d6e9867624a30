"""The credentials of a daemon or a command: its tokens, and the certificates for gRPC."""

import hmac
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorway.core.errors import InputError
from tensorway.core.system.address import is_loopback


@dataclass(frozen=True)
class Credentials:
    """One process's credentials.

    `tls_ca` is the certificate authority that it trusts. A coordinator that has one also requires a
    certificate from whoever connects. `metrics_token` lets a caller read a daemon's metrics, and
    do nothing else.
    """

    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    tls_cert: bytes | None = field(default=None, repr=False)
    tls_key: bytes | None = field(default=None, repr=False)
    tls_ca: bytes | None = field(default=None, repr=False)
    metrics_token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for what, token in (("token", self.token), ("metrics token", self.metrics_token)):
            if token is not None and not (token and token.isascii() and token.isprintable()):
                raise InputError(f"the {what} must be one line of ASCII text, and not empty")
        if self.metrics_token is not None and self.token in (None, self.metrics_token):
            raise InputError("a daemon with a metrics token needs a token too, and a different one")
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
        return cls(
            _read_token(token_file, "TENSORWAY_TOKEN"),
            insecure,
            _read(tls_cert, "TENSORWAY_TLS_CERT"),
            _read(tls_key, "TENSORWAY_TLS_KEY"),
            _read(tls_ca, "TENSORWAY_TLS_CA"),
        )

    def with_metrics_token(self, file: str | None) -> "Credentials":
        """Add the token in the file, or else in the TENSORWAY_METRICS_TOKEN* variables, if any."""
        return replace(self, metrics_token=_read_token(file, "TENSORWAY_METRICS_TOKEN"))

    def admits(self, presented: str | bytes | None) -> bool:
        return self.token is None or _is_token(presented, self.token)

    def admits_to_metrics(self, presented: str | None) -> bool:
        own = self.metrics_token
        return self.admits(presented) or (own is not None and _is_token(presented, own))

    def check_listen(self, host: str, what: str) -> None:
        """Refuse to listen beyond loopback without a token, unless `insecure` is set."""
        if not (is_loopback(host) or self.token or self.insecure):
            raise InputError(
                f"{what} would listen on {host}, beyond loopback, with no secret: "
                "set TENSORWAY_TOKEN, or pass --token-file or --insecure"
            )


def _is_token(presented: str | bytes | None, token: str) -> bool:
    if not isinstance(presented, bytes):
        presented = (presented or "").encode(errors="replace")
    return hmac.compare_digest(presented, token.encode())


def _read_token(path: str | None, variable: str) -> str | None:
    if (saved := _read(path, f"{variable}_FILE")) is not None:
        return saved.decode("utf-8-sig", errors="replace").strip()
    return os.environ.get(variable, "").strip() or None


def _read(path: str | None, variable: str) -> bytes | None:
    path = path or os.environ.get(variable)
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
