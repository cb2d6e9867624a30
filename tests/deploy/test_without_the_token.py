"""What a caller can do with no token, or with only the metrics token."""

import contextlib
import re
import subprocess
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorway as tw
from rigs.commands import eventually, tensorway
from rigs.manual import PAGES, ROOT
from rigs.telemetry.probes import ask, fetch
from tensorway.coordinator.rpc.auth import MAX_HEALTH_WATCHES
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import LOOPBACK, Address
from tensorway.launch.daemon import Daemon
from tensorway.launch.scratch import reserve_port
from tensorway.protos.streams.grpc_channels import open_channel

TOKEN, METRICS_TOKEN = "opens everything", "reads metrics"
REQUEST = health_pb2.HealthCheckRequest()
SERVING = health_pb2.HealthCheckResponse.SERVING


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without-token")
    (folder / "metrics-token").write_text(f"{METRICS_TOKEN}\n")
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(reserve_port(LOOPBACK)) for _ in range(2)]
        http, trace = (Address(*each.getsockname()) for each in held)
        arguments = ["coordinator", "--listen=:0", f"--http={http}", f"--trace-port={trace}"]
        arguments.append(f"--metrics-token-file={folder / 'metrics-token'}")
        daemon = Daemon("it", arguments, folder / "log", env={"TENSORWAY_TOKEN": TOKEN})
        stack.callback(daemon.stop)
        daemon.address, daemon.http, daemon.trace = daemon.wait_ready(60), http, trace
        yield daemon


@pytest.fixture
def channel(coordinator):
    with open_channel(Address.parse(coordinator.address), Credentials()) as channel:
        yield channel


def test_the_metrics_token_reads_metrics_and_nothing_else(coordinator, monkeypatch):
    def status(path, token):
        return fetch(coordinator.http, path, token=token)[0]

    tokens = (METRICS_TOKEN, TOKEN, METRICS_TOKEN[:-1], None)
    assert [status("/metrics", token) for token in tokens] == [200, 200, 401, 401]
    for path in ("/handler/ping", "/handler/wait_counter_values", "/metrics/../handler/ping"):
        assert status(path, METRICS_TOKEN) == 401
    assert ask(coordinator.trace, cmd="PING", token=METRICS_TOKEN)["status"] == "error"
    monkeypatch.setenv("TENSORWAY_TOKEN", METRICS_TOKEN)
    assert "the token is wrong" in tensorway("status", "--coordinator", coordinator.address).err
    assert METRICS_TOKEN not in coordinator.log.read_text()


@pytest.mark.parametrize("token", [None, METRICS_TOKEN])
def test_a_metrics_token_that_would_guard_nothing_is_refused(token):
    with pytest.raises(tw.InputError, match="needs a token too, and a different one"):
        Credentials(token, metrics_token=METRICS_TOKEN)


def test_a_health_check_is_answered_without_reading_its_request(coordinator, channel):
    def peak_kib():
        status = Path(f"/proc/{coordinator.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    health = health_pb2_grpc.HealthStub(channel)
    assert health.Check(REQUEST, 60).status == SERVING
    before = peak_kib()
    large = health_pb2.HealthCheckRequest(service="x" * (64 << 20))
    assert health.Check(large, 60).status == SERVING
    assert peak_kib() - before < 32 << 10


def test_only_so_many_may_watch_the_coordinators_health(channel):
    def watch():
        call = health_pb2_grpc.HealthStub(channel).Watch(REQUEST, 60)
        with contextlib.suppress(grpc.RpcError):
            assert next(call).status == SERVING
        return call

    watches = [watch() for _ in range(MAX_HEALTH_WATCHES)]
    assert all(each.is_active() for each in watches)
    assert watch().code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    watches.pop().cancel()
    eventually(lambda: watch().is_active())


def test_the_secrets_that_the_manual_makes_stay_out_of_git_and_the_image():
    made = {x for page in PAGES for x in re.findall(r"openssl rand.*> ([\w-]+)", page.read_text())}
    assert made == {"token", "metrics-token"}
    ignored = subprocess.check_output(
        ["git", "check-ignore", *made], cwd=ROOT, text=True, timeout=60
    )
    assert set(ignored.split()) == made
    assert {f"**/{name}" for name in made} <= set((ROOT / ".dockerignore").read_text().split())
