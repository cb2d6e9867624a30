"""Each GPU's NIC, found in made-up sysfs trees."""

import os

import pytest

from rigs.doubles import uuid_of
from rigs.gpu.machines import on_doubles
from rigs.gpu.remote import Remote
from tensorway.cli.checks.libraries import _check_nics
from tensorway.core.cluster.topology import Membership, Node, TransportKind
from tensorway.nodeagent.hardware import nics
from tensorway.nodeagent.hardware.discovery import with_devices, with_nics
from tensorway.nodeagent.hardware.gpus import find_gpus, worker_environment
from tensorway.protos.convert.values import decode_node, encode_node

GPUS = {uuid_of(n): f"0000:{0x18 + 0x10 * n:02x}:00.0" for n in range(4)}  # as the double has them
ADDRESS = "203.0.113.7"  # nothing connects to it
GBIT = 1e9 / 8


class Tree:
    def __init__(self, root):
        self.root, self._cards = root, 0

    def device(self, switch, address):
        """Switches 2 and 3 are on the second socket, and any other is on the first."""
        top = f"sys/devices/pci0000:{switch}0/0000:{switch}0:01.0/0000:{switch}1:00.0"
        folder = self.root / top / f"0000:{switch}2:{address[5:7]}.0" / address
        folder.mkdir(parents=True)
        (folder / "numa_node").write_text(f"{int(switch in (2, 3))}\n")
        return folder

    def link(self, name, folder):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).symlink_to(folder)

    def gpus(self, *switches):
        for switch, address in zip(switches, GPUS.values(), strict=True):
            self.link(f"sys/bus/pci/devices/{address}", self.device(switch, address))
        return self

    def card(self, switch, *names, rate=400, state="4: ACTIVE", layer="InfiniBand"):
        self._cards += 1
        for function, name in enumerate(names):
            folder = self.device(switch, f"0000:a{self._cards}:00.{function}")
            self.link(f"sys/class/infiniband/{name}/device", folder)
            port = self.root / f"sys/class/infiniband/{name}/ports/1"
            port.mkdir(parents=True)
            for file, text in {"rate": f"{rate} Gb/sec (4X NDR)", "state": state}.items():
                (port / file).write_text(f"{text}\n")
            (port / "link_layer").write_text(f"{layer}\n")
        return self

    def with_rails(self):
        """A card beside each GPU, named out of order, and a card for storage elsewhere."""
        self.gpus(0, 1, 2, 3).card(9, "mlx5_1")
        for switch, number in enumerate((10, 0, 4, 3)):
            self.card(switch, f"mlx5_{number}")
        return self


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(nics, "ROOT", tmp_path)
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "own.conf"))
    return Tree(tmp_path)


def ports_of_gpus():
    ports = {uuid: "+".join(nic.ports) for nic in nics.find_nics(GPUS) for uuid in nic.gpus}
    return " ".join(ports.get(uuid, "-") for uuid in GPUS).replace("mlx5_", "").replace(":1", "")


def test_each_gpu_takes_the_card_on_its_own_switch(tree):
    tree.with_rails()
    assert ports_of_gpus() == "10 0 4 3"
    assert {nic.bandwidth for nic in nics.find_nics(GPUS)} == {400 * GBIT}


def test_gpus_that_are_equally_near_divide_the_cards(tree):
    tree.gpus(0, 0, 2, 2).card(0, "mlx5_0").card(0, "mlx5_1").card(2, "mlx5_2")
    tree.card(2, "mlx5_3", rate=25)
    assert ports_of_gpus() == "0 1 2 2"


def test_a_gpu_with_no_card_beside_it_stays_on_its_socket(tree):
    tree.gpus(0, 0, 2, 2).card(3, "mlx5_0").card(1, "mlx5_1")
    assert ports_of_gpus() == "1 1 0 0"


def test_ports_and_cards_that_one_gpu_has_to_itself_are_one_nic(tree):
    tree.gpus(0, 1, 2, 2).card(0, "mlx5_0", "mlx5_1", rate=200).card(2, "mlx5_4")
    tree.card(1, "mlx5_2", rate=200).card(1, "mlx5_3", rate=200)
    assert ports_of_gpus() == "0+1 2+3 4 4"
    assert [nic.bandwidth for nic in nics.find_nics(GPUS)] == [400 * GBIT] * 3


