"""An empty gRPC call to another process, which is the yardstick for a small copy's latency."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

WAIT = 120


@contextlib.contextmanager
def grpc_echo() -> Iterator[Callable[[], object]]:
    """Yields a function that makes an empty gRPC call to a server in another process."""
    command = [sys.executable, "-m", __spec__.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        port = int(server.stdout.readline())
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = channel.unary_unary("/Echo/Call")
            yield lambda: call(b"x", timeout=WAIT)


def serve_echo() -> None:
    handlers = {"Call": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("Echo", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    serve_echo()
