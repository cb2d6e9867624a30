"""Tests the HTTP port and the trace port over real sockets."""

import contextlib
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rigs.commands import eventually
from rigs.telemetry.probes import (
    ANY_PORT,
    ask,
    events,
    exchange,
    fetch,
    scrape,
    track_names,
    wait_counters,
)
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.telemetry import metrics, tracing
from tensorway.telemetry.counters import wait_counter
from tensorway.telemetry.instruments import Instruments
from tensorway.telemetry.ports import server as ports
from tensorway.telemetry.recording import Recording


class Workers:
    """Stands in for two workers, of which one answers and one is frozen."""

    def counters(self):
        values = {"active_count": 2, "total_calls": 5, "total_time_us": 70, "max_time_us": 40}
        return [{"test.worker": values}] * 2

    def start_recording(self):
        self.started = time.monotonic_ns()

    def stop_recording(self):
        row = ["copy", "cpu:3", self.started, self.started + 9, None, None, {}]
        return [json.dumps({"dropped": 4, "spans": [row]}).encode(), b""]


@pytest.fixture
def node():
    with Instruments("node", ANY_PORT, ANY_PORT, Credentials(), Workers()) as instruments:
        yield instruments


def assert_serving(node):
    assert fetch(node.http, "/healthz") == (200, b"ok\n")
    assert ask(node.trace, cmd="PING") == {"status": "ok"}


def test_routes(node):
    assert fetch(node.http, "/handler/ping", "POST", body=b"{}") == (200, b"pong")
    assert fetch(node.http, "/healthz?probe=1", "HEAD") == (200, b"")
    assert fetch(node.http, "/handler/other", "POST")[0] == 404
    assert fetch(node.http, "/metrics", "DELETE")[0] == 501


def test_counters_show_a_wait_that_is_still_going_and_include_the_workers(node):
    with wait_counter("test.http").waiting():
        seen = wait_counters(node.http)
    assert seen["test.http"]["active_count"] == 1
    assert seen["test.worker"] == {
        "active_count": 4,
        "total_calls": 10,
        "total_time_us": 140,
        "max_time_us": 40,
    }
    assert wait_counters(node.http)["test.http"]["active_count"] == 0


def test_metrics_keep_names_as_text(node):
    name = 'a"} 9\nforged{x="\\ é'
    before = scrape(node.http)
    metrics.count_link_bytes(name, "serve", "west", 5)
    metrics.count_link_bytes(name, "serve", "west", 6)
    metrics.observe_transfer(0.3, "done")
    metrics.count_plan_cache(hit=True)
    metrics.set_register_use(name, 3, 8)
    rise = {key: value - before.get(key, 0) for key, value in scrape(node.http).items()}
    assert rise["tensorway_link_bytes_total", "west", "serve", name] == 11
    assert rise["tensorway_transfer_seconds_bucket", "0.25", "done"] == 0
    assert rise["tensorway_transfer_seconds_bucket", "0.5", "done"] == 1
    assert rise["tensorway_plan_cache_lookups_total", "hit"] == 1
    assert rise["tensorway_register_used_bytes", name] == 3
    assert before["tensorway_waits_active", "test.worker"] == 4
    assert all(key[0].startswith("tensorway_") for key in rise)


def test_a_trace_holds_the_workers_and_says_what_is_missing(node):
    trace = ask(node.trace, cmd="TRACE", duration_ms=30)["trace"]
    recording, copy = events(trace, "X")
    assert recording["dur"] >= 30_000
    assert recording["args"]["active_waits"]["test.worker"] == 4
    assert track_names(trace)[copy["pid"]] == "node/cpu:3"
    assert trace["otherData"]["dropped_events"] == 4
    assert "node: 1 of its workers did not answer" in trace["otherData"]["notes"]


def test_a_second_trace_is_refused_and_stopping_cuts_the_first_short():
    with ThreadPoolExecutor(1) as pool:
        with Instruments("node", ANY_PORT, ANY_PORT, Credentials()) as node:
            first = pool.submit(node.record, 60_000)
            eventually(tracing.is_tracing)
            refusal = ask(node.trace, cmd="TRACE", duration_ms=1)
            assert refusal == {"status": "error", "error": "node is already recording a trace"}
            assert_serving(node)
        assert "cut short" in Recording.decode(first.result(20)).notes[0]


def test_a_failed_trace_leaves_tracing_off(node, monkeypatch):
    def fail(_):
        raise TensorwayError("no worker")

    with monkeypatch.context() as patch:
        patch.setattr(Workers, "stop_recording", fail)
        assert ask(node.trace, cmd="TRACE", duration_ms=1)["error"] == "no worker"
    assert not tracing.is_tracing()
    assert ask(node.trace, cmd="TRACE", duration_ms=1)["status"] == "ok"


