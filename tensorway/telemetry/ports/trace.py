"""The trace port's protocol, in which each request and each answer is one line of JSON.

`Instruments` calls `serve_traces` for each connection. The token is checked before anything is
recorded.
"""

import json
from collections.abc import Callable
from typing import Any

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system.access import Credentials
from tensorway.telemetry.ports.server import LineConnection, RequestTooLargeError
from tensorway.telemetry.recording import check_duration

# A function that records for the given number of milliseconds, and returns a Chrome trace as one
# line of JSON.
Tracer = Callable[[float], str]


def serve_traces(connection: LineConnection, access: Credentials, tracer: Tracer) -> None:
    """Answers requests until the caller disconnects, or a request is too large or too slow."""
    while True:
        try:
            line = connection.read_line()
        except RequestTooLargeError as error:
            connection.write(_error(error))
            return
        except TimeoutError:
            connection.write(_error("no whole request arrived in time: end it with a newline"))
            return
        if not line:
            return
        try:
            answer = _answer(_parse(line), access, tracer)
        except TensorwayError as error:
            answer = _error(error)
        connection.write(answer)


def _parse(line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict):
        raise InputError('a request is one JSON object on one line, such as {"cmd": "PING"}')
    return request


def _answer(request: dict[str, Any], access: Credentials, tracer: Tracer) -> bytes:
    token = request.pop("token", None)
    if not access.admits(token if isinstance(token, str) else None):
        raise InputError('"token" is missing or wrong')
    command = request.pop("cmd", None)
    if command == "PING":
        _refuse_extra_keys(request)
        return b'{"status": "ok"}\n'
    if command == "TRACE":
        duration_ms = check_duration(request.pop("duration_ms", None))
        _refuse_extra_keys(request)
        return f'{{"status": "ok", "trace": {tracer(duration_ms)}}}\n'.encode()
    raise InputError('"cmd" is "PING" or "TRACE"')


def _refuse_extra_keys(request: dict[str, Any]) -> None:
    if request:
        raise InputError(f"this command has no key {next(iter(request))[:40]!r}")


def _error(cause: object) -> bytes:
    return json.dumps({"status": "error", "error": str(cause)}).encode() + b"\n"
