"""`make check-compat`: release 0.1.0 and today's code in one cluster, in every role.

There is an agent of each release in the east, in the west, and as a relay between the two. Every
test runs under the coordinator of 0.1.0, and then under today's, which the same agents rejoin.
`make test` leaves this file out, because it needs the release installed in `.venv-released`.
"""

import contextlib
import itertools
import json
import secrets
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import tensorway as tw
from rigs import released
from rigs.caches import Cache
from rigs.commands import eventually
from rigs.quantized_sets import QuantizedSet
from tensorway.core.release import FEATURES, RELEASE
from tensorway.launch.scratch import make_scratch, reserve_port
from tests.compat.installs import WAIT, Install
from tests.compat.saved import AS_BFLOAT16, BFLOAT16, RELEASED, TENSORS, check_rank_files

ROOT = Path(__file__).parents[2]
AGES = ("old", "new")
OTHER = {"old": "new", "new": "old"}
NETWORKS = {"east": ["east"], "relay": ["east", "west"], "west": ["west"]}
NODES = [f"{age}-{place}" for place in NETWORKS for age in AGES]
# From source to destination: through a relay, to a neighbour, and inside one node.
ROUTES = [
    *((f"{a}-east", f"{b}-relay", f"{c}-west") for a, b, c in itertools.product(AGES, repeat=3)),
    *((f"{age}-east", f"{OTHER[age]}-east") for age in AGES),
    *((f"{age}-east",) for age in AGES),
]

_random = np.random.default_rng(0)
WEIGHTS = {
    # Its rows are short, so the planner joins the two ranks' columns and the receiver parts them.
    "narrow": _random.standard_normal((301, 71), np.float32),
    # It is larger than a device's registers, so it travels in many chunks.
    "wide": _random.standard_normal((257, 4099), np.float32),
    "cube": _random.standard_normal((5, 7, 3), np.float32),
}
CACHE = {f"layer.{n}": _random.standard_normal((16, 4, 64)).astype(np.float16) for n in range(2)}


def age_of(node):
    return node.partition("-")[0]


def hops_of(route):
    return sorted(map(list, itertools.pairwise(route)))


def hints_for(route):
    relays = route[1:-1]
    return {"force_relays": relays, "forbid_relays": [n for n in NODES if n not in route]}


@pytest.fixture(scope="module")
def folder():
    folder = make_scratch()
    shutil.copytree(RELEASED / "saved_ranks", folder / "saved_ranks")
    nodes = {
        node: {
            "devices": ["cpu:0", "cpu:1"],
            "networks": dict.fromkeys(NETWORKS[node.partition("-")[2]], "10Gbit"),
        }
        for node in NODES
    }
    cluster = {"registers": {"count": 4, "size": "256KiB"}, "nodes": nodes}
    (folder / "cluster.yaml").write_text(yaml.safe_dump(cluster))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def installs(folder):
    return {
        "old": Install("0.1.0", released.python(), released.HOME, folder),
        "new": Install(RELEASE, sys.executable, ROOT / "tensorway", folder),
    }


@pytest.fixture(scope="module")
def address():
    with reserve_port("127.0.0.1") as port:
        yield f"127.0.0.1:{port.getsockname()[1]}"


@pytest.fixture(scope="module")
def agents(installs, address, folder):
    with contextlib.ExitStack() as stack:
        yield {
            node: stack.enter_context(
                installs[age_of(node)].daemon(
                    "agent", "--coordinator", address, "--name", node, "--socket", folder / node
                )
            )
            for node in NODES
        }


@pytest.fixture(scope="module", params=AGES, ids="{}-coordinator".format, autouse=True)
def coordinator(request, installs, address, agents):
    """Gives its age, once every agent has onboarded."""
    install = installs[request.param]

    def all_ready():
        assert {node: agent.poll() for node, agent in agents.items()} == dict.fromkeys(NODES)
        nodes = json.loads(install.command("status", "--coordinator", address, "--json"))["nodes"]
        return {node["name"] for node in nodes if node["state"] == "ready"} == set(NODES)

    with install.daemon("coordinator", "--listen", address, "--cluster", "cluster.yaml") as process:
        eventually(lambda: is_listening(address), WAIT)
        eventually(all_ready, WAIT)
        install.check_runs(process.pid)
        for node, agent in agents.items():
            installs[age_of(node)].check_runs_with_children(agent)
        yield request.param


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@pytest.fixture(scope="module")
def clients(installs):
    with installs["old"].client() as old, installs["new"].client() as new:
        yield {"old": old, "new": new}


