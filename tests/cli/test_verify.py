"""One byte is flipped on the wire, by a proxy between two agents."""

import contextlib
import socket
import socketserver
import threading

import psutil

from rigs.commands import JobRunner
from tensorway.launch.local import LocalCluster

REAL, PROXY = "127.0.0.77", "127.0.0.78"
CLUSTER = f"""
nodes:
  a: {{devices: [cpu:0], networks: {{net: {{address: {REAL}}}}}}}
  b: {{devices: [cpu:0], networks: {{net: {{address: {REAL}}}}}}}
"""
# Workers choose their own ports, so we patch their address lookup to lead to the proxy.
DETOUR = f"""
import socket
look_up = socket.getaddrinfo
socket.getaddrinfo = lambda host, port, *rest, **more: look_up(
    {PROXY!r} if host == {REAL!r} and port else host, port, *rest, **more
)
"""


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    flip_after = None


class Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection((REAL, self.server.server_address[1])) as real:
            back = threading.Thread(target=self.pump, args=(real, self.request), daemon=True)
            back.start()
            self.pump(self.request, real)

    def pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if (at := Proxy.flip_after) is not None and len(data) > 2 * at:
                    Proxy.flip_after = None
                    data[at] ^= 1
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def test_a_flipped_bit_fails_verify_and_saves_nothing(tmp_path):
    (tmp_path / "cluster.yaml").write_text(CLUSTER)
    (tmp_path / "sitecustomize.py").write_text(DETOUR)
    source = {"name": "s", "devices": "a/cpu:0", "tensors": {"w": {"shape": 9000, "dtype": "f32"}}}
    destination = {"name": "d", "devices": "b/cpu:0"}
    with contextlib.ExitStack() as stack:
        env = {"PYTHONPATH": str(tmp_path)}
        cluster = stack.enter_context(
            LocalCluster(tmp_path / "cluster.yaml", data_dir=tmp_path, env=env)
        )
        for node in cluster.nodes:
            for worker in psutil.Process(cluster.process(node).pid).children():
                for port in {x.laddr.port for x in worker.net_connections() if not x.raddr}:
                    proxy = stack.enter_context(Proxy((PROXY, port), Forward))
                    threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
                    stack.callback(proxy.shutdown)
        runner = JobRunner(cluster, tmp_path)
        assert runner.submit(source, destination, flags=["--verify"]).json["verified"] is True
        Proxy.flip_after = 1000
        ran = runner.submit(source, destination | {"save": "out"}, flags=["--verify"])
    assert Proxy.flip_after is None
    assert (ran.status, ran.json["state"], ran.json["verified"]) == (1, "failed", False)
    assert "'w'" in ran.json["error"] or " w " in ran.json["error"]
    assert not (tmp_path / "out").exists()
