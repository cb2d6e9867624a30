"""A cluster of GPU backends on the doubles, with faults that a test can switch on."""

import contextlib

from rigs.conformance.harness import Cluster, Scene
from rigs.conformance.tensors import random_bits, split
from rigs.gpu.machines import on_doubles
from rigs.gpu.platforms import GpuPlatform

MOST_COMMUNICATORS = 3


class FaultyCluster(Cluster):
    """A cluster on the doubles, whose NCCL can be made to fail.

    `variables` go into each worker's environment, as `GpuPlatform` describes.
    """

    def __init__(self, folder, most=MOST_COMMUNICATORS, timeout=15.0, variables=(), **settings):
        variables = {
            "TENSORWAY_DOUBLE_FAULTS": f"{folder}/{{node}}",
            "TENSORWAY_CONNECTION_LOG_FILE": f"{folder}/connections",
            "TENSORWAY_MAX_COMMUNICATORS": str(most),
            **dict(variables),
        }
        super().__init__(GpuPlatform(on_doubles(**settings), **variables), link_timeout=timeout)
        self.folder = folder

    def close(self):
        try:
            super().close()
        finally:
            self.platform.close()

    def of(self, name):
        return self.backend(self.device(name))

    @contextlib.contextmanager
    def fault(self, node, name):
        (self.folder / node).mkdir(exist_ok=True)
        (self.folder / node / name).touch()
        try:
            yield
        finally:
            (self.folder / node / name).unlink()

    @contextlib.contextmanager
    def counting(self, name):
        """Fills a dict with how much each of a worker's counters has risen."""
        before, risen = self.of(name).counters(), {}
        yield risen
        risen |= {key: value - before[key] for key, value in self.of(name).counters().items()}


def kill_worker(cluster, name, *copies):
    """Kills a device's worker, and makes these copies forget it."""
    device = cluster.device(name)
    process = cluster.backend(device).remote.process
    process.kill()
    process.wait()
    cluster.stop(device)
    for copy in copies:
        del copy.workers[cluster.worker(device)]
        for attempt in copy.attempts:
            attempt.outcomes.pop(cluster.worker(device), None)


def reshard(cluster, sources, destinations, shapes, name="", **options):
    source = split(cluster, f"from{name}", sources, shapes, 0)
    destination = split(cluster, f"to{name}", destinations, shapes, 1)
    return Scene(cluster, source, [destination], random_bits, **options)
