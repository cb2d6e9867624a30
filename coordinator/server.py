"""The coordinator as a process."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tensorway.coordinator.config import CoordinatorConfig
from tensorway.coordinator.executor import Executor
from tensorway.coordinator.rpc.auth import TokenCheck
from tensorway.coordinator.rpc.handler import Handler
from tensorway.coordinator.tasks import Drain
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import InputError
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address, is_loopback, own_addresses
from tensorway.core.system.daemon import run_daemon
from tensorway.protos.coordinator_pb2_grpc import add_CoordinatorServicer_to_server
from tensorway.protos.streams.grpc_channels import MESSAGE_OPTIONS
from tensorway.telemetry.instruments import Instruments

log = logging.getLogger(__name__)

MAX_GRPC_CONNECTIONS = 32_768
_IDLE_MS = 10_000
_SERVER_OPTIONS = (
    *MESSAGE_OPTIONS,
    # Two coordinators on one port would each get some of the agents.
    ("grpc.so_reuseport", 0),
    # Keepalives notice a command line whose machine has gone, so that its job's sets are released.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    # Anyone can connect, since the token comes with each call. Agents and commands always have a
    # call open, so they are never idle.
    ("grpc.max_allowed_incoming_connections", MAX_GRPC_CONNECTIONS),
    ("grpc.server_handshake_timeout_ms", _IDLE_MS),
    ("grpc.max_connection_idle_ms", _IDLE_MS),
)


def run_coordinator(config: CoordinatorConfig, ready: Callable[[Address], None]) -> None:
    """Serve until SIGTERM or SIGINT, then let running transfers end."""
    config.access.check_listen(config.listen.host, "the coordinator")
    run_daemon(lambda stopping: serve(config, ready, stopping))


async def serve(
    config: CoordinatorConfig, ready: Callable[[Address], None], stopping: asyncio.Event
) -> None:
    deadlines = Deadlines(config.deadline)
    executor = Executor(deadlines, config.cluster.topology.uplinks if config.cluster else ())
    checks = health.aio.HealthServicer()
    server = grpc.aio.server(
        interceptors=[TokenCheck(config.access, checks)], options=_SERVER_OPTIONS
    )
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    async with contextlib.AsyncExitStack() as stack:
        instruments = Instruments("coordinator", config.http, config.trace, config.access)
        handler = Handler(config, executor, stack.enter_context(instruments).record)
        add_CoordinatorServicer_to_server(handler, server)
        address = _bind(server, config)
        executor.start()
        stack.callback(executor.stop)
        await server.start()
        stack.push_async_callback(server.stop, deadlines.drain)
        stack.callback(handler.close)
        stack.callback(asyncio.create_task(handler.watch()).cancel)
        log.info("the coordinator is listening", extra={"address": str(address)})
        ready(address)
        await stopping.wait()
        # This waits for the watchers of our health, and one of them may have stopped reading.
        with contextlib.suppress(TimeoutError):
            not_serving = checks.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
            await asyncio.wait_for(not_serving, deadlines.heartbeat)
        drain = Drain()
        executor.post(drain)
        await asyncio.wait([asyncio.wrap_future(drain.done)], timeout=deadlines.total)
        # Let the streams send the last replies.
        await asyncio.sleep(0.02)


def _bind(server: grpc.aio.Server, config: CoordinatorConfig) -> Address:
    access, (host, port) = config.access, config.listen
    if access.tls_ca is not None and access.tls_cert is None:
        raise InputError("a coordinator with --tls-ca needs --tls-cert and --tls-key too")
    # Given a name, gRPC is content with any one of its addresses, even if a second coordinator has
    # another. So we resolve it, and need them all.
    for ip in (addresses := own_addresses(host)):
        try:
            port = _add_port(server, Address(ip, port), access)
        except RuntimeError:
            certificate = ", or the certificate and key are not a pair" if access.tls_cert else ""
            message = f"cannot listen on {config.listen}: the port is taken{certificate}"
            raise InputError(message) from None
    if not is_loopback(host) and all(map(is_loopback, addresses)):
        log.warning(
            "no other machine can reach the coordinator, because %s is loopback here: "
            "listen on 0.0.0.0, or on one of this machine's IP addresses",
            host,
        )
    return Address(host, port)


def _add_port(server: grpc.aio.Server, address: Address, access: Credentials) -> int:
    if access.tls_cert is None:
        return server.add_insecure_port(str(address))
    credentials = grpc.ssl_server_credentials(
        [(access.tls_key, access.tls_cert)], access.tls_ca, access.tls_ca is not None
    )
    return server.add_secure_port(str(address), credentials)
