"""`Updater`, with which a trainer updates any number of vLLM engines in one call.

Each engine first makes a set ready. One `Client.copy` then fills all those sets, because pulls that
began at slightly different times would each cross the network. Last, each engine takes the version
from its set. An engine that fails at any step drops out, and the others go on.
"""

import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tensorway.adapters.vllm.handles import Handle, handle_of
from tensorway.adapters.vllm.protocol import WORKER_METHOD, replica_name
from tensorway.client import Client, CopyResult
from tensorway.client.rpc.calls import seconds
from tensorway.core.arguments import whole_number
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError, listed
from tensorway.core.limits import check_name

_PAUSE_MODES = ("keep", "wait", "abort")
# The others wait for an engine's first answer, so one that hangs is not given the whole timeout.
_FIRST_ANSWER_SECONDS = 90.0
# A worker's own timeout ends first, so that its error can say what it was waiting for.
_ANSWER_MARGIN_SECONDS = 10.0


@dataclass(frozen=True)
class UpdateResult:
    """How one engine's update ended.

    - `version` is the version that the engine now generates with, or None if it failed.
    - `error` says why it failed, or is None.
    - `paused_seconds` is how long it was kept from generating, if it succeeded.
    - `copy` is the result of the broadcast, which all the engines share.
    """

    version: int | None
    error: TensorwayError | None
    paused_seconds: float = 0.0
    copy: CopyResult | None = field(default=None, repr=False)


class Updater:
    """Updates vLLM engines with the versions of the set `source`. Use it in one process only.

    - `engines` maps a name for each engine to the URL of its server, or to a `vllm.LLM`. A list
      gets the names `SOURCE-vllm-0`, `SOURCE-vllm-1` and so on. Between updates, you may add to and
      remove from the attribute `engines`, which is such a mapping.
    - With `prefetch`, a version first goes into host memory beside each engine while it generates.
      Without, it goes straight into the weights during the pause.
    - `pause` says what becomes of running requests: "keep", "wait" or "abort", as in vLLM.
    - `timeout` is how many seconds each step of an update may take.
    """

    def __init__(
        self,
        client: Client,
        source: str,
        engines: Mapping[str, Any] | Iterable[Any],
        *,
        prefetch: bool = True,
        pause: str = "keep",
        timeout: float | None = None,
    ) -> None:
        check_name(source, "a set's name")
        if pause not in _PAUSE_MODES:
            raise InputError(f"pause is one of {listed(_PAUSE_MODES)}, not {pause!r}")
        if not isinstance(engines, Mapping):
            one = isinstance(engines, str) or not isinstance(engines, Iterable)
            engines = {f"{source}-vllm-{n}": e for n, e in enumerate([engines] if one else engines)}
        self.engines = dict(engines)
        self._client = client
        self._settings = _Settings(source, bool(prefetch), pause, seconds(timeout))
        self._new_updates()  # bad input is refused now

    def update(
        self, version: int | None = None, *, min_version: int | None = None, verify: bool = False
    ) -> dict[str, UpdateResult]:
        """Bring all the engines to one version, and return each one's result by its name.

        The arguments are those of `pull`. An engine's failure is a warning and not an exception. A
        server that fails once its weights may have changed stays paused, until an update succeeds.
        """
        for number in (version, min_version):
            if number is not None:
                whole_number(number, "a version")
        if version is not None and min_version is not None:
            raise InputError("give version or min_version, not both")
        updates = self._new_updates()
        _run_each(updates, lambda update: update.prepare(self._client))
        if (copy := self._broadcast(updates, version, min_version, verify)) is not None:
            _run_each(updates, lambda update: update.finish(copy, verify))
        for update in updates:
            if update.error is not None:
                warnings.warn(f"{update.name} was not updated: {update.error}", stacklevel=2)
        return {update.name: update.result(copy) for update in updates}

    def _new_updates(self) -> list["_EngineUpdate"]:
        engines = list(self.engines.values())
        if len({each if isinstance(each, str) else id(each) for each in engines}) < len(engines):
            raise InputError(f"an engine is listed twice in {listed(engines)}")
        return [_EngineUpdate(*each, self._settings) for each in self.engines.items()]

    def _broadcast(
        self,
        updates: list["_EngineUpdate"],
        version: int | None,
        min_version: int | None,
        verify: bool,
    ) -> CopyResult | None:
        sets = [name for update in updates if update.error is None for name in update.sets]
        if not sets:
            return None
        source, timeout = self._settings.source, self._settings.timeout
        transfer = self._client.copy(source, sets, version, min_version=min_version, verify=verify)
        try:
            return transfer.wait(timeout)
        except TensorwayError as error:
            if transfer.done():
                return transfer.result
            transfer.cancel()
            late = transfer.result.destinations if transfer.done() else dict.fromkeys(sets, error)
            for update in updates:
                if any(late.get(name) for name in update.sets):
                    update.error = update.error or error
            return transfer.result if transfer.done() else None
        finally:
            transfer.cancel()


