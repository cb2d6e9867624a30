"""Real prefill and decode servers with `TensorwayConnector`, behind the example's router."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest

from rigs.commands import eventually, tensorway
from rigs.engines import models
from rigs.engines.models import mismatch
from rigs.engines.routing import Router, prefill

CLOSE, FAR = 1e-4, 0.01
LEASE_SECONDS = 4
_seeds = itertools.count(3)


@pytest.fixture(scope="module")
def model():
    models.randomise(model := models.dense(num_key_value_heads=2), 0)
    return model


@pytest.fixture(scope="module")
def engines(serve, model, tmp_path_factory):
    """Each can be either side. They have 1, 2 and 4 ranks, and the model has 2 KV heads."""
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    models.save_without_weights(model, folder)

    def start(node, ranks, policy):
        config = {"kv_connector": "TensorwayConnector", "kv_role": "kv_both"}
        config |= {"kv_connector_extra_config": {"kv_lease_duration": LEASE_SECONDS}}
        config |= {"kv_load_failure_policy": policy}
        return serve(folder, node, tensor_parallel_size=ranks, kv_transfer_config=config)

    started = {
        "one": start("gateway", 1, "fail"),
        "other": start("serve", 1, "recompute"),
        "two": start("serve", 2, "fail"),
        "four": start("gateway", 4, "fail"),
    }
    return {name: server.wait_ready() for name, server in started.items()}


def new_prompt(length=70):
    """No two begin alike, so no engine has one in its prefix cache."""
    seed = next(_seeds)
    return [seed, *((seed * n) % 250 + 3 for n in range(1, length))]


def altered(prompt, at=40):
    """Decode is sent this. It answers for `prompt` only if it really uses prefill's pages."""
    return [*prompt[:at], 2, *prompt[at + 1 :]]


def holds_pages(server):
    return server.metric("vllm:kv_cache_usage_perc") > 0


@pytest.mark.parametrize(
    ("first", "second"),
    [("one", "other"), ("one", "two"), ("two", "one"), ("two", "four"), ("four", "two")],
)
def test_decode_goes_on_from_prefills_pages(model, engines, first, second):
    def check(prompt):
        params = prefill(engines[first], prompt)
        answer = engines[second].generate(altered(prompt, 20), kv_transfer_params=params)
        assert mismatch(model, prompt, answer) < CLOSE
        assert mismatch(model, altered(prompt, 20), answer) > FAR

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, map(new_prompt, (31, 32, 33, 70))))
    eventually(lambda: not holds_pages(engines[first]), LEASE_SECONDS / 2)


def test_the_router_gives_one_engines_tokens(engines, new_log):
    prompt, loaded = new_prompt(), "vllm:external_prefix_cache_hits_total"
    before = engines["two"].metric(loaded)
    with Router(new_log(), engines["one"], engines["two"]) as router:
        assert router.wait_ready().generate(prompt)[0] == engines["other"].generate(prompt)[0]
    assert engines["two"].metric(loaded) == before + len(prompt)


def test_only_the_pages_that_decode_has_not_cached_are_loaded(model, engines):
    prompt = new_prompt(100)
    engines["two"].generate(prompt[:40])
    params = prefill(engines["one"], prompt)
    params["remote_block_ids"][0][0] = 0  # a load of this page would spoil the answer
    answer = engines["two"].generate(altered(prompt), kv_transfer_params=params)
    assert mismatch(model, prompt, answer) < CLOSE


def test_pages_whose_lease_has_lapsed_are_freed_and_never_served(model, engines):
    prompts = new_prompt(), new_prompt()
    params = [prefill(engines[name], p) for name, p in zip(("two", "one"), prompts, strict=True)]
    assert holds_pages(engines["one"])
    eventually(lambda: not holds_pages(engines["one"]) and not holds_pages(engines["two"]))
    with pytest.raises(HTTPError, match="500"):
        engines["one"].generate(prompts[0], kv_transfer_params=params[0])
    answer = engines["other"].generate(altered(prompts[1]), kv_transfer_params=params[1])
    assert mismatch(model, altered(prompts[1]), answer) < CLOSE


def test_a_request_that_decode_refuses_frees_prefills_pages_at_once(engines):
    eventually(lambda: not holds_pages(engines["one"]))
    params = prefill(engines["one"], prompt := new_prompt())
    with pytest.raises(HTTPError, match="400"):
        engines["two"].generate(prompt, 10**6, kv_transfer_params=params)
    eventually(lambda: not holds_pages(engines["one"]), LEASE_SECONDS / 2)


@pytest.mark.parametrize(
    "change",
    [
        {"tensorway_cache": None},
        {"tensorway_lease": "x"},
        {"remote_block_ids": [[-1, 2, 3]]},
        {"remote_block_ids": [[10**6] * 3]},
        {"remote_num_tokens": 500},
    ],
)
def test_bad_params_are_computed_in_decode(model, engines, change):
    prompt = new_prompt()
    params = prefill(engines["one"], prompt) | change
    answer = engines["other"].generate(altered(prompt), kv_transfer_params=params)
    assert mismatch(model, altered(prompt), answer) < CLOSE


def test_a_dead_prefill_fails_its_requests_alone(model, engines, relay_cluster):
    prompts = new_prompt(), new_prompt()
    params = prefill(engines["four"], prompts[0])
    engines["four"].kill()

    def is_attached():
        status = tensorway("status", "--json", "--coordinator", relay_cluster.coordinator).json
        return any(each["name"].startswith(params["tensorway_cache"]) for each in status["sets"])

    # Until its agent sees that it has died, its pages are intact, and can still be copied.
    eventually(lambda: not is_attached())
    with pytest.raises(HTTPError, match="500"):
        engines["two"].generate(prompts[0], kv_transfer_params=params)
    params = prefill(engines["one"], prompts[1])
    answer = engines["two"].generate(altered(prompts[1]), kv_transfer_params=params)
    assert mismatch(model, prompts[1], answer) < CLOSE
