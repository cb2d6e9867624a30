"""Data connections, between real transports on loopback and against hand-made peers."""

import contextlib
import os
import random
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorway.backends.interface import BackendConfig, Lease
from tensorway.backends.tcp import listener, wire
from tensorway.backends.tcp.transport import TcpTransport
from tensorway.core.cluster import topology
from tensorway.core.cluster.topology import Device, DeviceId, Node
from tensorway.core.errors import CancelledError, LinkError, TensorwayError
from tensorway.core.plans.program import Channel, Chunk
from tensorway.core.plans.run import Endpoint, Run
from tensorway.telemetry import connection_log

TOKEN = "the shared secret"
A, B = DeviceId("a", "cpu:0"), DeviceId("b", "cpu:0")


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(name, token=TOKEN, **config):
            node = Node(name, (Device("cpu:0"),))
            transport = TcpTransport(BackendConfig(node, ("cpu:0",), token=token, **config))
            stack.callback(transport.close)
            return transport

        yield start


@pytest.fixture
def background():
    with ThreadPoolExecutor(4) as pool:
        yield pool.submit


class End:
    """One end of a channel from a to b. Only a sender has a `port` to reach."""

    def __init__(self, transport, attempt, port=None, size=4096, host="127.0.0.1"):
        outgoing = port is not None
        self.channels = transport.channels(
            Run(attempt, b"", {}, {}, {(B, "net"): Endpoint(host, port)})
        )
        channel = Channel(
            B if outgoing else A, outgoing, topology.TransportKind.TCP, "net", "net", 0
        )
        self.end = self.channels.end(A if outgoing else B, channel)
        self.data = np.full(size, attempt % 251 + 1 if outgoing else 0, np.uint8)
        self.chunk = Chunk(0, 0, 0, 0, 0, 0, size)

    def move(self):
        move, ok = self.end.send if self.end.channel.outgoing else self.end.receive, False
        try:
            move(self.chunk, self.data.ctypes.data, len(self.data))
            ok = True
        finally:
            self.channels.close(ok)


def exchange(a, b, attempt, port=None, **options):
    sender, receiver = End(a, attempt, port or b.port, **options), End(b, attempt)
    sender.move()
    receiver.move()
    assert np.array_equal(receiver.data, sender.data)


def frame_header(attempt, chunk):
    """The header as docs/backends.md lays it out, and as release 0.1.0 sends it."""
    return struct.pack("<QiIqq", attempt, chunk.flow, chunk.edge, chunk.start, chunk.stop)


def connect(port):
    return socket.create_connection(("127.0.0.1", port), 20)


def read(connection, size):
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data


def proven(port):
    connection = connect(port)
    answer, proof = wire.answer(TOKEN, read(connection, wire.CHALLENGE_SIZE))
    connection.sendall(answer)
    assert read(connection, wire.PROOF_SIZE) == proof
    return connection


def opened(port, attempt):
    connection = proven(port)
    connection.sendall(wire.open_request(wire.CHANNEL, wire.channel_key(attempt, A, B, 0)))
    assert read(connection, 1) == wire.OPENED
    return connection


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


