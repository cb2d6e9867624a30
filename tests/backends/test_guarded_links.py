"""Data connections that are encrypted, dialled by the receiver, or kept to some ports or a NIC."""

import contextlib
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rigs import netns
from rigs.wan.certificates import Authority
from tensorway.backends.interface import BackendConfig
from tensorway.backends.tcp import tls, wire
from tensorway.backends.tcp.transport import TcpTransport
from tensorway.core.cluster.topology import DeviceId, HopOptions, Membership, Node, TransportKind
from tensorway.core.errors import InputError, LinkError
from tensorway.core.plans.program import Channel, Chunk
from tensorway.core.plans.run import Endpoint, Run
from tensorway.core.system.access import Credentials

TOKEN, HOST = "the shared secret", "127.0.0.1"
A, B = DeviceId("a", "cpu:0"), DeviceId("b", "cpu:0")
PLAIN, ENCRYPT, BACKWARDS = HopOptions.NONE, HopOptions.ENCRYPT, HopOptions.RECEIVER_DIALS
SECRET = b"a weight that nobody may overhear"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("making certificates needs openssl")
    folder = tmp_path_factory.mktemp("certificates")
    ours, theirs = Authority(folder), Authority(folder, "other-ca")
    ours.sign("good", HOST)
    ours.sign("elsewhere", "127.0.0.9")
    theirs.sign("stranger", HOST)
    return {name: ours.credentials(name) for name in ("good", "elsewhere", "stranger")}


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(name, token=TOKEN, **config):
            config = BackendConfig(Node(name, ()), (), token=token, link_timeout=2, **config)
            return stack.enter_context(contextlib.closing(TcpTransport(config)))

        yield start


def move(transport, outgoing, attempt, options, endpoint, data, network="net"):
    """Runs one end of a channel from a to b."""
    own, peer = (A, B) if outgoing else (B, A)
    channels = transport.channels(Run(attempt, b"", {}, {}, {(peer, network): endpoint}))
    end = channels.end(
        own, Channel(peer, outgoing, TransportKind.TCP, network, network, 0, options)
    )
    timer, ok = threading.Timer(20, channels.abort), False
    timer.start()
    try:
        chunk = Chunk(0, 0, 0, 0, 0, 0, len(data))
        (end.send if outgoing else end.receive)(chunk, data.ctypes.data, len(data))
        ok = True
    finally:
        timer.cancel()
        channels.close(ok)


def exchange(a, b, attempt, options, port=None):
    """Only the end that must dial is told where its peer is."""
    sent = np.frombuffer(SECRET * 30_000, np.uint8) + np.uint8(attempt)
    received, backwards = np.zeros_like(sent), BACKWARDS in options
    endpoint = Endpoint(HOST, port or (a if backwards else b).port, binds_proof=True)
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(
            move, a, True, attempt, options, None if backwards else endpoint, sent
        )
        move(b, False, attempt, options, endpoint if backwards else None, received)
        sending.result()
    assert np.array_equal(received, sent)


def send(a, options, port, binds_proof=True):
    move(a, True, 1, options, Endpoint(HOST, port, binds_proof), np.frombuffer(SECRET, np.uint8))


