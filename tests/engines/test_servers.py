"""Real `vllm serve` processes, whose tokens are compared with transformers'.

Starting them is the cost, so the tests share them, and each leaves them working.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest

import tensorway as tw
from rigs.commands import eventually, tensorway
from rigs.engines import models
from rigs.engines.models import PROMPT, mismatch
from rigs.manual import block
from tensorway.adapters.vllm import Updater

CLOSE, FAR = 1e-4, 0.05
BACKEND = {"weight_transfer_config": {"backend": "tensorway"}}
COLD_START = {"load_format": "tensorway", "model_loader_extra_config": {"source": "policy"}}
_versions = itertools.count(1)


class Trainer:
    def __init__(self, client):
        self.client, self.model = client, models.dense()
        self.policy = client.attach("policy", self.model)

    def step(self):
        with self.policy.write(version := next(_versions)):
            models.randomise(self.model, version)
        return version

    def distance(self, server):
        return mismatch(self.model, PROMPT, server.generate(PROMPT))


@pytest.fixture(scope="module")
def trainer(relay_cluster):
    with tw.connect(relay_cluster.socket("trainer")) as client:
        yield Trainer(client)


@pytest.fixture(scope="module")
def folder(trainer, tmp_path_factory):
    return models.save_without_weights(trainer.model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def servers(serve, trainer, folder):
    """`wide` has two ranks and starts from the trainer. `small` has one, and random weights."""
    started = {
        "wide": serve(folder, tensor_parallel_size=2, **BACKEND, **COLD_START),
        "small": serve(folder, load_format="dummy", **BACKEND),
    }
    trainer.step()
    return {name: server.wait_ready() for name, server in started.items()}


@pytest.fixture(scope="module")
def replicated(serve, folder):
    options = {"data_parallel_size": 2, "api_server_count": 1, "load_format": "dummy"}
    return serve(folder, **options, **BACKEND).wait_ready()


def updater(trainer, servers, source="policy", **options):
    urls = {name: server.url for name, server in servers.items()}
    return Updater(trainer.client, source, urls, **{"timeout": 60} | options)


def versions(results):
    return {name: result.error or result.version for name, result in results.items()}


def is_paused(server):
    return server.request("/is_paused")["is_paused"]


def test_an_engine_starts_from_the_trainer_with_no_weights_on_its_disk(trainer, servers, folder):
    assert not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    assert trainer.distance(servers["wide"]) < CLOSE
    assert trainer.distance(servers["small"]) > FAR


@pytest.mark.parametrize("prefetch", [True, False])
def test_one_call_updates_all_engines_as_one_broadcast(trainer, servers, prefetch):
    engines = updater(trainer, servers, prefetch=prefetch)
    model_bytes = sum(parameter.nbytes for parameter in trainer.model.parameters())
    for _ in range(2):
        version = trainer.step()
        # These also put the prompt's pages in the prefix cache, from the old weights.
        assert min(map(trainer.distance, servers.values())) > FAR
        results = engines.update(version, verify=True)
        assert versions(results) == {"wide": version, "small": version}
        assert max(map(trainer.distance, servers.values())) < CLOSE
        assert servers["wide"].request("/weight_info") == {"weight_version": str(version)}
        traffic = results["wide"].copy.traffic
        assert sum(hop.bytes for hop in traffic if hop.receiver == "serve") == model_bytes


def test_the_prefix_cache_is_on(servers):
    """Otherwise the test above would not show that an update resets it."""
    server, hits = servers["small"], "vllm:prefix_cache_hits_total"
    before = server.metric(hits)
    for _ in range(2):
        server.generate(PROMPT)
    eventually(lambda: server.metric(hits) >= before + 64)


def test_engines_generate_while_the_version_is_on_its_way(trainer, servers):
    engines = updater(trainer, servers)
    held = engines.update()["wide"].version
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(engines.update, min_version=held + 1)
        for _ in range(3):
            assert max(map(trainer.distance, servers.values())) < CLOSE
        assert not pending.done()
        version = trainer.step()
        assert versions(pending.result(60)) == {"wide": version, "small": version}


def test_a_running_request_goes_on_with_the_new_weights(trainer, servers):
    server, engines = servers["small"], updater(trainer, {"small": servers["small"]})
    engines.update()
    version = trainer.step()
    server.request("/pause?mode=keep", {})  # so that the request cannot end before the update
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(server.generate, PROMPT)
        assert versions(engines.update(version)) == {"small": version}
        assert mismatch(trainer.model, PROMPT, request.result(60)) < CLOSE


def test_a_version_that_is_gone_leaves_the_engines_generating(trainer, servers):
    engines = updater(trainer, servers)
    engines.update(trainer.step())
    with pytest.warns(UserWarning, match="was not updated: version 0 of policy is gone"):
        results = engines.update(0)
    assert [(each.version, "gone" in str(each.error)) for each in results.values()] == [
        (None, True)
    ] * 2
    assert max(map(trainer.distance, servers.values())) < CLOSE


def test_a_source_that_lacks_part_of_a_fused_weight_is_refused(trainer, servers):
    tensors = dict(trainer.model.state_dict())
    del tensors["model.layers.1.mlp.up_proj.weight"]
    with trainer.client.attach("partial", tensors) as partial:
        with partial.write(1):
            pass
        with pytest.warns(UserWarning, match="was not updated"):
            results = updater(trainer, servers, "partial").update(1)
    for name, server in servers.items():
        assert isinstance(results[name].error, tw.InputError)
        assert str(results[name].error) == (
            "partial lacks all or part of 'model.layers.1.mlp.gate_up_proj.weight'"
        )
        assert is_paused(server)
    version = trainer.step()
    assert versions(updater(trainer, servers).update()) == {"wide": version, "small": version}
    assert max(map(trainer.distance, servers.values())) < CLOSE


def test_vllms_own_calls_update_a_server_as_in_the_first_release(trainer, servers):
    server = servers["small"]
    info = {"name": "by-hand", "source": "policy", "timeout": 60}
    server.request("/init_weight_transfer_engine", {"init_info": info})
    with pytest.raises(HTTPError):
        server.request("/start_weight_update", {})
        server.request("/update_weights", {"update_info": {"version": 0}})
    for key in ("version", "min_version"):
        server.request("/pause", {})
        server.request("/start_weight_update", {})
        server.request("/update_weights", {"update_info": {key: trainer.step(), "verify": True}})
        server.request("/finish_weight_update", {})
        server.request("/resume", {})
        assert trainer.distance(server) < CLOSE


def test_the_guide_updates_the_servers(trainer, servers, relay_cluster, monkeypatch):
    monkeypatch.setenv("TENSORWAY_AGENT", relay_cluster.socket("trainer"))
    model = models.dense()
    code = block("docs/vllm.md", "python", "optimizer.step()").replace('"policy"', '"guide"')
    for url, server in zip(("serve-0", "serve-1"), servers.values(), strict=True):
        code = code.replace(f"http://{url}:8000", server.url)
    seeds = itertools.count()
    optimizer = type("Optimizer", (), {"step": lambda: models.randomise(model, next(seeds))})
    names = {"model": model, "optimizer": optimizer, "steps": 2, "backward": lambda: None}
    exec(code, names)
    names["client"].close()
    for server in servers.values():
        assert mismatch(model, PROMPT, server.generate(PROMPT)) < CLOSE


@pytest.mark.parametrize("prefetch", [True, False])
def test_data_parallel_replicas_share_the_broadcast(trainer, replicated, prefetch):
    engines = updater(trainer, {"replicated": replicated}, prefetch=prefetch)
    for _ in range(2):
        (result,) = engines.update(version := trainer.step()).values()
        assert result.version == version and len(result.copy.destinations) == 2
        for replica in "01":
            answer = replicated.generate(PROMPT, headers={"X-data-parallel-rank": replica})
            assert mismatch(trainer.model, PROMPT, answer) < CLOSE


def test_an_engine_that_dies_fails_alone_and_its_successor_starts_from_a_peer(
    trainer, servers, serve, folder, relay_cluster
):
    engines = updater(trainer, servers)
    held = engines.update()["wide"].version
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="small was not updated"):
        pending = pool.submit(engines.update, min_version=held + 1)
        eventually(lambda: has_waiting_copy(relay_cluster))
        servers["small"].kill()
        version = trainer.step()
        results = pending.result(60)
    assert (results["wide"].version, results["small"].version) == (version, None)
    assert "small.prefetched" in str(results["small"].error)
    version = trainer.step()
    with pytest.warns(UserWarning, match="small was not updated: POST .*Refused"):
        assert engines.update(version)["wide"].version == version
    assert trainer.distance(servers["wide"]) < CLOSE

    trainer.policy.close()
    servers["small"] = serve(folder, port=servers["small"].port, **BACKEND, **COLD_START)
    assert trainer.distance(servers["small"].wait_ready()) < CLOSE

    trainer.policy = trainer.client.attach("policy", trainer.model)
    version = trainer.step()
    assert versions(engines.update(version)) == {"wide": version, "small": version}
    assert max(map(trainer.distance, servers.values())) < CLOSE


def has_waiting_copy(cluster):
    status = tensorway("status", "--json", "--coordinator", cluster.coordinator).json
    return any(each["waiting_for"] for each in status["transfers"] if each["source"] == "policy")
