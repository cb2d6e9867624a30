"""Every instrument, on real daemons."""

import contextlib
import json
import os
import pty
import select
import signal
import socket
import time

import psutil
import pytest

from rigs.commands import eventually
from rigs.telemetry.cluster import TOKEN, instrumented_cluster, row_of, write
from rigs.telemetry.probes import arrows, ask, events, fetch, scrape, track_names, wait_counters
from tensorway.core.errors import InputError
from tensorway.core.release import RELEASE
from tensorway.launch.daemon import Daemon

ELEMENTS = 1 << 20
BYTES = 4 * ELEMENTS
RELAYED = """
nodes:
  trainer: {devices: [cpu:0], networks: {east: 1Gbit}}
  gateway:
    devices: [cpu:0]
    networks: {east: 1Gbit, west: 1Gbit}
    registers: {count: 1, size: 4KiB}
  serve: {devices: [cpu:0], networks: {west: 1Gbit}}
"""


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with instrumented_cluster(tmp_path_factory.mktemp("cluster")) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    shared_rig.attached.close()


def syncing(rig, name):
    """A function that writes the next version on `trainer`, and pulls it into two ranks."""
    policy = rig.attach("trainer", name, ELEMENTS)
    rollout = rig.attach("serve", f"{name}-rollout", ELEMENTS, ranks=2)
    versions = iter(range(1, 1 << 30))

    def sync():
        write(policy, version := next(versions))
        for transfer in [weights.pull(name, version=version) for weights, _ in rollout]:
            transfer.wait(timeout=60)
        with rollout[0][0].read():
            pass

    return sync


def worker_of(rig, node):
    children = psutil.Process(rig.cluster.process(node).pid).children()
    (worker,) = (child for child in children if any("worker" in w for w in child.cmdline()))
    return worker


@contextlib.contextmanager
def watching(rig, *words, **options):
    with rig.start("status", "--watch", "--interval=0.1", *words, **options) as watch:
        try:
            yield watch
            watch.send_signal(signal.SIGINT)
            assert watch.wait(30) == 0
        finally:
            watch.kill()


def read_until(descriptor, text):
    seen, deadline = b"", time.monotonic() + 60
    while text.encode() not in seen:
        assert select.select([descriptor], [], [], max(deadline - time.monotonic(), 0))[0], seen
        seen += (more := os.read(descriptor, 1 << 16))
        assert more, seen
    return seen.decode(errors="replace")


@pytest.mark.parametrize("node", [None, "trainer"])
def test_both_ports_answer_and_want_the_token(rig, node):
    assert fetch(rig.http(node), "/healthz")[0] == 200
    assert fetch(rig.http(node), "/handler/ping", "POST")[0] == 401
    assert fetch(rig.http(node), "/handler/ping", "POST", TOKEN) == (200, b"pong")
    assert ask(rig.trace_port(node), cmd="PING")["status"] == "error"
    assert ask(rig.trace_port(node), cmd="TRACE", duration_ms=5, token=TOKEN)["status"] == "ok"
    assert TOKEN not in rig.cluster.process(node).log.read_text()