class Proxy:
    """Stands between two transports, to count, record and lose their connections."""

    def __init__(self, port):
        self._server, self._target = socket.create_server(("127.0.0.1", 0)), port
        self.port, self.pairs, self.seen, self.muted = self._server.getsockname()[1], [], [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.pairs.append(pair := (self._server.accept()[0], connect(self._target)))
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.seen.append(data)
                if source not in self.muted:
                    target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def wait_until_finished(self):
        while wire.FINISHED not in self.seen:
            time.sleep(0.005)
        self.seen.remove(wire.FINISHED)
        time.sleep(0.1)

    def close(self):
        for each in (self._server, *(end for pair in self.pairs for end in pair)):
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def test_a_connection_is_reused_and_never_carries_the_token(start):
    a, b = start("a"), start("b")
    with contextlib.closing(Proxy(b.port)) as proxy:
        for attempt in range(3):
            exchange(a, b, attempt, proxy.port)
            proxy.wait_until_finished()
        assert len(proxy.pairs) == 1
        assert TOKEN.encode() not in b"".join(proxy.seen)


def test_a_connection_with_unread_chunks_is_not_reused(start):
    a, b = start("a"), start("b")
    End(a, 1, b.port).move()
    exchange(a, b, 2)
    late = End(b, 1)
    late.move()
    assert (late.data == 2).all()


@pytest.mark.parametrize("fault", ["closed", "silent", "unacknowledged"])
def test_a_stale_pooled_connection_does_not_fail_a_copy(start, fault):
    a, b = start("a", link_timeout=2), start("b")
    with contextlib.closing(Proxy(b.port)) as proxy:
        exchange(a, b, 1, proxy.port)
        proxy.wait_until_finished()
        near, far = proxy.pairs[0]
        if fault == "closed":
            near.shutdown(socket.SHUT_RDWR)
        else:
            proxy.muted.add(near if fault == "silent" else far)
        exchange(a, b, 2, proxy.port)
        assert len(proxy.pairs) == 2


def test_a_reader_may_be_later_than_the_link_timeout(start, background):
    a, b = start("a", link_timeout=1), start("b", link_timeout=1)
    sender = End(a, 1, b.port, size=32 << 20)
    sending = background(sender.move)
    time.sleep(2.5)
    assert sender.channels.waiting_for == (B,) and 0 < sender.channels.moved < 32 << 20
    receiver = End(b, 1, size=32 << 20)
    receiver.move()
    sending.result()
    assert np.array_equal(receiver.data, sender.data)


@pytest.mark.parametrize("tokens", [(TOKEN, "another"), (None, TOKEN), (TOKEN, None)])
def test_both_ends_need_the_same_token(start, tokens):
    a, b = start("a", tokens[0]), start("b", tokens[1])
    with pytest.raises(LinkError, match="same token") as raised:
        End(a, 1, b.port).move()
    assert raised.value.node == "b" and TOKEN not in str(raised.value)


def test_a_recorded_handshake_cannot_be_replayed(start):
    b = start("b")
    with connect(b.port) as first, connect(b.port) as second:
        answer, proof = wire.answer(TOKEN, read(first, wire.CHALLENGE_SIZE))
        read(second, wire.CHALLENGE_SIZE)
        second.sendall(answer)
        assert read(second, wire.PROOF_SIZE + 1) == bytes(wire.PROOF_SIZE) != proof


def test_a_listener_without_the_token_is_sent_no_data(start, background):
    with socket.create_server(("127.0.0.1", 0)) as server:
        sending = background(End(start("a"), 1, server.getsockname()[1]).move)
        with server.accept()[0] as connection:
            connection.sendall(wire.MAGIC + bytes(wire.NONCE_SIZE))
            answer = read(connection, wire.NONCE_SIZE + wire.PROOF_SIZE)
            connection.sendall(answer[wire.NONCE_SIZE :])
            assert read(connection, 1) == b""
        assert isinstance(sending.exception(), LinkError)


def test_each_failed_connect_is_logged(start):
    records = []
    remove = connection_log.add_sink(records.append)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(LinkError, match=r"b/cpu:0 at 127\.0\.0\.1.*refused"):
            End(start("a"), 1, deaf.getsockname()[1]).move()
    connection_log.flush(10)
    remove()
    assert [(r.retry_count, r.will_retry) for r in records] == [(0, True), (1, True), (2, False)]


def test_a_listener_that_never_answers_ends_in_a_timeout_or_an_abort(start, background):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1]
        with pytest.raises(LinkError, match="no answer in time"):
            End(start("a", link_timeout=0.3), 1, port).move()
        patient = End(start("a", link_timeout=600), 2, port)
        sending = background(patient.move)
        time.sleep(0.1)
        patient.channels.abort()
        assert isinstance(sending.exception(30), CancelledError)


def test_silent_callers_are_bounded_and_hold_up_nobody(start):
    a, b = start("a"), start("b", link_timeout=600)
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(connect(b.port)) for _ in range(listener.MAX_HANDSHAKES + 5)]
        callers[-1].sendall(b"half")
        exchange(a, b, 1)
        assert all(map(is_closed, callers[:5]))
    with connect(start("b", link_timeout=0.2).port) as caller:
        assert is_closed(caller)


def test_a_connection_of_an_ended_attempt_is_dropped(start):
    b = start("b")
    with opened(b.port, 1) as early:
        time.sleep(0.05)
        b.refuse(1)
        with opened(b.port, 1) as late:
            assert is_closed(early) and is_closed(late)