def test_the_token_guards_everything_but_health():
    with Instruments("node", ANY_PORT, ANY_PORT, Credentials("s3cret")) as node:
        assert fetch(node.http, "/healthz")[0] == 200
        for path in ("/metrics", "/handler/ping", "/handler/wait_counter_values"):
            statuses = [fetch(node.http, path, "POST", t)[0] for t in (None, "s3cre", "s3cret")]
            assert statuses == [401, 401, 200]
        assert fetch(node.http, "/healthz/../metrics")[0] == 401
        assert ask(node.trace, cmd="PING")["status"] == "error"
        assert ask(node.trace, cmd="PING", token="s3cret") == {"status": "ok"}


@pytest.mark.parametrize("port", ["http", "trace"])
def test_listening_beyond_loopback_needs_a_secret(port):
    addresses = {"http": None, "trace": None, port: Address("0.0.0.0", 0)}
    with pytest.raises(InputError, match="beyond loopback"):
        Instruments("node", **addresses, access=Credentials()).__enter__()


def test_a_taken_port_is_named_and_nothing_is_left_running(node):
    before = set(threading.enumerate())
    with pytest.raises(InputError, match=f"trace port cannot listen on {node.trace}: Address"):
        Instruments("other", ANY_PORT, node.trace, Credentials()).__enter__()
    assert set(threading.enumerate()) <= before


def test_oversized_requests_get_an_error(node):
    answer = json.loads(exchange(node.trace, b"x" * 300_000))
    assert answer == {"status": "error", "error": "a request is at most 32,768 bytes"}
    assert exchange(node.http, b"GET /" + b"x" * 300_000).startswith(b"HTTP/1.0 431 ")
    headers = b"GET /healthz HTTP/1.1\r\n" + b"A: %s\r\n" % (b"b" * 5000) * 50
    assert exchange(node.http, headers).startswith(b"HTTP/1.0 431 ")
    assert_serving(node)


def test_the_size_limit_is_for_each_request_of_a_connection(node):
    assert exchange(node.trace, b'{"cmd": "PING"}\n' * 3000) == b'{"status": "ok"}\n' * 3000


def test_half_sent_requests_hold_up_nobody_and_are_bounded(node):
    before = threading.active_count()
    with contextlib.ExitStack() as stack:
        for address, half in [(node.http, b"GET /metr"), (node.trace, b'{"cmd": ')]:
            for _ in range(3 * ports.MAX_CONNECTIONS):
                stack.enter_context(socket.create_connection(address)).sendall(half)
        assert_serving(node)
        eventually(lambda: threading.active_count() <= before + 2 * ports.MAX_CONNECTIONS, 5)
    eventually(lambda: threading.active_count() <= before)


def test_a_full_port_turns_a_caller_away_rather_than_drop_a_request_that_it_is_serving(monkeypatch):
    monkeypatch.setattr(ports, "MAX_CONNECTIONS", 1)
    serving, may_answer = threading.Event(), threading.Event()

    def echo(connection):
        line = connection.read_line()
        serving.set()
        may_answer.wait(30)
        connection.write(line)

    server = ports.BoundedServer(ANY_PORT, "a port", echo)
    with contextlib.closing(server), ThreadPoolExecutor(1) as pool:
        first = pool.submit(exchange, server.address, b"first\n")
        assert serving.wait(30)
        with socket.create_connection(server.address, timeout=20) as second:
            assert second.recv(1) == b""
        may_answer.set()
        assert first.result(30) == b"first\n"


@pytest.mark.parametrize("port", ["http", "trace"])
def test_a_trickle_is_cut_off_at_the_deadline(node, port, monkeypatch):
    monkeypatch.setattr(ports, "REQUEST_SECONDS", 0.2)
    with socket.create_connection(getattr(node, port)) as sock, pytest.raises(ConnectionError):
        for _ in range(1000):
            sock.sendall(b"x")
            time.sleep(0.02)


def test_fuzzed_requests_never_pass_the_token_or_break_a_port(caplog):
    rng = random.Random(8)
    request = b"POST /metrics HTTP/1.1\r\nAuthorization: Bearer no\r\nContent-Length: 2\r\n\r\n{}"
    statuses = set()
    with Instruments("node", ANY_PORT, ANY_PORT, Credentials("s3cret")) as node:
        for _ in range(300):
            data = bytearray(request)
            for _ in range(rng.randrange(1, 5)):
                at = rng.randrange(len(data))
                data[at : at + rng.randrange(6)] = rng.randbytes(rng.randrange(6))
            answer = exchange(node.http, data)
            assert b"tensorway_" not in answer
            statuses.add(answer[:12])
            lines = exchange(node.trace, data).splitlines()
            assert {json.loads(line)["status"] for line in lines} == {"error"}
        assert fetch(node.http, "/metrics", token="s3cret")[0] == 200
    assert {b"HTTP/1.0 400", b"HTTP/1.0 401"} <= statuses
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