class RemoteSet:
    """A `ShardedSet` in a client process, under a name of its own."""

    def __init__(self, client, agent_socket, wholes, **options):
        self.name, self._client = secrets.token_hex(4), client
        self._file = agent_socket.with_name("tensors.npz")
        np.savez(self._file, **wholes)
        self.call("attach", socket=agent_socket, file=self._file, **options)

    def call(self, method, **arguments):
        return self._client(self.name, method, **arguments)

    def check(self, wholes, dtype):
        self.call("dump", file=self._file)
        with np.load(self._file) as held:
            for key, whole in wholes.items():
                expected = whole.astype(dtype).ravel().view("u1")
                np.testing.assert_array_equal(held[key], expected, key)


@pytest.fixture(params=["own-clients", "other-clients"])
def attach(request, clients, folder):
    """Attaches a set through a client of the agent's own release, or of the other one."""
    with contextlib.ExitStack() as stack:

        def attach(node, wholes, **options):
            age = age_of(node) if request.param == "own-clients" else OTHER[age_of(node)]
            remote = RemoteSet(clients[age], folder / node, wholes, **options)
            stack.callback(remote.call, "close")
            return remote

        yield attach


def zeros_like(wholes):
    return {key: np.zeros_like(whole) for key, whole in wholes.items()}


@pytest.mark.parametrize("route", ROUTES, ids=">".join)
def test_weights_are_resharded_and_cast(attach, route):
    policy = attach(route[0], WEIGHTS, dtype="float32", dim=0)
    policy.call("write", version=3)
    # The sender makes a narrowing cast, and the receiver a widening one.
    for dtype, dim in [(BFLOAT16, 1), (np.float64, 1), (np.float32, 0)]:
        replica = attach(route[-1], zeros_like(WEIGHTS), dtype=np.dtype(dtype).name, dim=dim)
        result = replica.call("pull", source=policy.name, hints=hints_for(route))
        assert result == {"version": 3, "verified": True, "hops": hops_of(route)}
        assert replica.call("read") == [3, 3]
        replica.check(WEIGHTS, dtype)
        replica.call("close")  # Otherwise it could serve the next replica.


@pytest.mark.parametrize("route", ROUTES[:8], ids=">".join)
def test_a_delta_is_sent_only_if_every_daemon_knows_deltas(clients, folder, coordinator, route):
    options = {"dtype": "float32", "snapshots": 2, "deltas": True}
    policy = RemoteSet(clients["new"], folder / route[0], WEIGHTS, dim=0, **options)
    replica = RemoteSet(clients["old"], folder / route[-1], WEIGHTS, dim=1, dtype="float32")
    expected = {key: whole.copy() for key, whole in WEIGHTS.items()}
    for version in (1, 2):
        policy.call("change_one", version=version)
        share = replica.call("share_sent", source=policy.name, hints=hints_for(route))
    for whole in expected.values():
        for part in np.array_split(whole, 2):
            part.flat[0] = 2
    replica.check(expected, np.float32)
    policy.call("close"), replica.call("close")
    is_all_new = {coordinator, *map(age_of, route)} == {"new"}
    assert share < 0.01 if is_all_new else share == 1


@pytest.mark.parametrize("route", ROUTES, ids=">".join)
def test_pages_arrive_and_no_others_change(attach, route):
    options = {"dtype": "float16", "dims": ["page", "head", "dim"], "versioned": False}
    expected = zeros_like(CACHE)
    prefill = attach(route[0], CACHE, dim=1, **options)
    decode = attach(route[-1], expected, dim=2, **options)
    for read, written, tag in [
        ([3, 9, 4], [0, 15, 1], None),
        ([8, 0], [2, 11], None),  # Among today's daemons alone, this has a grant.
        ([12], [13], decode.name),
    ]:
        pages = {"read": read, "written": written, "hints": hints_for(route), "tag": tag}
        assert prefill.call("send_pages", destination=decode.name, **pages)["hops"] == hops_of(
            route
        )
        for key, whole in CACHE.items():
            expected[key][written] = whole[read]
    decode.call("await_arrival", tag=decode.name)
    decode.check(expected, np.float16)