@dataclass(frozen=True)
class _Settings:
    source: str
    prefetch: bool
    pause: str
    timeout: float


class _EngineUpdate:
    """One engine's part in one update."""

    def __init__(self, name: str, engine: Any, settings: _Settings) -> None:
        check_name(name, "an engine's name")
        self.name = name
        self.error: TensorwayError | None = None
        self.sets: list[str] = []  # those that the broadcast is to fill
        self._handle: Handle = handle_of(engine)
        self._settings = settings
        self._paused_at: float | None = None
        self._paused_seconds = 0.0

    def prepare(self, client: Client) -> None:
        source, timeout = self._settings.source, self._settings.timeout
        patience = min(timeout, _FIRST_ANSWER_SECONDS)
        workers = self._step("connect", patience, name=self.name, source=source, timeout=timeout)
        # vLLM can make its load plan only in a pause, so an engine's first update is all pause.
        if not (self._settings.prefetch and all(worker["has_plan"] for worker in workers)):
            self._pause()
            self._step("begin", timeout)
        if self._settings.prefetch:
            self._step("reserve", timeout)
        suffix = ".prefetched" if self._settings.prefetch else ""
        self.sets = [name + suffix for name in self._replicas(client, workers[0]["replica"])]

    def finish(self, copy: CopyResult, verify: bool) -> None:
        for name in self.sets:
            if (error := copy.destinations[name]) is not None:
                raise error
        assert copy.version is not None
        timeout, copied = self._settings.timeout, not self._settings.prefetch
        paused_at = self._pause()
        self._step("finish", timeout, version=copy.version, verify=verify, copied=copied)
        self._handle.resume(copy.version, timeout)
        self._paused_seconds = time.monotonic() - paused_at

    def result(self, copy: CopyResult | None) -> UpdateResult:
        version = copy.version if copy is not None and self.error is None else None
        return UpdateResult(version, self.error, self._paused_seconds, copy)

    def _pause(self) -> float:
        if self._paused_at is None:
            self._paused_at = time.monotonic()
            self._handle.pause(self._settings.pause, self._settings.timeout)
        return self._paused_at

    def _step(self, step: str, seconds: float, **arguments: Any) -> list[dict[str, Any]]:
        try:
            replies = self._handle.run_step(
                {"step": step, **arguments}, seconds + _ANSWER_MARGIN_SECONDS
            )
        except Exception as error:
            if WORKER_METHOD in str(error):
                raise InputError(
                    "the engine has no tensorway backend: install this release of Tensorway beside "
                    'vLLM, and start it with the weight_transfer_config {"backend": "tensorway"}'
                ) from error
            raise
        # A rank that fails makes the others fail too. An `InputError` is the likelier cause.
        failures = [reply for reply in replies if "error" in reply]
        if cause := max(failures, key=lambda reply: reply["is_input"], default=None):
            raise (InputError if cause["is_input"] else TensorwayError)(cause["error"])
        return replies

    def _replicas(self, client: Client, first: int) -> list[str]:
        """Return the sets of the engine's data-parallel replicas. vLLM reports only the first."""
        names = [replica_name(self.name, first)]
        with contextlib.suppress(InputError):
            for index in itertools.count(first + 1):
                client.describe(name := replica_name(self.name, index))
                names.append(name)
        return names


def _run_each(updates: list[_EngineUpdate], action: Callable[[_EngineUpdate], None]) -> None:
    """Run `action` for all the engines that have not failed, side by side, and note failures."""

    def run(update: _EngineUpdate) -> None:
        try:
            action(update)
        except TensorwayError as error:
            update.error = error
        except Exception as error:  # an `LLM` raises errors of vLLM's own
            kind = WaitTimeoutError if isinstance(error, TimeoutError) else TensorwayError
            update.error = kind(f"{type(error).__name__}: {error}")
            update.error.__cause__ = error

    if going := [update for update in updates if update.error is None]:
        with ThreadPoolExecutor(len(going), "tensorway-update") as pool:
            others = pool.map(run, going[1:])
            # An `LLM` in this process may depend on this thread's current GPU.
            run(going[0])
            list(others)