def test_a_lapsed_lease_stops_a_receive_that_was_already_waiting(start, background):
    lease = Lease()
    lease.until = time.monotonic() + 0.3
    b = start("b", lease=lease)
    receiver = End(b, 1)
    with opened(b.port, 1) as connection:
        connection.sendall(frame_header(1, receiver.chunk))
        receiving = background(receiver.move)
        time.sleep(0.35)
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"x" * 4096)
        assert "lost touch" in str(receiving.exception(30))
    assert not receiver.data.any()


def test_a_frame_has_the_released_layout(start):
    b, chunk = start("b"), Chunk(0, flow=3, edge=5, step=0, number=1, start=4096, stop=8192)
    receiver = End(b, 7)
    receiver.chunk = chunk
    with opened(b.port, 7) as connection:
        connection.sendall(frame_header(7, chunk) + b"x" * 4096)
        receiver.move()
    assert receiver.data.tobytes() == b"x" * 4096


def test_fuzzed_frames_write_nothing(start):
    b, rng = start("b"), random.Random(0)
    for attempt in range(150):
        receiver = End(b, attempt)
        frame = bytearray(frame_header(attempt, receiver.chunk))
        if attempt % 3:
            frame[rng.randrange(len(frame))] ^= 1 << rng.randrange(8)
            frame += b"x" * 4096
        else:
            frame = rng.choice([frame[: rng.randrange(1, len(frame))], rng.randbytes(99)])
        with opened(b.port, attempt) as connection:
            connection.sendall(frame)
        with pytest.raises(LinkError, match="from a/cpu:0"):
            receiver.move()
        assert not receiver.data.any()


def test_fuzzed_handshakes_leave_the_listener_serving(start, caplog):
    a, b, rng = start("a"), start("b"), random.Random(0)
    exchange(a, b, 1)
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(200):
        request = bytearray(wire.open_request(wire.CHANNEL, rng.randbytes(24)))
        request[rng.randrange(11)] ^= 1 << rng.randrange(8)
        with rng.choice([connect, proven])(b.port) as caller:
            caller.sendall(rng.choice([rng.randbytes(rng.randrange(200)), request]))
    exchange(a, b, 2)
    b.close()
    assert len(os.listdir("/proc/self/fd")) <= before
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_other_kinds_of_connection_go_to_their_service(start):
    a, b = start("a"), start("b")

    def echo_key(connection, key):
        with connection:
            connection.sendall(key)

    b.serve("echo", echo_key)
    with a.dial(Endpoint("127.0.0.1", b.port), B, "echo", b"hello") as connection:
        assert read(connection, 6) == b"hello"
    with pytest.raises(LinkError):
        a.dial(Endpoint("127.0.0.1", b.port), B, "unknown", b"")


def test_every_host_listens_on_one_port(start):
    a, b = start("a"), start("b", listen_hosts=("127.0.0.2", "127.0.0.3", "127.0.0.2"))
    for last in (1, 2, 3):
        exchange(a, b, last, host=f"127.0.0.{last}")
    with pytest.raises(TensorwayError, match="cannot listen for data on"):
        start("b", listen_hosts=("x" * 99,))


def cut_the_link(reader_is_late):
    """Runs in a network namespace of its own."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    a, b = (TcpTransport(BackendConfig(Node(name, ()), (), link_timeout=1)) for name in "ab")
    sender, receiver = End(a, 1, b.port, size=64 << 20), End(b, 1, size=64 << 20)
    if not reader_is_late:
        subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", "tbf", *SLOW], check=True)
    with ThreadPoolExecutor(2) as pool:
        ends = {"b": sender} if reader_is_late else {"b": sender, "a": receiver}
        moving = {peer: pool.submit(end.move) for peer, end in ends.items()}
        while not sender.channels.moved:
            time.sleep(0.01)
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
        for peer, future in moving.items():
            assert future.exception().node == peer


SLOW = ["rate", "20mbit", "burst", "256kb", "latency", "20ms"]


@pytest.mark.parametrize("reader_is_late", [False, True])
def test_a_cut_link_ends_both_sides_with_the_peers_name(reader_is_late):
    isolated = ["unshare", "--map-root-user", "--net"]
    probe = f"{' '.join(isolated)} tc qdisc add dev lo root tbf {' '.join(SLOW)}"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("this machine gives no network namespace with a shaped link")
    code = f"from tests.backends.test_transport import cut_the_link; cut_the_link({reader_is_late})"
    subprocess.run([*isolated, sys.executable, "-c", code], check=True, timeout=60)
