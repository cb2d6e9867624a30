"""Host names and addresses, as machines really have them."""

import asyncio
import contextlib
import socket

import pytest

import tensorway as tw
from rigs import netns
from tensorway.cli.dispatch import _parser
from tensorway.coordinator.config import CoordinatorConfig
from tensorway.coordinator.server import serve
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address, is_loopback
from tensorway.launch import daemon
from tensorway.nodeagent.config import AgentConfig
from tensorway.nodeagent.hardware.addresses import own_address, warn_if_loopback

NAMES = {
    "localhost": ["::1", "127.0.0.1"],
    "head": ["127.0.1.1"],  # as Debian gives a machine's own name
    "mixed": ["fe80::1", "127.0.0.2"],  # With no zone, the first can be neither bound nor reached.
}


@pytest.fixture
def names(monkeypatch):
    real = socket.getaddrinfo

    def getaddrinfo(host, *more, **options):
        return [each for ip in NAMES.get(host, [host]) for each in real(ip, *more, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def listen(address, ready=print):
    """Starts a coordinator in this process, and stops it once it has called `ready`."""
    (stopping := asyncio.Event()).set()
    asyncio.run(serve(CoordinatorConfig(address), ready, stopping))


def test_a_second_coordinator_is_refused_under_another_name_of_the_address(names):
    with socket.create_server(("127.0.0.1", 0)) as first:
        port = first.getsockname()[1]
        with pytest.raises(tw.InputError, match=f"listen on localhost:{port}: the port is taken"):
            listen(Address("localhost", port))


def test_every_address_of_a_name_is_tried(names):
    listen(Address("mixed", 0), lambda at: socket.create_connection(("127.0.0.2", at.port)).close())
    assert is_loopback(own_address(AgentConfig(Address("mixed", 1), "node"), False))


def test_a_name_that_is_loopback_only_here_gets_a_warning(names, caplog):
    listen(Address("localhost", 0))
    assert "loopback" not in caplog.text
    listen(Address("head", 0))
    assert "no other machine can reach the coordinator, because head is loopback" in caplog.text
    warn_if_loopback("head", "east")
    assert "on network 'east', because head is loopback here: pass --address" in caplog.text


def test_an_agent_that_may_not_listen_beyond_loopback_stays_there(names):
    assert is_loopback(own_address(AgentConfig(Address("head", 1), "node"), True))


@pytest.mark.parametrize("text", ["[::1]", "::1", "::ffff:127.0.0.1", " LocalHost "])
def test_loopback_needs_no_token_however_it_is_written(text):
    args = _parser("agent").parse_args(["agent", "--address", text])
    Credentials().check_listen(args.address, "the node")
    assert socket.getaddrinfo(args.address, 1)


@pytest.mark.parametrize("text", ["10.0.0.1:7450", "[::1]:7450", "http://head"])
def test_an_agents_address_has_no_port(text):
    with pytest.raises(tw.InputError, match="write it with no port"):
        _parser("agent").parse_args(["agent", "--address", text])


def test_an_agent_that_reaches_its_coordinator_over_loopback_is_reached_by_others(tmp_path):
    if reason := netns.unavailable():
        pytest.skip(reason)
    with netns.Namespaces() as namespaces, contextlib.ExitStack() as stack:

        def start(host, role, *options):
            if role == "agent":
                options += (f"--name={host}", f"--socket={tmp_path / host}")
            log, prefix = tmp_path / f"{host}.log", namespaces.prefix(host)
            env = {"TENSORWAY_TOKEN": "secret"}
            started = daemon.Daemon(role, [role, *options], log, env=env, prefix=prefix)
            stack.callback(started.kill)
            return started

        head, _ = (namespaces.join(host, "net") for host in ("head", "far"))
        daemons = [
            start("head", "coordinator", "--listen=0.0.0.0:7450"),
            # Only the C library knows this name for 127.0.1.1, and gRPC's own resolver does not.
            start("head", "agent", "--coordinator=127.0.257:7450"),
            start("far", "agent", f"--coordinator={head}:7450"),
        ]
        daemon.wait_ready(daemons, 60)
        source, replica = (stack.enter_context(tw.connect(tmp_path / x)) for x in ("far", "head"))
        ours, theirs = source.empty(4, "int8"), replica.empty(4, "int8")
        with source.attach("policy", {"w": ours}).write(version=1):
            ours[:] = 7
        replica.attach("replica", {"w": theirs}).pull("policy").wait(timeout=60)
        assert theirs.tolist() == [7] * 4
    assert f"will reach this one at {head}" in (tmp_path / "head.log").read_text()
