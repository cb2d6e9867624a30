import pytest

from tensorway.core.cluster.topology import Membership, TransportKind, Uplink
from tensorway.core.errors import InputError
from tensorway.formats.config.cluster import dump_cluster, load_cluster

CLUSTER = """\
registers: {count: 3, size: 8MiB}   # per device
nodes:
  trainer:
    devices: [cpu:0, cpu:1]
    networks: {east: 25Gbit}
  gateway:
    devices:
      - cpu:0
    networks:
      east: {bandwidth: 25Gbit, address: 10.1.0.2}
      west: {bandwidth: 1GB/s, address: gateway.west, transport: tcp}
    registers: {count: 2, size: 1MiB}
  bare:
uplinks:
  - {between: [east, west], bandwidth: 1Gbit}
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_cluster(path)

    return load


def test_values(load):
    cluster = load(CLUSTER)
    trainer, gateway, bare = cluster.topology.nodes
    assert [(d.name, d.registers.sizes) for d in trainer.devices] == [
        ("cpu:0", (8 << 20,) * 3),
        ("cpu:1", (8 << 20,) * 3),
    ]
    assert gateway.devices[0].registers.sizes == (1 << 20, 1 << 20)
    assert gateway.networks == (
        Membership("east", 3.125e9, "10.1.0.2"),
        Membership("west", 1e9, "gateway.west", TransportKind.TCP),
    )
    assert (bare.devices, bare.networks) == ((), (Membership("default"),))
    assert cluster.registers_of("bare", "cpu:0").sizes == (8 << 20,) * 3
    assert cluster.topology.uplinks == (Uplink(("east", "west"), 1.25e8),)


@pytest.mark.parametrize(
    ("line", "host", "gpu"),
    [
        ("", (8 << 20,) * 4, (64 << 20,) * 4),
        ("registers: {count: 4, size: 8MiB}", (8 << 20,) * 4, (8 << 20,) * 4),
        ("registers: {count: 0}", (), ()),
    ],
)
def test_a_gpu_has_larger_registers_unless_some_are_declared(load, line, host, gpu):
    written = load(line + "\nnodes: {listed: {devices: [cpu:0, cuda:0]}, bare: {}}")
    for cluster in (written, load(dump_cluster(written))):
        assert [d.registers.sizes for d in cluster.topology.node("listed").devices] == [host, gpu]
        assert [cluster.registers_of("bare", d).sizes for d in ("cpu:0", "cuda:0")] == [host, gpu]


@pytest.mark.parametrize(
    "content",
    [
        CLUSTER.encode("utf-8-sig"),
        CLUSTER.encode("utf-16"),
        CLUSTER.encode("utf-16-be"),
        CLUSTER.replace("\n", "\r\n"),
        CLUSTER.replace("\n", "\r"),
        CLUSTER.replace("\n", " \t\n\t\n"),
        CLUSTER.replace("  ", "\t"),
        CLUSTER.replace(" ", "\xa0"),
        f"```yaml\n{CLUSTER}```\n",
        CLUSTER.replace(": ", ":\t"),
        f"---\n{CLUSTER}---\n",
    ],
    ids=lambda _: "",
)
def test_as_people_save_it(load, content):
    assert load(content) == load(CLUSTER)


def test_dump_loads_back(load):
    more = "nodes:\n  'é: #':\n    devices: [cuda:0, cuda:1]\n    registers: [1MiB, 4KiB]\n"
    more += "    fabrics: {nvlink: {devices: [cuda:0, cuda:1], bandwidth: 333.3Gbit}}\n"
    more += "    networks: {ib: {bandwidth: 400Gbit, nics: 2}}\n"
    for cluster in (load(CLUSTER), load(more), load(more.replace("nics: 2", "nics: 1"))):
        assert load(dump_cluster(cluster)) == cluster


@pytest.mark.parametrize(
    ("nics", "dealt"),
    [(1, [0, 0, 0, 0]), (2, [0, 0, 1, 1]), (3, [0, 0, 1, 2]), (4, [0, 1, 2, 3]), (8, [0, 2, 4, 6])],
)
def test_nics_are_dealt_to_the_gpus_in_order(load, nics, dealt):
    devices = "[cpu:0, cuda:0, cuda:1, cuda:2, cuda:3]"
    cluster = load(f"nodes: {{a: {{devices: {devices}, networks: {{ib: {{nics: {nics}}}}}}}}}")
    (node,) = cluster.topology.nodes
    assert list(node.gpu_nics(node.networks[0]).values()) == dealt


def test_names_stay_text(load):
    cluster = load("nodes:\n  no: {networks: [on, 1.10]}\n  1: {}\n  010: {}\n  null: {}\n")
    assert list(cluster.topology.by_name) == ["no", "1", "010", "null"]
    assert [m.network for m in cluster.topology.node("no").networks] == ["on", "1.10"]


def test_anchors_and_merges(load):
    cluster = load("nodes:\n  a: &a {devices: cpu:3, networks: [x]}\n  b: {<<: *a, networks: [y]}")
    b = cluster.topology.node("b")
    assert (b.devices[0].name, b.networks[0].network) == ("cpu:3", "y")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("devices: [cpu:0, ", "device: [cpu:0, ", ":4: nodes.trainer: unknown key 'device': did"),
        ("east: 25Gbit", "east: 25", ":5: nodes.trainer.networks.east: bandwidth '25' has no unit"),
        ("east: 25Gbit", "east:25Gbit", ":5: .* space after the colon"),
        ("cpu:1]", "gpu:1]", r":4: nodes.trainer.devices\[1\]: unknown device 'gpu:1'"),
        ("cpu:1]", "cpu:0]", ":3: .*lists a device twice"),
        ("  bare:", "  trainer:", ":13: key 'trainer' is also on line 3"),
        ("  bare:", "  a/b:", ":13: .*not a node name"),
        ("  bare:", "\tbare:", ":13: indented with a tab"),
        ("count: 3", "count: three", ":1: registers.count: expected a whole number"),
        ("count: 3", "count: 99999999999", "MAX_REGISTERS"),
        ("size: 1MiB", "size: 1M", ":12: .*'1M' is not a size"),
        ("10.1.0.2", "10.1.0.2:80", ":10: .*address: .*no port"),
        ("transport: tcp", "transport: udp", ":11: .*write nccl or tcp"),
        ("transport: tcp", "nics: 0", ":11: .*nics: must be at least 1"),
        ("transport: tcp", "nics: [mlx5_0]", ":11: .*nics: expected a whole number"),
        ("transport: tcp", "nics: 400", ":11: .*nics: .*MAX_NICS"),
        ("[east, west]", "[east, wets]", ":15: .*did you mean 'west'"),
        ("cpu:1]", "cpu:1", ":5: not valid YAML"),
        ("uplinks:", "---\nuplinks:", ":15: a second document"),
    ],
)
def test_mistakes_name_their_place(load, old, new, message):
    with pytest.raises(InputError, match=f"cluster.yaml.*{message}"):
        load(CLUSTER.replace(old, new))


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"nodes: {caf\xe9: {}}", "not UTF-8"),
        (b"nodes: \x01", "not valid YAML"),
        (b"just words", "expected a mapping"),
        (b"nodes: &a [*a]", "no earlier anchor"),
        (b"#" * (9 << 20), "MAX_YAML_BYTES"),
        (b"[" * 40 + b"]" * 40, "MAX_YAML_DEPTH"),
        (b"[" * 100_000, "nesting"),
        (LAUGHS, "MAX_YAML_VALUES"),
    ],
    ids=lambda _: "",
)
def test_files_that_are_no_cluster(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent\.yaml: No such file"):
        load_cluster(tmp_path / "absent.yaml")


def test_a_hops_options_load_and_dump(load):
    text = CLUSTER.replace("transport: tcp", "inbound: false, encrypt: true")
    cluster = load(text.replace("1Gbit}", "1Gbit, encrypt: true}"))
    east, west = cluster.topology.node("gateway").networks
    assert (east.inbound, east.encrypt, west.inbound, west.encrypt) == (True, False, False, True)
    assert cluster.topology.uplinks[0].encrypt
    assert load(dump_cluster(cluster)) == cluster
    # A daemon of release 0.1.0 could not read these keys.
    assert not any(key in dump_cluster(load(CLUSTER)) for key in ("inbound", "encrypt"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("encrypt: tls", "encrypt: expected true or false"),
        ("encrypt", "encrypt: expected true or false, not nothing"),
        ("inbound: ", "inbound: expected true or false, not nothing"),
        ("encrypt: true, transport: nccl", "NCCL encrypts nothing"),
        ("inbound: false, transport: nccl", "NCCL needs inbound connections"),
    ],
)
def test_options_that_cannot_hold_are_refused(load, keys, message):
    with pytest.raises(InputError, match=f":11: .*{message}"):
        load(CLUSTER.replace("transport: tcp", keys))


def test_an_uplinks_flag_needs_a_value(load):
    with pytest.raises(InputError, match=r":15: .*encrypt: expected true or false"):
        load(CLUSTER.replace("1Gbit}", "1Gbit, encrypt}"))


@pytest.mark.parametrize("key", ["encrypt: true", "inbound: false", "nics: 2"])
def test_a_networks_key_beside_the_network_is_told_where_to_go(load, key):
    with pytest.raises(InputError, match=r":5: .*belongs inside a network"):
        load(CLUSTER.replace("{east: 25Gbit}", f"{{east: 25Gbit, {key}}}"))


def test_a_network_may_have_the_name_of_a_key(load):
    cluster = load("nodes: {a: {networks: {transport: 8Gbit}}}")
    assert cluster.topology.node("a").networks == (Membership("transport", 1e9),)
