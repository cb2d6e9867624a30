"""Jobs that load from stand-ins for S3, Google Cloud Storage and a web server, on loopback."""

import json
import shutil
import subprocess
import threading
import time

import pytest
import torch
from safetensors.torch import load_file, save

from rigs.commands import JobRunner, tensorway
from rigs.stores import Store
from tensorway.core.errors import InputError
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.launch.local import LocalCluster
from tests.formats.distributed import save_distributed

# The daemons may connect only to loopback. Any other try is stopped, and noted for the last check.
GUARD = """
import os, sys

def guard(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        with open(os.path.join(os.path.dirname(__file__), "strayed"), "a") as file:
            print(host, file=file)
        raise OSError(f"{host} is not loopback")

sys.addaudithook(guard)
"""
GENERATOR = torch.Generator().manual_seed(0)
TENSORS = {name: torch.randn(601, 301, generator=GENERATOR) for name in "vw"}
SIZE = sum(tensor.nbytes for tensor in TENSORS.values())
SHARD = "ok/model/w.safetensors"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs openssl")
    data = tmp_path_factory.mktemp("stores")
    command = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate"
    subprocess.run(command.split(), cwd=data, check=True, capture_output=True)
    save_distributed(TENSORS, data / "distributed")
    return data


@pytest.fixture(scope="module")
def servers(data):
    with Store() as store, Store(data / "certificate", data / "key") as web:
        web.objects, web.faults = store.objects, store.faults
        yield store, web


@pytest.fixture(autouse=True)
def store(servers, data):
    store = servers[0]
    store.faults.clear()
    store.bytes_served.clear()
    store.upload(data / "distributed", "ok/distributed")
    index = {"weight_map": {name: f"{name}.safetensors" for name in TENSORS}}
    store.objects["ok/model/model.safetensors.index.json"] = json.dumps(index).encode()
    store.objects["ok/model/config.json"] = b"{}"
    for name, tensor in TENSORS.items():
        store.objects[f"ok/model/{name}.safetensors"] = save({name: tensor})
    return store


@pytest.fixture(scope="module")
def runner(servers, data):
    store, web = servers
    (data / "cluster.yaml").write_text("nodes: {a: {devices: [cpu:0]}, b: {devices: [cpu:0]}}")
    (data / "sitecustomize.py").write_text(GUARD)
    env = store.environment | {"PYTHONPATH": str(data), "SSL_CERT_FILE": str(data / "certificate")}
    flags = [f"--allow-url={root}/bucket/ok" for root in ("s3:/", "gs:/", web.url)]
    with LocalCluster(
        data / "cluster.yaml", data_dir=data, env=env, agent_args=dict.fromkeys("ab", flags)
    ) as cluster:
        yield JobRunner(cluster, data)
    assert not (data / "strayed").exists(), (data / "strayed").read_text()


def submit(runner, load, nodes="a", dim=0, flags=(), **saving):
    shutil.rmtree(runner.data / "out", ignore_errors=True)
    devices = [f"{node}/cpu:0" for node in nodes]
    source = {"name": "s", "devices": devices, "load": load, "layout": {"*": dim}}
    destination = {"name": "d", "devices": "a/cpu:0"} | (saving or {"save": "out"})
    return runner.submit(source, destination, flags=flags)


def check_saved(runner, ran, file="rank-0"):
    assert ran.status == 0, ran.err
    saved = load_file(runner.data / f"out/{file}.safetensors")
    torch.testing.assert_close(saved, TENSORS, rtol=0, atol=0)


def check_failed(runner, ran, status, message):
    assert (ran.status, message in ran.err) == (status, True), ran.err
    assert (runner.sets(), (runner.data / "out").exists()) == ([], False)


def test_nodes_fetch_only_their_rows_of_a_distributed_checkpoint(runner, store):
    ran = submit(runner, "s3://bucket/ok/distributed/", "ab")
    check_saved(runner, ran)
    assert (SIZE < sum(store.bytes_served) < 1.05 * SIZE, ran.json["warnings"]) == (True, [])


def test_a_model_is_saved_from_googles_store(runner):
    check_saved(runner, submit(runner, "gs://bucket/ok/model", save_model="out"), "model")
    assert (runner.data / "out/config.json").read_text() == "{}"


def test_columns_come_from_a_web_server_with_a_warning(runner, servers):
    ran = submit(runner, f"{servers[1].url}/bucket/ok/distributed/.metadata", "ab", dim=1)
    check_saved(runner, ran)
    assert "fetches the checkpoint about 2.0 times" in ran.err


def test_a_missing_or_truncated_shard(runner, store):
    store.objects[SHARD] = store.objects[SHARD][:-1]
    check_failed(runner, submit(runner, "s3://bucket/ok/model"), 2, f"{SHARD} is truncated")
    del store.objects[SHARD]
    check_failed(runner, submit(runner, "s3://bucket/ok/model"), 2, f"{SHARD}: there is no such")


def asks_for_values(request):
    """The requests for a header end within the file's first hundred bytes."""
    return int(request.headers.get("Range", "-0").rpartition("-")[2]) > 100


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("fails", 1, ": 500"),
        ("redirects", 2, ": the server redirects it"),
        ("ignores ranges", 2, ": the server does not serve ranges"),
        ("sends less", 1, " was cut short"),
        ("replaces", 1, " changed while the job ran"),
    ],
)
def test_a_fault_in_the_middle_of_a_load(runner, servers, store, fault, status, message):
    def act(request):
        if not asks_for_values(request):
            return False
        if fault == "replaces":
            store.objects[SHARD] = save({"w": -TENSORS["w"]})
            return False
        code = {"fails": 500, "redirects": 302, "ignores ranges": 200, "sends less": 206}[fault]
        request.send(code, b"x", Location="/bucket/private")
        return True

    store.faults[SHARD] = act
    ran = submit(runner, f"{servers[1].url}/bucket/ok/model/model.safetensors.index.json")
    check_failed(runner, ran, status, SHARD + message)


def test_a_stalled_store_fails_within_the_timeout(runner, store):
    ended = threading.Event()
    store.faults[SHARD] = lambda request: asks_for_values(request) and ended.wait(60)
    started = time.monotonic()
    ran = submit(runner, "s3://bucket/ok/model", flags=["--timeout=12"])
    ended.set()
    check_failed(runner, ran, 1, f"{SHARD}: the store stalled")
    assert time.monotonic() - started < 24


def test_a_url_that_is_not_allowed_reaches_no_store(runner, store):
    url = "s3://bucket/ok-not/model"
    check_failed(runner, submit(runner, url), 2, f"{url} is not under any --allow-url")
    assert store.bytes_served == []


@pytest.mark.parametrize(
    "rest", ["/../x", "/%2e%2e/x", "/..%2Fx", "/..;/x", "//x", "/x?y", "/x#y", "/..\\x", "/\t../x"]
)
def test_no_url_slips_out_of_its_prefix(tmp_path, rest):
    data_dir = DataDir(tmp_path, ("s3://bucket/ok",))
    data_dir.check_url("s3://bucket/ok/step 1/a..b")
    with pytest.raises(InputError, match="not a plain URL"):
        data_dir.check_url(f"s3://bucket/ok{rest}")


@pytest.mark.parametrize("prefix", ["s3://", "file:///data", "s3://user@bucket"])
def test_an_agent_refuses_a_prefix_that_is_not_one(prefix):
    ran = tensorway("agent", f"--allow-url={prefix}")
    assert (ran.status, "not a plain URL" in ran.err) == (2, True)
