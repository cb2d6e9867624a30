"""GPUs, fabrics and workers' environments, on the stand-in for NVML."""

import ctypes

import pytest

from rigs.doubles import uuid_of
from rigs.gpu.machines import REAL_UUIDS, on_doubles
from rigs.gpu.remote import Remote
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import Device, Fabric, Node
from tensorway.memory.cuda_driver import visible_uuids
from tensorway.nodeagent.hardware.discovery import with_devices
from tensorway.nodeagent.hardware.gpus import find_fabrics, find_gpus, worker_environment

FOUR = ("cuda:0", "cuda:1", "cuda:2", "cuda:3")
PCIE_5_X16 = pytest.approx(63e9, rel=0.01)


@pytest.fixture(scope="module")
def agent():
    with Remote(on_doubles(gpus=4).environment) as remote:
        yield remote


def discover(variables):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES")
        for name, value in variables.items():
            patch.setenv(name, value)
        gpus = find_gpus()
        found = gpus, find_fabrics(gpus)
    assert not ctypes.CDLL(None).double_is_initialised()
    return found


@pytest.mark.parametrize(
    ("declared", "gpu", "host"), [(None, 256 << 20, 32 << 20), (RegisterSet((64,)), 64, 64)]
)
def test_found_devices_get_the_declared_registers_or_their_default(agent, declared, gpu, host):
    node = agent.call(with_devices, Node("n", ()), declared)
    totals = {device.name: device.registers.total for device in node.devices}
    assert totals == dict.fromkeys(FOUR, gpu) | {"cpu:0": host}


@pytest.mark.skipif(bool(REAL_UUIDS), reason="this machine has a GPU")
def test_a_machine_with_no_driver_has_no_gpus():
    assert find_gpus() == []


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("0,1,2,3", [0, 1, 2, 3]),
        ("3, 1", [3, 1]),
        (f"{uuid_of(2)},{uuid_of(0)[:8]}", [2, 0]),
        ("1,9,2", [1]),
        ("2,-1,0", [2]),
        ("GPU-d", []),
        ("", []),
    ],
)
def test_visible_devices_are_numbered_as_cuda_numbers_them(agent, setting, expected):
    gpus, _ = agent.call(discover, {"CUDA_VISIBLE_DEVICES": setting})
    assert gpus == [(f"cuda:{n}", uuid_of(gpu)) for n, gpu in enumerate(expected)]


@pytest.mark.parametrize("trouble", ["DENIED", "MIG"])
def test_a_gpu_that_cannot_be_used_is_left_out(agent, trouble):
    gpus, _ = agent.call(discover, {f"TENSORWAY_DOUBLE_{trouble}": "1"})
    assert gpus == [(f"cuda:{n}", uuid_of(gpu)) for n, gpu in enumerate((0, 2, 3))]


def test_a_switch_is_one_fabric(agent):
    _, fabrics = agent.call(discover, {})
    assert fabrics == (Fabric("nvswitch", FOUR, 450e9), Fabric("pcie", FOUR, PCIE_5_X16))


def test_bridges_join_pairs_under_the_agents_own_names(agent):
    variables = {"TENSORWAY_DOUBLE_LINKS": "pairs", "CUDA_VISIBLE_DEVICES": "3,0,2"}
    _, fabrics = agent.call(discover, variables)
    found = [(fabric.devices, fabric.bandwidth) for fabric in fabrics]
    assert found == [(("cuda:0", "cuda:2"), 300e9), (FOUR[:3], PCIE_5_X16)]


def test_without_peer_access_pcie_is_crossed_twice(agent):
    _, (pcie,) = agent.call(discover, {"TENSORWAY_DOUBLE_LINKS": "none"})
    assert pcie.devices == FOUR and 2 * pcie.bandwidth == PCIE_5_X16


def environment_of(name, address="127.0.0.1"):
    devices = (
        Device("cuda:0", uuid=uuid_of(1)),
        Device("cpu:0"),
        Device("cuda:1", uuid=uuid_of(3)),
    )
    return worker_environment(Node(name, devices), devices[2], address)


def test_a_worker_sees_its_own_gpu_first():
    with Remote(on_doubles().environment | environment_of("a")) as worker:
        assert worker.call(visible_uuids) == (uuid_of(3), uuid_of(1))


def test_two_agents_are_two_hosts_to_nccl(monkeypatch):
    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    assert environment_of("a")["NCCL_HOSTID"] != environment_of("b")["NCCL_HOSTID"]


def test_nccl_binds_the_interface_that_has_the_address(monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    assert environment_of("a", "127.0.0.2")["NCCL_SOCKET_IFNAME"] == "=lo"
    assert "NCCL_SOCKET_IFNAME" not in environment_of("a", "203.0.113.7")


def test_a_user_may_tune_nccl_but_not_make_launches_block(monkeypatch):
    monkeypatch.setenv("NCCL_RAS_ENABLE", "1")
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    environment = environment_of("a")
    assert (environment["NCCL_RAS_ENABLE"], environment["CUDA_LAUNCH_BLOCKING"]) == ("1", "0")


def onboard(node, variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        node = with_devices(node, None)
    assert not ctypes.CDLL(None).double_is_initialised()
    return node


@pytest.mark.parametrize("devices", [(), (Device("cuda:1"),)], ids=["found", "declared"])
def test_an_agent_reports_its_nccl_and_its_cap(agent, devices):
    variables = {"TENSORWAY_DOUBLE_NCCL": "23007", "TENSORWAY_MAX_COMMUNICATORS": "7"}
    node = agent.call(onboard, Node("n", devices), variables)
    assert (node.nccl, node.max_communicators) == ("2.30.7", 7)


@pytest.mark.parametrize(
    ("variables", "groups"),
    [
        ({}, (FOUR,)),
        ({"TENSORWAY_DOUBLE_LINKS": "none"}, ()),
        ({"TENSORWAY_DOUBLE_PEER_REACH": "1"}, (FOUR[:2], FOUR[1:3], FOUR[2:])),
    ],
)
def test_an_agent_reports_which_gpus_can_read_each_other(agent, variables, groups):
    assert agent.call(onboard, Node("n", ()), variables).peer_access == groups


@pytest.mark.parametrize(
    ("distance", "settings", "groups"),
    [
        (20, {}, (FOUR,)),
        (40, {}, (FOUR[:2], FOUR[2:])),
        (40, {"NCCL_P2P_LEVEL": "PHB"}, (FOUR,)),
        (50, {"NCCL_P2P_LEVEL": "3"}, (FOUR[:2], FOUR[2:])),
        (50, {"NCCL_P2P_LEVEL": "SYS"}, (FOUR,)),
        (20, {"NCCL_P2P_LEVEL": "NVL"}, (FOUR[:2], FOUR[2:])),
        (20, {"NCCL_P2P_LEVEL": "LOC"}, ()),
        (20, {"NCCL_P2P_LEVEL": "SYS", "NCCL_P2P_DISABLE": "1"}, ()),
    ],
)
def test_gpus_read_each_other_only_where_nccl_would_let_them(agent, distance, settings, groups):
    """NVLink bridges join the first two GPUs, and the last two."""
    machine = {"TENSORWAY_DOUBLE_LINKS": "pairs", "TENSORWAY_DOUBLE_PCI_DISTANCE": str(distance)}
    assert agent.call(onboard, Node("n", ()), machine | settings).peer_access == groups
