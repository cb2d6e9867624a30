"""A backend needs nothing of its transport but the interface in `backends.transport`."""

from collections import Counter

from rigs.conformance.harness import Cluster, HostPlatform
from rigs.conformance.scenes import broadcast
from tensorway.backends.host.backend import HostBackend
from tensorway.backends.tcp.transport import TcpTransport
from tensorway.backends.transport import ChannelEnd, DataTransport, RunChannels

RETURNED = {"channels": RunChannels, "end": ChannelEnd}


class OnlyInterface:
    """Wraps an object, hides whatever its interface does not declare, and logs what is used."""

    def __init__(self, wrapped, interface, used):
        self._wrapped, self._interface, self._used = wrapped, interface, used

    def __getattr__(self, name):
        if name not in vars(self._interface):
            raise AttributeError(f"{self._interface.__name__} has no {name}")
        self._used.append(name)
        found = getattr(self._wrapped, name)
        if name in RETURNED:
            return lambda *arguments: OnlyInterface(found(*arguments), RETURNED[name], self._used)
        return found


class WrappedPlatform(HostPlatform):
    def __init__(self):
        self.used = []

    def backend(self, config):
        return HostBackend(config, OnlyInterface(TcpTransport(config), DataTransport, self.used))


def test_a_relayed_copy_runs_through_a_wrapping_transport():
    cluster = Cluster(WrappedPlatform())
    try:
        topology = cluster.topology(a="east", c="east west", b="west")
        scene = broadcast(cluster, {"w": (256, 256)}, "b0", topology, chunk_size=1 << 16)
        assert scene.run_and_check().traffic() == {("a", "c"): 1 << 18, ("c", "b"): 1 << 18}
    finally:
        cluster.close()
    used = Counter(cluster.platform.used)
    assert used["channels"] == 3
    assert used["run_lane"] == 4  # one at each end, and two at the relay
