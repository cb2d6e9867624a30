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
from rigs.chaos import player
from rigs.chaos.remote import Remote
from rigs.chaos.stage import workers_of
from rigs.commands import eventually
from rigs.sets import WAIT, Group
from tensorway.client.control import Control
from tensorway.core.system.access import Access
from tensorway.core.system.address import LOOPBACK, Address

DEADLINE = 2.0
SHAPE = (1024, 1024)
# Thousands of tiny chunks, so that there is time to strike while a copy runs.
CHUNK = 128
SLOWLY = tw.Hints(chunk_size=CHUNK)

PAIR = """
nodes:
  trainer: {devices: [cpu:0]}
  serve: {devices: [cpu:0]}
"""


def weights(version):
    return {"w": player.weights(SHAPE, version)}


class Wire:
    """Carries an agent's connections to its coordinator. While cut, it passes nothing on."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server((LOOPBACK, 0))
        self._whole = threading.Event()
        self._whole.set()
        self.address = Address(*self._listener.getsockname())
        self.first_bytes = []  # of each connection, in each direction
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._whole.clear()

    def mend(self):
        self._whole.set()

    def close(self):
        self.mend()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=(near,), daemon=True).start()

    def _carry(self, near):
        with contextlib.suppress(OSError), near, socket.create_connection(self._target()) as far:
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        self.first_bytes.append(seen := bytearray())
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._whole.wait()
                seen += data[: max(4096 - len(seen), 0)]
                sink.sendall(data)
        self._whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Rig(tw.LocalCluster):
    """The agents of the `wired` nodes reach the coordinator through a `Wire`."""

    def __init__(self, folder, text, wired=(), access=None, agent_args=(), **options):
        self.wires = {node: Wire(lambda: Address.parse(self.coordinator)) for node in wired}
        self.access = access or Access()
        self._test = contextlib.ExitStack()
        self._undo = contextlib.ExitStack()
        self.file = folder / "cluster.yaml"
        self.file.write_text(text)
        arguments = {node: list(each) for node, each in dict(agent_args).items()}
        for node, wire in self.wires.items():
            arguments.setdefault(node, []).append(f"--coordinator={wire.address}")
        options = {"deadline": DEADLINE, "log_dir": folder} | options
        super().__init__(self.file, agent_args=arguments, **options)
        self._find_workers()

    def close(self):
        self._undo.close()
        self._test.close()
        super().close()
        while self.wires:
            self.wires.popitem()[1].close()

    def control(self):
        return Control(Address.parse(self.coordinator), self.access, WAIT)

    def status(self):
        with self.control() as control:
            return control.status()

    def ready_nodes(self):
        return {node["name"] for node in self.status()["nodes"] if node["state"] == "ready"}

    def client(self, node):
        return self._test.enter_context(tw.connect(self.socket(node)))

    def group(self, node, name, version=None, **options):
        """A set under a name of its own, on a client of its own, written if given a version."""
        group = Group(self.client(node), unique(name), weights(0), **options)
        if version is not None:
            group.write(version, weights(version))
        return group

    def remote(self, node, name, **role):
        """A rank in a process of its own."""
        remote = Remote(socket=self.socket(node), name=name, shape=SHAPE, **role)
        self._test.enter_context(remote).call("attach")
        return remote

    def strike(self, act, part, node=None):
        """With no node, the coordinator. A `node` as the part is its agent and its worker."""
        if act == "cut":
            self.wires[node].cut()
            self._undo.callback(self.wires[node].mend)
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
            self._undo.callback(_thaw, process)

    def heal(self):
        self._undo.close()
        eventually(lambda: self.ready_nodes() >= set(self.nodes), WAIT)

    def end_test(self):
        self.heal()
        self._test.close()
        self._find_workers()

    def _find_workers(self):
        """Beforehand: on a busy machine, looking takes longer than a copy."""
        self._workers = {
            node: eventually(partial(workers_of, self.process(node).pid)) for node in self.nodes
        }


def _thaw(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


def unique(name):
    return f"{name}-{secrets.token_hex(3)}"


def under_way(transfer, *arrays):
    """Returns once the first bytes have changed each of these arrays of zeros."""
    until = time.monotonic() + WAIT
    while not all(np.any(array[:, 1]) for array in arrays):
        assert time.monotonic() < until and not transfer.done(), transfer.wait(0)
        time.sleep(0.001)
    assert not transfer.done()


def fails(transfer, *words):
    """It ends, with an error that holds all these words."""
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
