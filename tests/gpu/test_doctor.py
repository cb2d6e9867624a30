import json
import os

import pytest

import tensorway as tw
from rigs.commands import spawn
from rigs.gpu.machines import on_doubles
from tensorway.cli.checks.cluster import check_cluster
from tensorway.cli.checks.copies import _with_nccl_warnings
from tensorway.cli.checks.libraries import CheckState, Finding, _check_allocator
from tensorway.core.cluster.topology import Device, Membership, Node, Topology


def doctor(environment, *words):
    process = spawn("doctor", "--json", *words, env=os.environ | environment)
    out, err = process.communicate(timeout=200)
    assert "Traceback" not in err, err
    return process.returncode, {each["name"]: each for each in json.loads(out)["checks"]}, err


def states(checks):
    return {name: check["state"] for name, check in checks.items()}


def test_with_no_gpu_it_says_so_and_copies_on_the_host():
    status, checks, shown = doctor({"CUDA_VISIBLE_DEVICES": ""})
    assert (status, states(checks)) == (0, {"GPUs": "absent", "host copy": "ok"})
    assert "no GPU was found" in shown and "CUDA_VISIBLE_DEVICES" in shown


@pytest.mark.parametrize(
    ("settings", "reason"), [({"mig": 0}, "MIG mode"), ({"stale_driver": 1}, "version mismatch")]
)
def test_a_required_gpu_that_is_missing_is_explained(settings, reason):
    status, checks, _ = doctor(on_doubles(gpus=1, **settings).environment, "--require-gpu")
    assert (status, states(checks)) == (1, {"GPUs": "failed"})
    assert reason in checks["GPUs"]["detail"]


def test_warnings_do_not_stop_the_copies():
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64, backend:cudaMallocAsync"}
    crowded = {"TENSORWAY_MAX_COMMUNICATORS": "100000000"}
    machine = on_doubles(gpus=3, mig=2, links="none", nccl=22105)
    status, checks, _ = doctor(machine.environment | allocator | crowded)
    passed = "driver, cuda:0, cuda:1, copy kernel, CUDA IPC, host to GPU, "
    passed += "NCCL between agents, NCCL between GPUs"
    warned = dict.fromkeys(
        ["GPUs", "CuPy and NCCL", "/dev/shm", "peer access", "torch's allocator"], "warning"
    )
    assert (status, states(checks)) == (0, dict.fromkeys(passed.split(", "), "ok") | warned)


@pytest.mark.parametrize(
    ("settings", "advice"), [({}, "smaller registers"), ({"exclusive": 1}, "-c DEFAULT")]
)
def test_it_says_what_to_change(tmp_path, settings, advice):
    cluster = tmp_path / "cluster.yaml"
    cluster.write_text("nodes: {n: {devices: [cuda:0, cuda:1], registers: {count: 4, size: 8GiB}}}")
    environment = on_doubles(gpus=1, **settings).environment
    status, checks, _ = doctor(environment, "--cluster", cluster, "--name", "n")
    assert status == 1 and advice in checks["cuda:0"]["advice"]
    assert (checks["cuda:1"]["state"], checks["copies"]["state"]) == ("failed", "absent")


def test_memory_that_cannot_be_mapped_is_blamed_on_namespaces():
    few = {"TENSORWAY_MAX_COMMUNICATORS": "0"}
    status, checks, _ = doctor(on_doubles(gpus=1, no_ipc=1).environment | few)
    assert checks["CuPy and NCCL"]["state"] == checks["/dev/shm"]["state"] == "ok"
    assert status == 1 and checks["CUDA IPC"]["state"] == "failed"
    assert "PID and IPC namespaces" in checks["CUDA IPC"]["detail"]


def test_a_failed_copy_shows_what_nccl_logged(tmp_path):
    failed = Finding("NCCL between agents", CheckState.FAILED, "it broke")
    assert _with_nccl_warnings(failed, tmp_path) == failed
    for pid in (7, 8):
        log = f"NCCL version 2.28.9\n\nbox:{pid}:9 [0] misc/shmutils.cc:88 NCCL WARN no space\n"
        (tmp_path / f"nccl.{pid}").write_text(log)
    assert _with_nccl_warnings(failed, tmp_path).detail == "it broke. NCCL says: no space"


def test_expandable_segments_are_a_problem_only_if_they_cannot_be_exported(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    for setting, warnings in (("1", 0), ("0", 1)):
        monkeypatch.setenv("TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC", setting)
        assert len(list(_check_allocator())) == warnings


def test_it_asks_a_coordinator_what_its_agents_reported(tmp_path):
    (tmp_path / "cluster.yaml").write_text("nodes: {n: {devices: [cuda:0]}}")
    environment = on_doubles(gpus=1, nccl=22707).environment
    with tw.LocalCluster(tmp_path / "cluster.yaml", env=environment) as cluster:
        status, checks, _ = doctor({}, "--coordinator", cluster.coordinator)
    assert (status, checks["NCCL versions"]["detail"]) == (0, "2.27.7 on every node")


def test_it_names_the_nodes_of_a_cluster_that_differ():
    gpu, host = (Device("cuda:0"),), Node("host", (Device("cpu:0"),))
    nodes = (
        Node("a", gpu, nccl="2.28.9"),
        Node("b", gpu, (Membership("default", nics=8),), nccl="2.27.7"),
        Node("c", gpu),
        host,
    )
    _, versions, nics = check_cluster(Topology(nodes), False)
    assert versions[1:3] == ("warning", "2.27.7 on 'b'; 2.28.9 on 'a'; not reported on 'c'")
    assert nics[1:3] == ("warning", "1 on 'a', 'c'; 8 on 'b'")
    assert [each.state for each in check_cluster(Topology((host,)), True)] == ["failed"]