def test_ports_that_nccl_cannot_use_are_left_out(tree):
    tree.gpus(0, 1, 2, 3).card(0, "mlx5_0", state="1: DOWN").card(1, "efa", layer="Unspecified")
    tree.card(2, "mlx5_2", state="5: ACTIVE_DEFER")
    assert ports_of_gpus() == "- - - -"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("NCCL_IB_HCA=mlx5_1,mlx5_0,mlx5_4", "10 0 4 4"),
        ("NCCL_IB_HCA==mlx5_1", "1 1 1 1"),
        ("NCCL_IB_HCA==mlx5_0:1,mlx5_4,mlx5_3:2", "0 0 4 4"),
        ("NCCL_IB_HCA=^=mlx5_1,mlx5_10", "0 0 4 3"),
        ("NCCL_IB_DISABLE=1", "- - - -"),
        ("NCCL_NET=Socket", "- - - -"),
    ],
)
@pytest.mark.parametrize("where", ["environment", "own.conf", "etc/nccl.conf"])
def test_the_operators_settings_limit_the_choice(tree, monkeypatch, setting, expected, where):
    tree.with_rails()
    if where == "environment":
        monkeypatch.setenv(*setting.split("=", 1))
    else:
        (tree.root / "etc").mkdir()
        (tree.root / where).write_text(f"# a comment\n{setting}\n")
    assert ports_of_gpus() == expected


@pytest.fixture(scope="module")
def agent():
    with Remote(on_doubles(gpus=4).environment) as remote:
        yield remote


def onboard(root, member, variables):
    """Returns the network as reported, each worker's NCCL_IB_HCA, and what `doctor` says."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nics, "ROOT", root)
        for name in [name for name in os.environ if name.startswith("NCCL_")]:
            patch.delenv(name)
        for name, value in {"NCCL_CONF_FILE": os.devnull, **variables}.items():
            patch.setenv(name, value)
        declared = decode_node(encode_node(Node("n", (), (member,))))  # as the coordinator sends it
        node = with_nics(with_devices(declared, None))
        gpus = [device for device in node.devices if device.is_gpu]
        chosen = [worker_environment(node, gpu, member.address).get("NCCL_IB_HCA") for gpu in gpus]
        return node.networks[0], chosen, [each.detail for each in _check_nics(find_gpus())]


@pytest.mark.parametrize(
    ("declared", "bandwidth"),
    [({"bandwidth": 1600 * GBIT}, 400 * GBIT), ({"nics": 4, "bandwidth": 500 * GBIT}, 500 * GBIT)],
)
def test_workers_use_the_nics_that_the_planner_is_told_of(agent, tree, declared, bandwidth):
    member = Membership("n", address=ADDRESS, **declared)
    variables = {"CUDA_VISIBLE_DEVICES": "3,1"}
    found, chosen, shown = agent.call(onboard, tree.with_rails().root, member, variables)
    assert found == Membership("n", bandwidth, ADDRESS, None, 4, (("cuda:0", 3), ("cuda:1", 1)))
    assert chosen == ["=mlx5_3:1", "=mlx5_0:1"]
    assert shown[0].startswith("cuda:0 mlx5_3:1 at 50")


@pytest.mark.parametrize(
    "member",
    [
        Membership("n", address=ADDRESS, nics=1),
        Membership("n", address=ADDRESS, nics=2),
        Membership("n", address=ADDRESS, transport=TransportKind.TCP),
        Membership("n", address="127.0.0.1"),
    ],
    ids=["just one", "another count", "TCP", "loopback"],
)
def test_a_network_that_is_not_those_nics_is_left_alone(agent, tree, member):
    assert agent.call(onboard, tree.with_rails().root, member, {})[:2] == (member, [None] * 4)


@pytest.mark.parametrize("name", ["NCCL_IB_HCA", "NCCL_TOPO_FILE"])
def test_an_operators_own_choice_is_not_overridden(agent, tree, name):
    member = Membership("n", address=ADDRESS)
    found, chosen, _ = agent.call(onboard, tree.with_rails().root, member, {name: "mlx5"})
    assert (found.nics, chosen) == (4, [None] * 4)