def test_copies_show_in_counters_metrics_status_and_the_log(rig):
    before = {node: scrape(rig.http(node), TOKEN) for node in (None, "trainer")}
    sync = syncing(rig, "counted")
    for _ in range(3):
        sync()

    def rise(node, *key):
        return scrape(rig.http(node), TOKEN).get(key, 0) - before[node].get(key, 0)

    for node in (None, "trainer"):
        assert rise(node, "tensorway_link_bytes_total", "east", "serve", "trainer") == 3 * BYTES
    assert rise(None, "tensorway_transfer_seconds_count", "done") == 3
    lookups = [rise(None, "tensorway_plan_cache_lookups_total", kind) for kind in ("hit", "miss")]
    assert lookups == [2, 1]
    registers = scrape(rig.http(), TOKEN)
    assert registers["tensorway_register_size_bytes", "serve/cpu:1"] == 1 << 20
    assert registers["tensorway_register_used_bytes", "serve/cpu:1"] == 0

    for node, names in {
        None: ["executor.queue", "executor.planning"],
        "trainer": ["lock.write", "link.connect", "link.send"],
        "serve": ["lock.read", "link.receive"],
    }.items():
        for name in names:
            rig.counted(node, name, "total_calls")

    last, shown = rig.status()["transfers"][-1], rig.run("status")
    assert row_of(shown, "serve") == f"serve ready cpu:0, cpu:1 4 x 256 KiB east {RELEASE}"
    assert row_of(shown, "counted-rollout").startswith(
        "counted-rollout valid 3 counted 2 of 2 4 MiB"
    )
    assert "done counted counted-rollout 3 100% of 4 MiB" in row_of(shown, last["id"])
    assert rig.logged(None, "transfer done", transfer=last["id"], bytes=BYTES)


def test_a_reader_that_parks_a_transfer_is_named_and_counted(rig):
    policy = rig.attach("trainer", "parking", 8)
    ((weights, _),) = rig.attach("serve", "reader", 8)
    write(policy, 1)
    weights.pull("parking").wait(timeout=60)
    write(policy, 2)
    with weights.read():
        client = rig.connect("trainer")
        transfer = client.copy(client.tensors("parking"), [client.tensors("reader")])
        eventually(lambda: "rank 0 of reader is inside read" in rig.run("status"))
        assert wait_counters(rig.http(), TOKEN)["transfer.locks"]["active_count"] == 1
    transfer.wait(timeout=60)


def test_a_cluster_trace_has_tracks_arrows_and_samples(rig, tmp_path):
    sync = syncing(rig, "traced")
    rig.logged("serve", "the sampling daemon is ready")
    with rig.start("trace", "--duration-ms=1000", "-o", tmp_path / "trace.json") as command:
        while command.poll() is None:
            sync()
            time.sleep(0.05)
        assert (command.returncode, command.stderr.read()) == (0, "")
    trace = json.loads((tmp_path / "trace.json").read_text())
    tracks, hops = track_names(trace), arrows(trace)
    assert {(tracks[a["pid"]], tracks[b["pid"]]) for a, b in hops} == {
        ("trainer/cpu:0", "serve/cpu:0"),
        ("trainer/cpu:0", "serve/cpu:1"),
    }
    for sent, received in hops:
        assert (sent["name"], received["name"]) == ("send", "receive")
        assert sent["args"]["peer"] == tracks[received["pid"]]
        assert all(sent["args"][key] == received["args"][key] for key in ("transfer", "bytes"))
    phases = [e for e in events(trace, "X") if tracks[e["pid"]] == "coordinator/transfers"]
    assert {e["args"]["transfer"] for e in phases} & {a["args"]["transfer"] for a, _ in hops}
    assert {"wait to write", "wait to read"} <= {event["name"] for event in events(trace, "X")}
    assert {tracks[event["pid"]] for event in events(trace, "C")} >= {"serve"}
    assert trace["otherData"] == {"dropped_events": 0, "notes": []}
    assert os.listdir(tmp_path) == ["trace.json"]


def test_a_frozen_worker_stops_neither_the_counters_nor_the_samples(rig):
    rig.logged("serve", "the sampling daemon is ready")
    syncing(rig, "frozen")()
    rig.counted("serve", "link.receive", "total_calls")
    worker = worker_of(rig, "serve")
    worker.suspend()
    try:
        assert "link.receive" in wait_counters(rig.http("serve"), TOKEN)
        trace = ask(rig.trace_port("serve"), cmd="TRACE", duration_ms=600, token=TOKEN)["trace"]
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()
    assert trace["otherData"]["notes"] == ["serve: 1 of its workers did not answer"]
    assert max(event["ts"] for event in events(trace, "C")) > 0


