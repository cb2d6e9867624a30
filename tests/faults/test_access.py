"""The daemons refuse every connection that lacks the token or a trusted certificate."""

import json
import shutil
import socket
import subprocess

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorway as tw
from rigs import netns
from rigs.chaos.processes import workers_of
from rigs.faults import PAIR, FaultyCluster, fails, weights
from rigs.sets import WAIT
from rigs.telemetry.probes import ask, exchange, fetch
from tensorway.backends.tcp import wire
from tensorway.client.control import CoordinatorSession
from tensorway.coordinator.config import DEFAULT_LISTEN
from tensorway.core.limits import MAX_MESSAGE_BYTES
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import LOOPBACK, Address, is_loopback
from tensorway.launch.daemon import Daemon
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.streams.grpc_channels import TOKEN_KEY, call_metadata, open_channel

TOKEN = "correct-horse-battery-staple"
WRONG = [None, "wrong", TOKEN[:-1], TOKEN + "x", TOKEN.upper()]
PORTS = ["--http=:0", "--trace-port=0"]
SERVICE = pb.DESCRIPTOR.services_by_name["Coordinator"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with FaultyCluster(
        tmp_path_factory.mktemp("access"),
        PAIR,
        access=Credentials(TOKEN),
        deadline=10,
        env={"TENSORWAY_TOKEN": TOKEN},
        coordinator_args=PORTS,
        agent_args={"serve": PORTS},
    ) as cluster:
        yield cluster


def processes(rig):
    daemons = [psutil.Process(rig.process(node).pid) for node in (None, *rig.nodes)]
    return [each for daemon in daemons for each in (daemon, *daemon.children(recursive=True))]


def listening(process):
    sockets = process.net_connections("tcp")
    found = (each.laddr for each in sockets if each.status == psutil.CONN_LISTEN)
    return [Address(host.removeprefix("::ffff:"), port) for host, port in found]


def start(tmp_path, *arguments, **options):
    """Starts a daemon, and stops it once it is ready."""
    daemon = Daemon("it", list(map(str, arguments)), tmp_path / "daemon.log", **options)
    try:
        return daemon.wait_ready(WAIT)
    finally:
        daemon.stop()


def test_everything_listens_on_loopback_by_default(rig):
    addresses = [address for process in processes(rig) for address in listening(process)]
    # gRPC, two HTTP ports, two trace ports and two workers.
    assert len(addresses) == 7
    assert all(is_loopback(address.host) for address in (DEFAULT_LISTEN, *addresses))


def test_listening_elsewhere_needs_a_token_or_insecure(tmp_path):
    if reason := netns.unavailable():
        pytest.skip(reason)
    (token := tmp_path / "token").write_text(f"{TOKEN}\n")
    with netns.Namespaces() as namespaces:
        host, inside = namespaces.join("host", "net"), {"prefix": namespaces.prefix("host")}
        coordinator = ["coordinator", f"--listen={host}:7450"]
        with pytest.raises(tw.InputError, match="beyond loopback, with no secret"):
            start(tmp_path, *coordinator, **inside)
        for permit in ("--insecure", f"--token-file={token}"):
            assert start(tmp_path, *coordinator, permit, **inside) == f"{host}:7450"


def test_an_agent_with_no_secret_keeps_its_workers_on_loopback(rig, tmp_path):
    (file := tmp_path / "cluster.yaml").write_text(
        "nodes: {far: {devices: [cpu:0], networks: {net: {bandwidth: 1Gbit, address: 192.0.2.1}}}}"
    )
    arguments = [f"--coordinator={rig.coordinator}", f"--socket={tmp_path}/s", f"--cluster={file}"]
    with pytest.raises(tw.InputError, match="beyond loopback, with no secret"):
        start(tmp_path, "agent", "--name=far", *arguments)


@pytest.mark.parametrize("method", [method.name for method in SERVICE.methods])
def test_every_rpc_wants_the_token(rig, method):
    with open_channel(Address.parse(rig.coordinator), Credentials()) as channel:
        call = channel.stream_stream(f"/{SERVICE.full_name}/{method}")
        for token in WRONG:
            metadata = [(TOKEN_KEY, token)] if token else []
            with pytest.raises(grpc.RpcError) as caught:
                next(call(iter([b""]), metadata=metadata, timeout=WAIT))
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_health_wants_none(rig):
    with open_channel(Address.parse(rig.coordinator), Credentials()) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), WAIT)
    assert answer.status == answer.SERVING


