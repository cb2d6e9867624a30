"""A cluster on loopback whose parts can be killed, frozen and cut off in mid-transfer."""

import contextlib
import secrets
import signal
import socket
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest

import tensorway as tw
from rigs.chaos import checked_rank
from rigs.chaos.processes import workers_of
from rigs.chaos.remote_rank import RemoteRank
from rigs.commands import eventually
from rigs.sets import WAIT, AttachedSet
from tensorway.client.control import CoordinatorSession
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import LOOPBACK, Address

DEADLINE = 2.0
SHAPE = (1024, 1024)
# Thousands of tiny chunks leave time to inject a fault while a copy runs.
CHUNK = 128
SLOWLY = tw.Hints(chunk_size=CHUNK)

PAIR = """
nodes:
  trainer: {devices: [cpu:0]}
  serve: {devices: [cpu:0]}
"""


def weights(version):
    return {"w": checked_rank.weights(SHAPE, version)}


class TcpProxy:
    """Carries an agent's connections to its coordinator. While cut, it passes nothing on."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server((LOOPBACK, 0))
        self._is_open = threading.Event()
        self._is_open.set()
        self.address = Address(*self._listener.getsockname())
        # The first bytes of each connection, in each direction.
        self.first_bytes = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_open.clear()

    def restore(self):
        self._is_open.set()

    def close(self):
        self.restore()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target()) as far:
            back = threading.Thread(target=self._forward, args=(far, near), daemon=True)
            back.start()
            self._forward(near, far)
            back.join()

    def _forward(self, source, sink):
        self.first_bytes.append(seen := bytearray())
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._is_open.wait()
                seen += data[: max(4096 - len(seen), 0)]
                sink.sendall(data)
        self._is_open.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class FaultyCluster(tw.LocalCluster):
    """The agents of the `proxied` nodes reach the coordinator through a `TcpProxy`."""

    def __init__(self, folder, text, proxied=(), access=None, agent_args=(), **options):
        self.proxies = {node: TcpProxy(lambda: Address.parse(self.coordinator)) for node in proxied}
        self.access = access or Credentials()
        self._test = contextlib.ExitStack()
        self._undo = contextlib.ExitStack()
        self.file = folder / "cluster.yaml"
        self.file.write_text(text)
        arguments = {node: list(each) for node, each in dict(agent_args).items()}
        for node, proxy in self.proxies.items():
            arguments.setdefault(node, []).append(f"--coordinator={proxy.address}")
        options = {"deadline": DEADLINE, "log_dir": folder} | options
        super().__init__(self.file, agent_args=arguments, **options)
        self._find_workers()

    def close(self):
        self._undo.close()
        self._test.close()
        super().close()
        while self.proxies:
            self.proxies.popitem()[1].close()

    def control(self):
        return CoordinatorSession(Address.parse(self.coordinator), self.access, WAIT)

    def status(self):
        with self.control() as control:
            return control.status()

    def ready_nodes(self):
        return {node["name"] for node in self.status()["nodes"] if node["state"] == "ready"}

    def client(self, node):
        return self._test.enter_context(tw.connect(self.socket(node)))

    def group(self, node, name, version=None, **options):
        """Attaches a uniquely named set on a new client, and writes `version` if given one."""
        group = AttachedSet(self.client(node), unique(name), weights(0), **options)
        if version is not None:
            group.write(version, weights(version))
        return group

    def remote(self, node, name, **role):
        """Attaches a rank in a process of its own."""
        remote = RemoteRank(socket=self.socket(node), name=name, shape=SHAPE, **role)
        self._test.enter_context(remote).call("attach")
        return remote

    def inject(self, act, part, node=None):
        """Injects a fault on `node`, or on the coordinator if there is none.

        The part "node" means both the agent and its worker.
        """
        if act == "cut":
            self.proxies[node].cut()
            self._undo.callback(self.proxies[node].restore)
            return
        pid = self.process(node).pid
        workers = self._workers[node] if part in ("worker", "node") else []
        for process in workers if part == "worker" else [psutil.Process(pid), *workers]:
            self.signal(act, process.pid)
        if act == "kill" and part != "worker":
            self._undo.callback(self.restart, node)

    def signal(self, act, pid):
        process = psutil.Process(pid)
        process.send_signal({"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[act])
        if act == "freeze":
            self._undo.callback(_resume, process)

    def undo_faults(self):
        self._undo.close()
        eventually(lambda: self.ready_nodes() >= set(self.nodes), WAIT)

    def end_test(self):
        self.undo_faults()
        self._test.close()
        self._find_workers()

    def _find_workers(self):
        """Finds them ahead of time, because on a busy machine that takes longer than a copy."""
        self._workers = {
            node: eventually(partial(workers_of, self.process(node).pid)) for node in self.nodes
        }


def _resume(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def unique(name):
    return f"{name}-{secrets.token_hex(3)}"


def wait_until_copying(transfer, *arrays):
    """Returns once the first bytes have changed each of these arrays of zeros."""
    until = time.monotonic() + WAIT
    while not all(np.any(array[:, 1]) for array in arrays):
        assert time.monotonic() < until and not transfer.done(), transfer.wait(0)
        time.sleep(0.001)
    assert not transfer.done()


def fails(transfer, *words):
    """Asserts that the transfer ends with an error that has all these words."""
    with pytest.raises(tw.TensorwayError) as caught:
        transfer.wait(WAIT)
    assert transfer.done(), caught.value
    assert all(word in str(caught.value) for word in words), caught.value


def unreadable(handle):
    with pytest.raises(tw.TensorwayError) as caught, handle.read(timeout=WAIT):
        pass
    assert not isinstance(caught.value, tw.WaitTimeoutError)


def hops(result):
    return {(hop.sender, hop.receiver) for hop in result.traffic}