def test_a_node_that_is_busy_with_another_trace_leaves_a_note(tmp_path):
    with (
        instrumented_cluster(tmp_path) as rig,
        socket.create_connection(rig.trace_port("serve")) as other,
    ):
        request = {"cmd": "TRACE", "duration_ms": 60_000, "token": TOKEN}
        other.sendall(json.dumps(request).encode() + b"\n")
        output = rig.run("trace", "--duration-ms=1", "-o", tmp_path / "trace.json")
    assert "tensorway: serve: serve is already recording a trace" in output
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert "trainer" in track_names(trace).values()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--duration-ms=60001"], "--duration-ms must be above 0 and at most 60,000"),
        (["-o", "."], "not an ordinary file"),
        (["-o", "no/such/folder/trace.json"], "No such file or directory"),
    ],
)
def test_a_bad_trace_command_is_refused(rig, words, cause):
    assert cause in rig.run("trace", *words, status=2)


def test_a_failed_trace_keeps_the_earlier_file(rig, tmp_path):
    (tmp_path / "trace.json").write_text("earlier")
    words = ("trace", "-o", tmp_path / "trace.json")
    with rig.start(*words, env={"TENSORWAY_TOKEN": "wrong"}) as command:
        assert command.wait(60) != 0
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_watch_redraws_a_terminal_and_keeps_names_as_text(rig):
    ours, theirs = pty.openpty()
    terminal = {"TERM": "xterm", "COLUMNS": "200", "LINES": "100"}
    try:
        with watching(rig, stdout=theirs, env=terminal):
            read_until(ours, "Plan cache")
            rig.attach("serve", "[red]:smile:[/]", 8)
            assert "\x1b[2K" in read_until(ours, "[red]:smile:[/]")
    finally:
        os.close(ours)
        os.close(theirs)


def test_watch_outlives_the_coordinator_and_agents_log_their_attempts(tmp_path):
    with instrumented_cluster(tmp_path) as rig, watching(rig) as watch:
        read_until(watch.stdout.fileno(), "ready")
        rig.cluster.process().kill()
        read_until(watch.stdout.fileno(), "trying again")
        wanted = {"local": "serve", "remote": rig.cluster.coordinator, "will_retry": True}
        rig.logged("serve", "connection failed", retry_count=1, **wanted)
        rig.cluster.restart()
        read_until(watch.stdout.fileno(), "ready")


def test_an_agent_with_a_taken_port_says_so(rig, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = ["agent", f"--coordinator={rig.cluster.coordinator}", "--name=late"]
        words += [f"--socket={tmp_path}/s", f"--trace-port={taken.getsockname()[1]}"]
        agent = Daemon("the agent", words, tmp_path / "log")
        try:
            with pytest.raises(InputError, match="the trace port cannot listen on"):
                agent.wait_ready(60)
        finally:
            agent.stop()


def test_a_relay_counts_its_waits_and_a_second_transfer_its_wait_for_registers(tmp_path):
    with instrumented_cluster(tmp_path, RELAYED) as rig:
        write(rig.attach("trainer", "policy", ELEMENTS), version=1)
        replicas = [rig.attach("serve", name, ELEMENTS)[0][0] for name in "ab"]
        worker = worker_of(rig, "serve")
        worker.suspend()
        try:
            pulls = [replicas[0].pull("policy")]
            rig.counted("gateway", "link.slot", "active_count")
            pulls.append(replicas[1].pull("policy"))
            rig.counted(None, "transfer.registers", "active_count")
            used = scrape(rig.http(), TOKEN)["tensorway_register_used_bytes", "gateway/cpu:0"]
            assert 0 < used <= 4096
            assert "registers" in rig.status()["transfers"][1]["waiting_for"]
        finally:
            worker.resume()
        for pull in pulls:
            pull.wait(timeout=60)