def test_an_agent_with_the_wrong_token_is_told_so_and_exits(rig, tmp_path):
    arguments = ["agent", f"--coordinator={rig.coordinator}", f"--socket={rig.socket('serve')}2"]
    with pytest.raises(tw.InputError, match="the token is wrong"):
        start(tmp_path, *arguments, env={"TENSORWAY_TOKEN": "wrong"})
    assert rig.ready_nodes() == set(rig.nodes)


@pytest.mark.parametrize("token", [*WRONG, TOKEN])
def test_a_workers_data_port_wants_proof_of_the_token(rig, token):
    (worker,) = workers_of(rig.process("serve").pid)
    with socket.create_connection(listening(worker)[0], WAIT) as sock, sock.makefile("rb") as heard:
        answer, expected = wire.answer(token, heard.read(wire.CHALLENGE_SIZE))
        sock.sendall(answer)
        proof = heard.read(wire.PROOF_SIZE)
        assert (proof == expected) == (token == TOKEN)
        assert token == TOKEN or (not any(proof) and heard.read() == b"")


def test_the_token_is_in_no_log_status_answer_or_process_list(rig):
    policy, rollout = rig.group("trainer", "policy", version=1), rig.group("serve", "rollout")
    rollout.pull(policy)
    fails(rollout.start_pull(policy, version=0)[0])
    seen = [json.dumps(rig.status()), repr(rig.access)]
    for node in (None, "serve"):
        ports = listening(psutil.Process(rig.process(node).pid))
        ports = [port for port in ports if str(port) != rig.coordinator]
        ports.sort(key=lambda port: exchange(port, b"GET /healthz HTTP/1.0\r\n\r\n"))
        http, trace = ports
        assert fetch(http, "/metrics", token=TOKEN + "x")[0] == 401
        seen += [fetch(http, path, token=TOKEN)[1].decode() for path in ("/metrics", f"/{TOKEN}")]
        assert ask(trace, cmd="PING", token=TOKEN + "x")["status"] == "error"
        seen.append(json.dumps(ask(trace, cmd="TRACE", duration_ms=5, token=TOKEN)))
    seen += [rig.process(node).log.read_text() for node in (None, *rig.nodes)]
    seen += [" ".join(process.cmdline()) for process in processes(rig)]
    assert "tensorway_link_bytes_total" in "".join(seen)
    assert not [text for text in seen if TOKEN in text]


def test_a_message_past_the_limit_is_refused(rig):
    with grpc.insecure_channel(rig.coordinator, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary(f"/{SERVICE.full_name}/OnboardNodeAgent")
        with pytest.raises(grpc.RpcError) as caught:
            call(bytes(MAX_MESSAGE_BYTES + 1), WAIT, call_metadata(rig.access))
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert rig.ready_nodes() == set(rig.nodes)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """`server` and `client` are signed by `ca`, and `stranger` by itself."""
    if not shutil.which("openssl"):
        pytest.skip("making certificates needs openssl")
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("ca", "server", "client", "stranger"):
        command = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.pem"
        if name in ("server", "client"):
            command += f" -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:{LOOPBACK}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("mutual", [False, True], ids=["tls", "mutual"])
def test_tls(certificates, tmp_path, mutual):
    def files(identity=None, trusted=None):
        own = {"tls_cert": f"{identity}.pem", "tls_key": f"{identity}.key"} if identity else {}
        names = own | ({"tls_ca": f"{trusted}.pem"} if trusted else {})
        return {option: certificates / name for option, name in names.items()}

    def flags(paths):
        return [f"--{option.replace('_', '-')}={path}" for option, path in paths.items()]

    def access(paths):
        return Credentials(TOKEN, **{option: path.read_bytes() for option, path in paths.items()})

    right = files("client" if mutual else None, "ca")
    refused = [files(), files("client", "stranger")]
    refused += [files(None, "ca"), files("stranger", "ca")] if mutual else []
    with FaultyCluster(
        tmp_path,
        PAIR,
        proxied=["serve"],
        access=access(right),
        deadline=10,
        env={"TENSORWAY_TOKEN": TOKEN},
        coordinator_args=flags(files("server", "ca" if mutual else None)),
        agent_args=dict.fromkeys(("trainer", "serve"), flags(right)),
    ) as rig:
        policy, rollout = rig.group("trainer", "policy", version=1), rig.group("serve", "rollout")
        rollout.pull(policy)
        rollout.check(1, weights(1))
        assert rig.ready_nodes() == {"trainer", "serve"}
        overheard = b"".join(rig.proxies["serve"].first_bytes)
        assert overheard and not any(word.encode() in overheard for word in (TOKEN, "cpu:0"))
        for paths in refused:
            with pytest.raises(tw.TensorwayError, match="cannot reach the coordinator"):
                CoordinatorSession(Address.parse(rig.coordinator), access(paths), timeout=0)
