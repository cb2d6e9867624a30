"""The scheduler's side of the vLLM KV connector, with no vLLM. See also tests/engines."""

import time

import pytest

from rigs.commands import eventually
from tensorway.adapters.vllm.kv.leases import LeaseChecker
from tensorway.adapters.vllm.kv.scheduler import KVScheduler

PAGE, SECONDS = 16, 0.8


@pytest.fixture
def prefill(connect, unique):
    return KVScheduler(connect("gateway"), unique("prefill"), PAGE, SECONDS)


@pytest.fixture
def decode(connect, unique):
    return KVScheduler(connect("serve"), unique("decode"), PAGE, SECONDS)


def params_of(prefilled):
    return prefilled.to_params("engine", "request", 1)


def test_a_waiting_request_keeps_its_lease_while_another_lapses(prefill, decode, connect, unique):
    checker = LeaseChecker(connect("serve"), unique("checker"), 1)
    waiting, forgotten = (prefill.keep(name, [4], 10) for name in ("waiting", "forgotten"))
    assert checker.is_held(forgotten.lease, 30)
    decode.add("r", params_of(waiting))
    freed, until = [], time.monotonic() + 2 * SECONDS
    while time.monotonic() < until:
        decode.step()
        freed += prefill.step().freed
        time.sleep(0.01)
    assert freed == ["forgotten"]
    assert checker.is_held(waiting.lease, 30) and not checker.is_held(forgotten.lease, 30)


def test_a_load_skips_cached_pages_and_an_abort_waits_for_it(connect, unique, decode):
    prefill = KVScheduler(connect("gateway"), unique("prefill"), PAGE, 600)
    for name in ("loading", "queued", "cached"):
        decode.add(name, params_of(prefill.keep(name, [7, 3, 9], 40)))
    assert decode.tokens_to_load("loading", 40, PAGE) == 24
    decode.allocated("loading", [1, 2, 5, 6], 24)
    ((name, load),) = decode.step().loads.items()
    assert (name, load.remote_pages, load.local_pages) == ("loading", [3, 9], [2, 5])
    decode.dropped("loading")
    decode.dropped("queued")
    assert decode.tokens_to_load("cached", 32, 32) == 0
    decode.allocated("cached", [1, 2], 0)
    freed = set()
    eventually(lambda: freed.update(prefill.step().freed) or len(freed) >= 2)
    assert freed == {"queued", "cached"}
    decode.end("loading")
    assert eventually(lambda: prefill.step().freed) == ["loading"]


def test_a_token_that_is_not_the_leases_does_nothing(connect, unique, decode):
    prefill = KVScheduler(connect("gateway"), unique("prefill"), PAGE, 600)
    stale, right = (params_of(prefill.keep(name, [1], 1)) for name in ("kept", "ended"))
    stale["tensorway_lease"][1] += 1
    for name, params in (("a", stale), ("b", right)):
        decode.add(name, params)
        decode.end(name)
    assert eventually(lambda: prefill.step().freed) == ["ended"]
