"""The routes of a daemon's HTTP port: health, metrics and wait counters.

`Instruments` gives `HttpRoutes.serve` to the port's server. If the daemon has a token, every route
but /healthz requires it. /metrics also accepts the metrics token.
"""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from tensorway.core.system.access import Credentials
from tensorway.telemetry.counters import Snapshot
from tensorway.telemetry.ports.server import CallerConnection, RequestTooLargeError

_TEXT = "text/plain; charset=utf-8"
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class HttpRoutes:
    access: Credentials
    counters: Callable[[], Snapshot]
    metrics: Callable[[], bytes]

    def serve(self, connection: CallerConnection) -> None:
        """Answers one request, after which the server closes the connection.

        No route reads a body.
        """
        connection.write(_RequestHandler(self, connection.reader).answer())

    def route(self, path: str) -> tuple[str, bytes] | None:
        """Returns the content type and the content for `path`, or None if it is no route."""
        match path:
            case "/healthz":
                return _TEXT, b"ok\n"
            case "/metrics":
                return _PROMETHEUS, self.metrics()
            case "/handler/ping":
                return _TEXT, b"pong"
            case "/handler/wait_counter_values":
                return "application/json", json.dumps(self.counters()).encode()
        return None


class _RequestHandler(BaseHTTPRequestHandler):
    """Parses one request with http.server, and collects the answer in memory.

    It skips the base class's constructor, which would read the socket directly and so bypass the
    limits of `CallerConnection`.
    """

    # With the default, HTTP/0.9, a malformed request would get an answer with no status line.
    default_request_version = "HTTP/1.0"
    error_content_type = _TEXT
    error_message_format = "%(code)d %(message)s\n"
    requestline = request_version = command = ""

    def __init__(self, routes: HttpRoutes, reader: io.BufferedIOBase) -> None:
        self._routes = routes
        self.rfile = reader
        self.wfile = self._written = io.BytesIO()

    def answer(self) -> bytes:
        try:
            self.handle_one_request()
        except RequestTooLargeError as error:
            self.send_error(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, str(error))
        return self._written.getvalue()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        access = self._routes.access
        admits = access.admits_to_metrics if path == "/metrics" else access.admits
        if path != "/healthz" and not admits(self._token()):
            self._send(HTTPStatus.UNAUTHORIZED, _TEXT, b"send Authorization: Bearer TOKEN\n")
        elif found := self._routes.route(path):
            self._send(HTTPStatus.OK, *found)
        else:
            paths = b"/healthz, /metrics, /handler/ping and /handler/wait_counter_values"
            self._send(HTTPStatus.NOT_FOUND, _TEXT, b"the routes are %s\n" % paths)

    do_POST = do_HEAD = do_GET

    def version_string(self) -> str:
        return "tensorway"

    def log_message(self, format: str, *args: object) -> None:
        pass  # Scrapes and health probes would flood the log.

    def _token(self) -> str | None:
        scheme, _, token = str(self.headers.get("Authorization", "")).partition(" ")
        return token.strip() if scheme.lower() == "bearer" else None

    def _send(self, status: HTTPStatus, content_type: str, content: bytes) -> None:
        self.send_response(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
