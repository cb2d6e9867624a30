"""Starts the daemons and the clients, and injects each fault into them and undoes it."""

import contextlib
import signal
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

import tensorway as tw
from rigs.chaos.processes import workers_of
from rigs.chaos.remote_rank import RemoteRank
from rigs.chaos.seeded_faults import CLUSTER, NODES, READERS, ROLES, SHAPE, Fault
from rigs.netns import CONTROL, Namespaces, ShapedCluster
from tensorway.formats.config.cluster import load_cluster
from tensorway.launch import daemon

_START_SECONDS = 120.0


class ChaosCluster:
    def __init__(self, cluster: ShapedCluster) -> None:
        self.cluster = cluster
        self.clients: dict[str, RemoteRank] = {}

    def start_clients(self, names: Iterable[str]) -> None:
        """Starts these clients, and attaches them."""
        names = list(names)
        for name in names:
            node, role = ROLES[name]
            self.clients[name] = RemoteRank(socket=self.cluster.socket(node), shape=SHAPE, **role)
        self.attach(names)
        for name in set(names) & set(READERS):
            self.clients[name].call("keep_reading")

    def attach(self, names: Iterable[str]) -> None:
        until = time.monotonic() + _START_SECONDS
        for name in names:
            # The rank is taken until the coordinator hears that the client that had it is gone.
            while error := self.clients[name].start("attach").exception(_START_SECONDS):
                if time.monotonic() > until or not isinstance(error, tw.TensorwayError):
                    raise error
                time.sleep(0.05)

    @contextlib.contextmanager
    def injected(self, fault: Fault) -> Iterator[None]:
        """The fault lasts for the block. A daemon then runs again, but its clients are not
        repaired.
        """
        inject = {"cut": self._cut, "freeze": self._frozen}.get(fault.act, self._ended)
        with inject(fault):
            yield

    def replace_clients(self, fault: Fault) -> None:
        """Replaces the clients that the fault has ended. All others keep their handles."""
        if (fault.act, fault.part) == ("kill", "client"):
            self.start_clients([fault.target])
        elif fault.act in ("kill", "restart") and fault.part in ("agent", "node"):
            self.attach(name for name, (node, _) in ROLES.items() if node == fault.target)

    def dead_daemons(self) -> list[str]:
        return [host for host, each in self.cluster.daemons.items() if each.returncode is not None]

    @contextlib.contextmanager
    def _cut(self, fault: Fault) -> Iterator[None]:
        networks = [] if fault.part == "data" else [CONTROL]
        if fault.part in ("data", "node"):
            networks += [each.network for each in self.cluster.topology.node(fault.target).networks]
        for network in networks:
            self.cluster.namespaces.set_link(fault.target, network, up=False)
        yield
        for network in networks:
            self.cluster.namespaces.set_link(fault.target, network, up=True)

    @contextlib.contextmanager
    def _frozen(self, fault: Fault) -> Iterator[None]:
        processes = self._processes(fault)
        _signal(processes, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    @contextlib.contextmanager
    def _ended(self, fault: Fault) -> Iterator[None]:
        _signal(self._processes(fault), signal.SIGKILL if fault.act == "kill" else signal.SIGTERM)
        yield
        if fault.part == "client":
            self.clients[fault.target].kill()
        # An agent replaces its own worker, but we must restart a daemon.
        elif fault.part != "worker":
            self.cluster.daemons[fault.target].stop()
            self.cluster.start(fault.target).wait_ready(_START_SECONDS)

    def _processes(self, fault: Fault) -> list[psutil.Process]:
        if fault.part == "client":
            return [psutil.Process(self.clients[fault.target].pid)]
        pid = self.cluster.daemons[fault.target].pid
        workers = workers_of(pid) if fault.part in ("worker", "node") else []
        return workers if fault.part == "worker" else [psutil.Process(pid), *workers]


def _signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def chaos_cluster(folder: Path, deadline: float) -> Iterator[ChaosCluster]:
    (folder / "declared.yaml").write_text(CLUSTER)
    topology = load_cluster(folder / "declared.yaml").topology
    with contextlib.ExitStack() as stack:
        cluster = ShapedCluster(stack.enter_context(Namespaces()), topology, folder, {})
        cluster.coordinator_args = [f"--deadline={deadline}"]
        stack.callback(lambda: [each.kill() for each in cluster.daemons.values()])
        chaos = ChaosCluster(cluster)
        stack.callback(lambda: [client.kill() for client in chaos.clients.values()])
        daemon.wait_ready([cluster.start(host) for host in (CONTROL, *NODES)], _START_SECONDS)
        chaos.start_clients(ROLES)
        yield chaos
