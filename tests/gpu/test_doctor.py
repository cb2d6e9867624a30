import json
import os

import pytest

from rigs.commands import spawn
from rigs.gpu.machines import on_doubles
from tensorway.cli.checks.copies import _with_nccl_warnings
from tensorway.cli.checks.libraries import CheckState, Finding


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
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64, expandable_segments:True"}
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