@pytest.mark.parametrize("ages", list(itertools.product(AGES, repeat=2)), ids=">".join)
def test_grants_and_spans_need_todays_daemons_all_round(
    coordinator, installs, address, folder, ages
):
    nodes = f"{ages[0]}-east", f"{ages[1]}-relay"
    with (
        tw.connect(folder / nodes[0]) as first,
        tw.connect(folder / nodes[1]) as second,
    ):
        prefill = Cache(first, secrets.token_hex(4), 1, 4)
        decode = Cache(second, secrets.token_hex(4), 2, 4, seed=1)
        hints = tw.Hints(**hints_for(nodes))
        for page in range(3):
            sides = prefill.select(page=[page]), decode.select(page=[page])
            second.copy(*sides, tag=f"{page}", when_ready=True, hints=hints)
            prefill.ready(f"{page}")
            decode.handles[0].arrival(f"{page}").wait(WAIT)
        decode.expect(prefill, slice(3), slice(3))
        is_new = {coordinator, *ages} == {"new"}
        status = json.loads(installs["new"].command("status", "--coordinator", address, "--json"))
        granted = [grant["destination"] for grant in status.get("grants", ())]
        assert (decode.name in granted) == is_new
        refusal = pytest.raises(
            tw.InputError, match=r"0\.1\.0, which lacks the feature 'page-parts'"
        )
        with contextlib.nullcontext() if is_new else refusal:
            second.copy(prefill.select(page=[3]).span("token"), decode.select(page=[3])).wait(WAIT)
            decode.expect(prefill, 3, 3)
        decode.check()


@pytest.mark.parametrize("source", ["old-east", "new-east"])
def test_one_broadcast_reaches_every_node(attach, source):
    policy = attach(source, WEIGHTS, dtype="float32", dim=0)
    policy.call("write", version=1)
    replicas = [attach(node, zeros_like(WEIGHTS), dtype="bfloat16", dim=1) for node in NODES]
    assert policy.call("broadcast", destinations=[each.name for each in replicas])["verified"]
    for replica in replicas:
        replica.check(WEIGHTS, BFLOAT16)


@pytest.mark.parametrize("node", ["old-west", "new-west"])
def test_a_prefetched_version_is_pulled_locally(attach, clients, folder, node):
    policy = attach("old-east", WEIGHTS, dtype="float32", dim=0)
    policy.call("write", version=1)
    replica = RemoteSet(clients["new"], folder / node, zeros_like(WEIGHTS), dtype="bfloat16", dim=1)
    try:
        assert replica.call("prefetch", source=policy.name)["hops"]
        result = replica.call("pull", source=policy.name, hints={}, verify=False)
        assert (result["version"], result["hops"]) == (1, [])
        replica.check(WEIGHTS, BFLOAT16)
    finally:
        replica.call("close")


def test_an_old_daemon_never_drops_a_hops_options(installs, clients, folder, address, coordinator):
    networks = {"old": {}, "old-secret": {"encrypt": True}, "new-closed": {"inbound": False}}
    nodes = {
        name: {"devices": ["cpu:0", "cpu:1"], "networks": {"wan": n}}
        for name, n in networks.items()
    }
    (folder / "wan.yaml").write_text(yaml.safe_dump({"nodes": nodes}))
    new = installs["new"]
    if coordinator == "old":
        words = "--name", "new-closed", "--socket", folder / "refused", "--cluster", "wan.yaml"
        new.command("agent", "--coordinator", address, *words, status=2)
        return
    with contextlib.ExitStack() as stack:
        own = f"127.0.0.1:{stack.enter_context(reserve_port('127.0.0.1')).getsockname()[1]}"
        stack.enter_context(new.daemon("coordinator", "--listen", own, "--cluster", "wan.yaml"))
        for name in nodes:
            words = "agent", "--coordinator", own, "--name", name, "--socket", folder / name
            stack.enter_context(installs[age_of(name)].daemon(*words))

        def pull(sender, receiver):
            policy, replica = (
                RemoteSet(clients["new"], folder / name, wholes, dtype="float32", dim=0)
                for name, wholes in ((sender, WEIGHTS), (receiver, zeros_like(WEIGHTS)))
            )
            for each in (policy, replica):
                stack.callback(each.call, "close")
            policy.call("write", version=1)
            replica.call("pull", source=policy.name, hints={})
            replica.check(WEIGHTS, np.float32)

        eventually(lambda: all((folder / name).exists() for name in nodes), WAIT)
        pull("new-closed", "old")
        with pytest.raises(AssertionError, match=r"node old runs release 0\.1\.0.*hop-options"):
            pull("old", "new-closed")
        with pytest.raises(AssertionError, match=r"must be encrypted.*runs release 0\.1\.0"):
            pull("old", "old-secret")


@pytest.fixture
def command(installs, address, coordinator):
    """Runs the command line of the release that the coordinator is not."""
    install = installs[OTHER[coordinator]]
    return lambda *words, **options: install.command(*words, "--coordinator", address, **options)


