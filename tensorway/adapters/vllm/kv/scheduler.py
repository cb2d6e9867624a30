"""The connector's part in vLLM's scheduler: which pages to load, and when pages may be freed.

Nothing here waits, and no request can make it raise, because either would stop the whole engine.
"""

import logging
import time
from dataclasses import dataclass, field
from typing import Any

from tensorway.adapters.vllm.kv.leases import LeaseSignals, LeaseTable
from tensorway.adapters.vllm.kv.params import Prefilled, lease_table
from tensorway.adapters.vllm.kv.worker import Load
from tensorway.client import Client
from tensorway.core.errors import InputError

_log = logging.getLogger(__name__)
_RENEWALS_PER_LEASE = 4


@dataclass
class Step:
    """What the scheduler tells its workers in one step, by request."""

    loads: dict[str, Load] = field(default_factory=dict)
    # vLLM frees a request's pages only once its workers report it, so they are told to.
    freed: list[str] = field(default_factory=list)


@dataclass
class _Awaited:
    """A request of decode's whose pages prefill still keeps."""

    prefilled: Prefilled
    renew_at: float = 0.0
    cached_tokens: int = 0  # those that decode has in its own prefix cache
    is_loading: bool = False


class KVScheduler:
    def __init__(self, client: Client, cache: str, page_size: int, lease_seconds: float) -> None:
        self._cache, self._page_size, self._lease_seconds = cache, page_size, lease_seconds
        self._leases = LeaseTable(client, lease_table(cache), lease_seconds)
        self._signals = LeaseSignals(client, f"{cache}.signals")
        self._awaited: dict[str, _Awaited] = {}
        self._loads: dict[str, Load] = {}

    def keep(self, request: str, pages: list[int], tokens: int) -> Prefilled | None:
        """In prefill: keep a finished request's pages for decode, if there is a lease to give."""
        if not pages or (lease := self._leases.grant(request)) is None:
            return None
        pages = pages[: self._pages_for(tokens)]  # later ones hold tokens that prefill generated
        return Prefilled(self._cache, pages, tokens, lease, self._lease_seconds)

    def add(self, request: str, params: dict[str, Any]) -> None:
        """In decode: note a new request. If its pages cannot be used, decode computes them."""
        try:
            prefilled = Prefilled.from_params(params)
        except InputError as error:
            _log.warning("request %s is computed here, because %s", request, error)
            return
        if len(prefilled.pages) != self._pages_for(prefilled.tokens):
            _log.warning("request %s is computed here, as prefill has another block_size", request)
            self._signals.end(prefilled.lease)
            return
        renew_at = time.monotonic() + prefilled.lease_seconds / _RENEWALS_PER_LEASE
        self._awaited[request] = _Awaited(prefilled, renew_at)

    def tokens_to_load(self, request: str, prompt_tokens: int, cached_tokens: int) -> int:
        if (awaited := self._awaited.get(request)) is None or awaited.is_loading:
            return 0
        awaited.cached_tokens = cached_tokens
        return max(min(awaited.prefilled.tokens, prompt_tokens) - cached_tokens, 0)

    def allocated(self, request: str, pages: list[int], tokens_to_load: int) -> None:
        if (awaited := self._awaited.get(request)) is None or awaited.is_loading:
            return
        if not tokens_to_load:
            self.end(request)
            return
        awaited.is_loading, prefilled = True, awaited.prefilled
        first = awaited.cached_tokens // self._page_size
        wanted = slice(first, self._pages_for(awaited.cached_tokens + tokens_to_load))
        self._loads[request] = Load(
            prefilled.cache, prefilled.pages[wanted], pages[wanted], prefilled.lease
        )

    def dropped(self, request: str) -> None:
        """A load that has begun still ends, and is reported."""
        if (awaited := self._awaited.get(request)) is not None and not awaited.is_loading:
            self.end(request)

    def end(self, request: str) -> None:
        """In decode: let prefill free the request's pages."""
        if (awaited := self._awaited.pop(request, None)) is not None:
            self._signals.end(awaited.prefilled.lease)

    def step(self) -> Step:
        now = time.monotonic()
        due = [awaited for awaited in self._awaited.values() if awaited.renew_at <= now]
        for awaited in due:
            awaited.renew_at = now + awaited.prefilled.lease_seconds / _RENEWALS_PER_LEASE
        self._signals.renew(awaited.prefilled.lease for awaited in due)
        loads, self._loads = self._loads, {}
        return Step(loads, self._leases.take_ended())

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
