"""Chooses a worker's backend and transport. The worker calls it once, when it is set up."""

import contextlib

from tensorway.backends.interface import Backend, BackendConfig
from tensorway.backends.tcp.transport import TcpTransport


def make_backend(config: BackendConfig) -> Backend:
    """Imports only the backend that is needed, so a host worker loads no GPU code."""
    backend: Backend
    with contextlib.ExitStack() as undo:
        transport = undo.enter_context(contextlib.closing(TcpTransport(config)))
        if config.node.device(config.devices[0]).is_gpu:
            from tensorway.backends.gpu.backend import GpuBackend

            backend = GpuBackend(config, transport)
        else:
            from tensorway.backends.host.backend import HostBackend

            backend = HostBackend(config, transport)
        undo.pop_all()
    return backend