@pytest.mark.parametrize("source", ["old-east", "new-east"])
def test_a_job_loads_copies_and_saves(command, folder, coordinator, source):
    def stanza(name, node, dim):
        return {"name": name, "devices": [f"{node}/cpu:0", f"{node}/cpu:1"], "layout": {"*": dim}}

    out = f"{coordinator}-{source}"
    job = {
        "source": stanza("checkpoint", source, 0) | {"load": "saved_ranks"},
        "destinations": [
            stanza(f"kept-{age}", f"{age}-west", 1)
            | {"dtype": "bfloat16", "save": f"{out}/{age}", "keep": True}
            for age in AGES
        ],
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    planned = json.loads(command("plan", "job.yaml", "--json"))
    report = json.loads(command("submit", "job.yaml", "--verify", "--json"))
    assert (report["state"], report["verified"], report["bytes"]) == (
        "done",
        True,
        planned["bytes"],
    )
    columns = {name: 1 for name, tensor in TENSORS.items() if tensor.ndim > 1}
    for age in AGES:
        check_rank_files(folder / out / age, AS_BFLOAT16, columns)
    command("release", "kept-*")
    assert json.loads(command("status", "--json"))["sets"] == []


def test_probe_and_trace_reach_every_node(command, folder):
    links = json.loads(command("probe", "--size", "1MiB", "--json"))["links"]
    assert {link["from"] for link in links} == set(NODES)
    assert [link for link in links if link["error"] or not link["measured"]] == []
    command("trace", "--duration-ms", 100, "--output", "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    traced = " ".join(each["args"]["name"] for each in events if each["name"] == "process_name")
    assert [node for node in NODES if node not in traced] == []


def test_a_wrong_token_is_refused(command):
    assert "token" in json.loads(command("status", "--json", token="wrong", status=2))["error"]


def test_status_shows_the_releases_that_the_coordinator_knows(installs, address, coordinator):
    def rows(age):
        lines = installs[age].command("status", "--coordinator", address).splitlines()
        return {words[0]: words for words in map(str.split, lines) if words}

    old_view, new_view = rows("old"), rows("new")
    assert {old_view[node][1] for node in NODES} == {"ready"}
    assert new_view["Coordinator:"] == ["Coordinator:", "release", installs[coordinator].release]
    for node in NODES:
        known = installs[age_of(node)].release if coordinator == "new" else "-"
        assert (new_view[node][1], new_view[node][-1]) == ("ready", known)
    if coordinator == "new":
        status = json.loads(installs["old"].command("status", "--coordinator", address, "--json"))
        assert {node["name"]: node["features"] for node in status["nodes"]} == {
            node: sorted(FEATURES) if age_of(node) == "new" else [] for node in NODES
        }


def test_only_todays_daemons_quantise_and_any_relays(attach, folder, coordinator):
    wholes = {"narrow": WEIGHTS["narrow"]}
    old, new = (attach(f"{age}-east", wholes, dtype="float32", dim=0) for age in AGES)
    for policy in (old, new):
        policy.call("write", version=1)
    lacks = "node old-{} runs release 0.1.0, which lacks the feature 'quantize'".format
    with (
        tw.connect(folder / "old-west") as client,
        pytest.raises(tw.InputError, match=lacks("west")),
    ):
        QuantizedSet(client, secrets.token_hex(4), wholes, "fp8-block")
    with tw.connect(folder / "new-west") as client:
        replica = QuantizedSet(client, secrets.token_hex(4), wholes, "fp8-block", ranks=2)
        words = lacks("east") if coordinator == "new" else "lacks tensors"
        with pytest.raises(tw.InputError, match=words):
            replica.pull(old)
        if coordinator == "new":
            replica.pull(new, verify=True, hints=tw.Hints(force_relays="old-relay"))
            replica.check(1, wholes)


def test_a_job_names_the_node_that_cannot_quantise(installs, address, folder, coordinator):
    tensors = {"w": {"shape": [4, 32], "dtype": "bfloat16"}}
    job = {
        "source": {"name": "floats", "devices": ["new-east/cpu:0"], "tensors": tensors},
        "destinations": [{"name": "codes", "devices": ["old-east/cpu:0"], "quantize": "mxfp8"}],
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    words = "submit", "job.yaml", "--json", "--coordinator", address
    error = json.loads(installs["new"].command(*words, status=2))["error"]
    assert "node old-east runs release 0.1.0, which lacks the feature 'quantize'" in error
