"""The two ways in which `Updater` reaches an engine: over HTTP, or as a `vllm.LLM` object."""

import contextlib
import http.client
import json
from typing import Any, Protocol
from urllib.parse import urlsplit

from tensorway.adapters.vllm.protocol import WORKER_METHOD
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError

_CONNECT_SECONDS = 10.0
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class Handle(Protocol):
    def run_step(self, arguments: dict[str, Any], timeout: float) -> list[dict[str, Any]]:
        """Call `WORKER_METHOD` in each worker, and return their replies."""

    def pause(self, mode: str, timeout: float) -> None:
        """Stop generating, and drop whatever was cached from the present weights."""

    def resume(self, version: int, timeout: float) -> None:
        """Record the version that the engine now has, and go on generating."""


def handle_of(engine: Any) -> Handle:
    if isinstance(engine, str):
        return ServerHandle(engine)
    if hasattr(engine, "llm_engine"):
        return LLMHandle(engine)
    raise InputError(f"an engine is the URL of a vLLM server, or a vllm.LLM, not {engine!r}")


class ServerHandle:
    def __init__(self, url: str) -> None:
        self._url = url
        try:
            parts = urlsplit(url)
            parts.port  # noqa: B018 - raises if it is not a number
        except ValueError as error:
            raise InputError(f"{url!r} is not a URL: {error}") from None
        if parts.scheme not in _CONNECTIONS or not parts.hostname:
            raise InputError(f"a server's URL looks like 'http://HOST:8000', not {url!r}")
        self._connection_class = _CONNECTIONS[parts.scheme]
        self._host, self._path = parts.netloc, parts.path.rstrip("/")

    def run_step(self, arguments: dict[str, Any], timeout: float) -> list[dict[str, Any]]:
        body = {"method": WORKER_METHOD, "kwargs": arguments}
        return list(self._post("/collective_rpc", timeout, body)["results"])

    def pause(self, mode: str, timeout: float) -> None:
        self._post(f"/pause?mode={mode}&clear_cache=true", timeout)

    def resume(self, version: int, timeout: float) -> None:
        self._post("/update_weight_version", timeout, {"new_version": str(version)})
        self._post("/resume", timeout)

    def _post(self, endpoint: str, timeout: float, body: Any = None) -> Any:
        what, headers = f"POST {self._url}{endpoint}", {"Content-Type": "application/json"}
        connection = self._connection_class(self._host, timeout=min(timeout, _CONNECT_SECONDS))
        try:
            with contextlib.closing(connection):
                connection.connect()
                connection.sock.settimeout(timeout)
                connection.request("POST", self._path + endpoint, json.dumps(body or {}), headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            if response.status == http.client.OK:
                return json.loads(text)
        except TimeoutError:
            raise WaitTimeoutError(f"{what} was not answered in time") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise TensorwayError(f"{what} failed: {error!r}") from None
        if response.status == http.client.NOT_FOUND:
            raise InputError(
                f"{what} was not found: give the server's URL without /v1, and start the server "
                "with VLLM_SERVER_DEV_MODE=1"
            )
        raise TensorwayError(f"{what} failed with status {response.status}: {text[:2000]}")


class LLMHandle:
    """An `LLM` generates only inside its own calls, so there is nothing to stop or start."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def run_step(self, arguments: dict[str, Any], timeout: float) -> list[dict[str, Any]]:
        return list(self._llm.collective_rpc(WORKER_METHOD, timeout, kwargs=arguments))

    def pause(self, mode: str, timeout: float) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise TensorwayError("vLLM could not reset its prefix cache")
        self._llm.llm_engine.reset_encoder_cache()

    def resume(self, version: int, timeout: float) -> None:
        self._llm.update_weight_version(str(version))
