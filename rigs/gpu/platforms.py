"""The conformance suite's platforms with GPUs.

Each GPU backend runs in its own process, and one more process owns the ranks' memory, as a client
would.
"""

import itertools
import weakref
from concurrent.futures import Future
from dataclasses import replace

from rigs import doubles
from rigs.conformance.harness import HostPlatform
from rigs.gpu.machines import best_machine
from rigs.gpu.remote import TIMEOUT, Remote
from tensorway.backends.factory import make_backend
from tensorway.memory.cuda import DeviceBuffer, export
from tensorway.nodeagent.hardware.gpus import worker_environment
from tensorway.telemetry import counters

_here = {}  # the objects of the remote process in which this module is loaded


def _start_backend(config):
    _here.update(backend=make_backend(config), lease=config.lease)


def _invoke(name, method, *arguments):
    found = getattr(_here[name], method)
    return found(*arguments) if callable(found) else found


def _allocate(name, uuid, size, garbage):
    for each in garbage:
        del _here[each]
    _here[name] = DeviceBuffer.allocate(uuid, size)
    return export(_here[name].address)[1]


class RemoteBackend:
    def __init__(self, config, environment, is_real):
        self.remote, self._is_real = Remote(environment), is_real
        self.remote.call(_start_backend, config)
        self.port = self.remote.call(_invoke, "backend", "port")

    def __getattr__(self, method):
        def call(*arguments):
            sent = [_as_future(each) if callable(each) else each for each in arguments]
            return self.remote.call(_invoke, "backend", method, *sent)

        return call

    def counters(self):
        """Returns the doubles' counters in the backend's process."""
        return self.remote.call(doubles.counters)

    def lease_until(self, time):
        self.remote.call(_invoke, "lease", "__setattr__", "until", time)

    def waits(self):
        return self.remote.call(counters.snapshot)

    def close(self):
        with self.remote:
            if self.remote.process.poll() is None:
                self.remote.call(_invoke, "backend", "close")
                if not self._is_real:
                    left = self.counters()
                    names = ("misuses", "communicators", "ipc_mappings", "pinned_bytes")
                    assert not any(left[name] for name in names), left


def _as_future(callback):
    future = Future()
    future.add_done_callback(lambda done: done.exception(TIMEOUT) or callback(done.result()))
    return future


class RemoteMemory:
    fds = ()

    def __init__(self, client, name, segment):
        self._client, self._name, self.segment = client, name, segment

    def write(self, offset, data):
        self._client.call(_invoke, self._name, "write", offset, data)

    def read(self, offset, size):
        return self._client.call(_invoke, self._name, "read", offset, size)


class GpuPlatform(HostPlatform):
    """Puts every device on a GPU. If there are too few GPUs, devices share them.

    `variables` are added to each worker's environment, with `{node}` replaced by its node's name.
    """

    host_devices = frozenset()

    def __init__(self, machine=None, **variables):
        self.machine, self._variables = machine or best_machine(), variables
        self.has_peer_access = self.machine.has_peer_access
        counts = self.device_counts.items()
        devices = [(node, f"cuda:{n}") for node, count in counts for n in range(count)]
        self._uuids = dict(zip(devices, itertools.cycle(self.machine.uuids)))
        self._client = Remote(self.machine.environment)
        self._names, self._garbage = itertools.count(), []

    def device(self, node, number):
        return f"cpu:{number}" if f"{node}{number}" in self.host_devices else f"cuda:{number}"

    def backend(self, config):
        node, name = config.node, config.devices[0]
        if not node.device(name).is_gpu:
            return super().backend(config)
        devices = [replace(d, uuid=self._uuids.get((node.name, d.name), "")) for d in node.devices]
        node = replace(node, devices=tuple(devices))
        environment = worker_environment(node, node.device(name), "127.0.0.1")
        if len(self.machine.uuids) == 1:  # an agent never gives one GPU two names
            environment["NCCL_HOSTID"] += name
        variables = {key: text.format(node=node.name) for key, text in self._variables.items()}
        environment = self.machine.environment | environment | variables
        return RemoteBackend(replace(config, node=node), environment, self.machine.is_real)

    def memory(self, device, size):
        if not device.is_gpu:
            return super().memory(device, size)
        name, garbage = next(self._names), [self._garbage.pop() for _ in self._garbage[:]]
        segment = self._client.call(_allocate, name, self._uuids[device], size, garbage)
        memory = RemoteMemory(self._client, name, segment)
        weakref.finalize(memory, self._garbage.append, name)
        return memory

    def close(self):
        self._client.close()


class DryPlatform(GpuPlatform):
    """For doubles with `dry=1`, which move no bytes. It does not fill the ranks' memory either."""

    def memory(self, device, size):
        memory = super().memory(device, size)
        memory.write = lambda offset, data: None
        return memory


class MixedPlatform(GpuPlatform):
    """Mixes host devices and GPUs, both inside a node and between nodes.

    The relaying GPU then has NCCL on one side and TCP on the other. On the doubles, each GPU runs
    its work strictly in the order issued.
    """

    host_devices = frozenset({"a1", "b1", "d0"})

    def __init__(self):
        super().__init__(best_machine(order="issued"))
