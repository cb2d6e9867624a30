"""Jobs that load from a stand-in for the hub. One node reaches it, and the other is offline."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from rigs.commands import JobRunner
from rigs.stores import Hub
from tensorway.launch.local import LocalCluster

CLUSTER = "nodes: {online: {devices: [cpu:0]}, offline: {devices: [cpu:0]}}"
# It gives each agent, and so its loaders, a cache of its own.
SETTINGS = """
import os, sys
for node in ("online", "offline"):
    if f"--name={node}" in sys.orig_argv:
        os.environ["HF_HUB_CACHE"] = os.path.join(os.environ["HF_HOME"], node)
        os.environ["HF_HUB_OFFLINE"] = str(int(node == "offline"))
"""


def model(value, folder="", stem="model"):
    shards = {name: f"{stem}-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    files = {file: save({name: np.full(4, value, "f4")}) for name, file in shards.items()}
    files[f"{stem}.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    files["config.json"] = json.dumps({"value": value}).encode()
    return {folder + name: content for name, content in files.items()}


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def runner(hub, tmp_path_factory):
    (data := tmp_path_factory.mktemp("hub") / "data").mkdir()
    (data / "cluster.yaml").write_text(CLUSTER)
    (data / "sitecustomize.py").write_text(SETTINGS)
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(data.parent), "PYTHONPATH": str(data)}
    with LocalCluster(data / "cluster.yaml", data_dir=data, env=env) as cluster:
        yield JobRunner(cluster, data)


def job(load, *nodes, **saving):
    devices = [f"{node}/cpu:0" for node in nodes]
    source = {"name": "src", "devices": devices, "load": load, "layout": {"*": 0}}
    return source, {"name": "dst", "devices": devices[:1]} | (saving or {"save": "out"})


def values(file):
    return {float(x) for tensor in load_file(file).values() for x in tensor}


def test_a_push_during_the_load_changes_nothing(runner, hub, monkeypatch):
    commit = hub.push(model(1))
    monkeypatch.setattr(hub, "on_download", lambda: hub.push(model(2)))
    ran = runner.run("submit", runner.job(*job("hf://o/pushed", "online", save_model="pushed")))
    assert (ran.status, ran.err) == (0, "")
    assert hub.refs["main"] != commit
    assert f"hf://o/pushed is hf://o/pushed@{commit}" in ran.out
    assert values(runner.data / "pushed/model.safetensors") == {1}
    assert json.loads((runner.data / "pushed/config.json").read_text()) == {"value": 1}
    announced = r"downloads into \S*/hub\d+/online, outside --data-dir"
    assert len(re.findall(announced, runner.cluster.process("online").log.read_text())) == 1


def test_a_pull_requests_subfolder_loads_offline_but_never_beside_a_later_commit(runner, hub):
    path, ref = "hf://o/m@refs/pr/3/unet", "refs/pr/3"
    old = hub.push(model(3, "unet/", "diffusion_pytorch_model") | model(0), ref)
    ran = runner.submit(*job(path, "online"))
    assert (ran.json["revisions"], ran.json["warnings"]) == ({path: f"hf://o/m@{old}/unet"}, [])
    runner.data.with_name("online").rename(runner.data.with_name("offline"))
    new = hub.push(model(4, "unet/", "diffusion_pytorch_model"), ref)

    ran = runner.submit(*job(path, "offline", save="cached"))
    assert values(runner.data / "cached/rank-0.safetensors") == {3}
    (warning,) = ran.json["warnings"]
    assert f"cached hf://o/m@{old}/unet, which may be old" in warning

    ran = runner.submit(*job(path, "offline", "online", save="mixed"))
    assert (ran.status, (runner.data / "mixed").exists()) == (1, False)
    assert f"node 'offline': cannot fetch hf://o/m@{new}/unet" in ran.err


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hf://o/m@absent", "hf://o/m@absent is not on the hub"),
        ("hf://datasets/o/m", "is not a model"),
    ],
)
def test_a_wrong_path_is_refused(runner, path, message):
    ran = runner.submit(*job(path, "online"))
    assert (ran.status, message in ran.err) == (2, True), ran.err
