"""An agent that lacks its GPUs or RDMA says so. The machine is a made-up tree of sysfs and /dev."""

import resource
from dataclasses import replace

import pytest

import tensorway as tw
from tensorway.core.cluster.registers import DEFAULT_REGISTERS
from tensorway.core.cluster.topology import Device, Membership, Node
from tensorway.core.system.address import Address
from tensorway.nodeagent.config import AgentConfig
from tensorway.nodeagent.hardware import expectations, nics
from tensorway.nodeagent.hardware.expectations import check_hardware

CONFIG = AgentConfig(Address("127.0.0.1", 1), "n")
NETWORKS = (Membership("ib", address="203.0.113.7"),)  # Nothing connects to it.
HOST_NODE = Node("n", (Device("cpu:0", DEFAULT_REGISTERS),), NETWORKS)
GPU_NODE = Node("n", (Device("cuda:0", DEFAULT_REGISTERS),), NETWORKS)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has one card, and everything that is needed to use it."""
    monkeypatch.setattr(nics, "ROOT", tmp_path)
    monkeypatch.setattr(expectations, "machine_nics", lambda: [nics.Nic(("mlx5_0:1",), 5e10, ())])
    monkeypatch.setattr(expectations, "_VERBS_LIBRARY", "libc.so.6")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (-1, -1))
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "sys/class/infiniband/mlx5_0/device/infiniband_verbs/uverbs3").mkdir(parents=True)
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    (tmp_path / "dev/infiniband/uverbs3").touch()
    return tmp_path


def test_a_machine_that_has_what_it_should_gets_no_warning(machine, monkeypatch, caplog):
    check_hardware(GPU_NODE, False, replace(CONFIG, require_gpu=True, require_rdma=True))
    check_hardware(HOST_NODE, False, CONFIG)
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
    check_hardware(HOST_NODE, True, CONFIG)  # The cluster file asks for no GPU.
    monkeypatch.setattr(expectations, "machine_nics", list)
    check_hardware(GPU_NODE, False, CONFIG)
    assert caplog.text == ""


@pytest.mark.parametrize("sign", ["variable", "driver"])
def test_a_container_that_was_given_no_gpu(machine, monkeypatch, caplog, sign):
    if sign == "variable":
        monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
    else:
        (machine / "proc/driver/nvidia/gpus/0000:18:00.0").mkdir(parents=True)
    check_hardware(HOST_NODE, False, CONFIG)
    assert "node 'n' has no GPU" in caplog.text and "runtimeClassName" in caplog.text


@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ("library", "is missing, so install libibverbs1"),
        ("device", "cannot open 'mlx5_0', so give its container /dev/infiniband"),
        ("memlock", "may lock only 8 MiB"),
    ],
)
def test_nics_that_nccl_could_not_use(machine, monkeypatch, caplog, lack, words):
    if lack == "library":
        monkeypatch.setattr(expectations, "_VERBS_LIBRARY", "libabsent.so.1")
    elif lack == "device":
        (machine / "dev/infiniband/uverbs3").rename(machine / "dev/infiniband/uverbs0")
    else:
        monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20, 8 << 20))
        monkeypatch.setattr(expectations, "_may_lock_any_amount", lambda: False)
    check_hardware(GPU_NODE, False, CONFIG)
    assert words in caplog.text and ";" not in caplog.text
    with pytest.raises(tw.InputError, match=words):
        check_hardware(GPU_NODE, False, replace(CONFIG, require_rdma=True))


def test_rdma_cannot_be_required_of_a_node_with_no_nic_or_no_gpu(machine, monkeypatch):
    monkeypatch.setattr(expectations, "machine_nics", list)
    for node, words in ((GPU_NODE, "no InfiniBand or RoCE port is active"), (HOST_NODE, "no GPU")):
        with pytest.raises(tw.InputError, match=words):
            check_hardware(node, False, replace(CONFIG, require_rdma=True))