@contextlib.contextmanager
def forwarder(target, host=HOST, port=0, secure=lambda near, far: (near, far)):
    """Passes one connection on to `target`. Yields its own port, and the bytes that it saw."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                seen.append(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def serve():
        ends.extend(secure(server.accept()[0], socket.create_connection(target)))
        pool.submit(pump, *ends)
        pump(*ends[::-1])

    seen, ends = [], []
    with socket.create_server((host, port)) as server, ThreadPoolExecutor(2) as pool:
        server.settimeout(20)
        serving = pool.submit(serve)
        try:
            yield server.getsockname()[1], seen
        finally:
            for end in ends:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
        serving.result()
    for end in ends:
        end.close()


@pytest.mark.parametrize("options", [PLAIN, ENCRYPT, BACKWARDS, ENCRYPT | BACKWARDS], ids=repr)
def test_only_an_encrypted_hop_hides_its_bytes(start, certificates, options):
    # The proof names the port, so the forwarder has the same one, at the address that is dialled.
    a, b = (start(name, tls=certificates["elsewhere"]) for name in "ab")
    port = (a if BACKWARDS in options else b).port
    with (
        forwarder((HOST, port), "127.0.0.9", port) as (_, seen),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(sys.modules[__name__], "HOST", "127.0.0.9")
        exchange(a, b, 0, options)
    overheard = b"".join(seen)
    assert len(overheard) > 30_000 * len(SECRET) and TOKEN.encode() not in overheard
    assert (SECRET in overheard) == (ENCRYPT not in options)


def test_pooled_connections_of_every_kind_are_kept_apart(start, certificates):
    a, b = (start(name, tls=certificates["good"]) for name in "ab")
    for attempt, options in enumerate([PLAIN, ENCRYPT, BACKWARDS, ENCRYPT | BACKWARDS] * 4):
        exchange(a, b, attempt, options)


@pytest.mark.parametrize(
    ("caller", "listener", "cause"),
    [
        ("good", "elsewhere", "certificate is not valid for '127.0.0.1'"),
        ("good", "stranger", "unable to get local issuer"),
        ("stranger", "good", "unknown ca"),
        (None, "good", "no certificate"),
        ("good", None, "b/cpu:0"),
    ],
)
def test_a_bad_certificate_is_named(start, certificates, caller, listener, cause):
    a, b = start("a", tls=certificates.get(caller)), start("b", tls=certificates.get(listener))
    with pytest.raises(LinkError, match=cause):
        send(a, ENCRYPT, b.port)


def test_tls_still_needs_the_token(start, certificates):
    a, b = start("a", "another", tls=certificates["good"]), start("b", tls=certificates["good"])
    with pytest.raises(LinkError, match="same token"):
        send(a, ENCRYPT, b.port)


def test_an_encrypted_channel_takes_no_plain_connection(start, certificates):
    a, b = (start(name, tls=certificates["good"]) for name in "ab")
    send(a, PLAIN, b.port)
    exchange(a, b, 1, ENCRYPT)


def test_a_proof_holds_in_one_tls_session_only(start, certificates):
    """A proxy with a valid certificate, which opens TLS to each side, cannot pass the proof on."""
    a, b = (start(name, tls=certificates["good"]) for name in "ab")
    proxy = tls.Tls(certificates["elsewhere"])

    def secure(near, far):
        near.sendall(far.recv(wire.CHALLENGE_SIZE, socket.MSG_WAITALL))
        far.sendall(near.recv(len(wire.START_TLS), socket.MSG_WAITALL))
        near, far = proxy.wrap(near), proxy.wrap(far, HOST)
        near.do_handshake()
        far.do_handshake()
        near.sendall(far.recv(wire.CHALLENGE_SIZE))
        far.sendall(near.recv(len(wire.START_TLS)))
        near.sendall(proofs.setdefault("listener", far.recv(wire.PROOF_SIZE)))
        return near, far

    proofs, data = {}, np.zeros(8, np.uint8)
    with (
        forwarder((HOST, b.port), "127.0.0.9", b.port, secure),
        pytest.raises(LinkError, match="same token"),
    ):
        move(a, True, 1, ENCRYPT, Endpoint("127.0.0.9", b.port, True), data)
    assert proofs == {"listener": bytes(wire.PROOF_SIZE)}


def test_a_proof_opens_only_the_worker_that_was_dialled(start):
    a, b, other = start("a"), start("b"), start("c")
    with pytest.raises(LinkError, match="another worker has answered"):
        send(a, PLAIN, other.port)
    with forwarder((HOST, b.port)) as (port, _), pytest.raises(LinkError, match="another worker"):
        send(a, PLAIN, port)
    # This is how a worker of release 0.1.0 dials, and is dialled.
    with forwarder((HOST, b.port)) as (port, _):
        send(a, PLAIN, port, binds_proof=False)


def test_an_agent_checks_its_own_certificate(certificates):
    good, other = certificates["good"], certificates["elsewhere"]
    assert not tls.why_no_tls(good)
    tls.check_certificate(good, HOST)
    tls.check_certificate(certificates["stranger"], HOST)  # Its peers may trust another CA.
    with pytest.raises(InputError, match=r"peers that dial 10\.77\.0\.1 would refuse"):
        tls.check_certificate(good, "10.77.0.1")
    assert "lacks --tls-cert, --tls-key, --tls-ca" in tls.why_no_tls(Credentials())
    for key, ca in ((other.tls_key, good.tls_ca), (good.tls_key, b"junk"), (good.tls_key, b"")):
        assert "cannot load" in tls.why_no_tls(Credentials(None, False, good.tls_cert, key, ca))


def test_workers_share_a_port_range_until_it_is_full(start):
    first = start("a").port
    ports, taken = range(first, first + 4), []
    with pytest.raises(InputError, match=f"no port of --data-ports {first}-{first + 3} is free"):
        for _ in ports:
            taken.append(start("b", data_ports=ports).port)
    assert taken and len(set(taken)) == len(taken) and set(taken) <= set(ports[1:])


def test_every_address_of_a_name_is_tried(start, monkeypatch):
    real = socket.getaddrinfo

    def two_answers(host, port, **options):
        hosts = ("127.0.0.8", "127.0.0.7") if host == "peer" else (host,)
        return [answer for each in hosts for answer in real(each, port, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", two_answers)
    a, second_only = start("a"), start("b", listen_hosts=("127.0.0.7",))
    move(a, True, 1, PLAIN, Endpoint("peer", second_only.port), np.zeros(8, np.uint8))
    both = start("b", listen_hosts=("peer",))
    for host in ("127.0.0.8", "127.0.0.7"):
        move(a, True, 2, PLAIN, Endpoint(host, both.port), np.zeros(8, np.uint8))


TWO_NICS = {"a": ("10.77.0.1", "10.77.0.2"), "b": ("10.77.0.3", "10.77.0.4")}
MIB = 1 << 20


def use_both_nics(name):
    """Runs in a namespace. Node a sends 1 MiB on each network, and 2 MiB more when b dials."""
    own, far = TWO_NICS[name], TWO_NICS["b" if name == "a" else "a"]
    node = Node(name, (), tuple(Membership(f"net{n}", address=at) for n, at in enumerate(own)))
    transport = TcpTransport(BackendConfig(node, (), own, 1.0, data_ports=range(7000, 7001)))
    print(flush=True)
    input()
    for attempt, (nic, options) in enumerate([(0, PLAIN), (1, PLAIN), (1, BACKWARDS)]):
        data = np.zeros(2 * MIB if options else MIB, np.uint8)
        move(transport, name == "a", attempt, options, Endpoint(far[nic], 7000), data, f"net{nic}")
    print(flush=True)
    input()


@pytest.mark.parametrize("arp_ignore", [1, 0])
def test_a_connection_leaves_by_the_planned_nic(arp_ignore):
    if reason := netns.unavailable():
        pytest.skip(reason)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with netns.Namespaces() as spaces, contextlib.ExitStack() as stack:
        nics, ends = {}, []
        for name, addresses in TWO_NICS.items():
            for address in addresses:
                assert spaces.join(name, "lan", nic=address) == address
            for key, value in (("all/arp_ignore", arp_ignore), ("all/rp_filter", 0)):
                setting = f"echo {value} > /proc/sys/net/ipv4/conf/{key}"
                subprocess.run([*spaces.prefix(name), "sh", "-c", setting], check=True)
            code = f"from {__name__} import use_both_nics; use_both_nics({name!r})"
            command = [*spaces.prefix(name), sys.executable, "-c", code]
            ends.append(stack.enter_context(subprocess.Popen(command, **pipes)))
        for _ in range(2):
            assert all(end.stdout.readline() for end in ends)
            nics = [spaces.sent_bytes("a", address) // MIB for address in TWO_NICS["a"]]
            for end in ends:
                print(file=end.stdin, flush=True)
    # Where any NIC may answer ARP for any address, all that can be promised is that bytes arrive.
    assert nics == [1, 3] if arp_ignore else sum(nics) == 4
