"""The daemons and the players, and how each fault is done to them and undone."""

import contextlib
import signal
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

import tensorway as tw
from rigs.chaos.remote import Remote
from rigs.chaos.schedule import CLUSTER, NODES, READERS, ROLES, SHAPE, Fault
from rigs.netns import CONTROL, Namespaces, ShapedCluster
from tensorway.formats.config.cluster import load_cluster
from tensorway.launch import daemon

_START_SECONDS = 120.0


def workers_of(agent: int) -> list[psutil.Process]:
    workers = []
    for child in psutil.Process(agent).children():
        with contextlib.suppress(psutil.Error):
            if "tensorway.nodeagent.workers.main" in child.cmdline():
                workers.append(child)
    return workers


class Stage:
    def __init__(self, cluster: ShapedCluster) -> None:
        self.cluster = cluster
        self.players: dict[str, Remote] = {}

    def cast(self, names: Iterable[str]) -> None:
        """Start these players, and attach them."""
        names = list(names)
        for name in names:
            node, role = ROLES[name]
            self.players[name] = Remote(socket=self.cluster.socket(node), shape=SHAPE, **role)
        self.attach(names)
        for name in set(names) & set(READERS):
            self.players[name].call("keep_reading")

    def attach(self, names: Iterable[str]) -> None:
        until = time.monotonic() + _START_SECONDS
        for name in names:
            # Its place is taken until the coordinator has heard that the last holder is gone.
            while error := self.players[name].start("attach").exception(_START_SECONDS):
                if time.monotonic() > until or not isinstance(error, tw.TensorwayError):
                    raise error
                time.sleep(0.05)

    @contextlib.contextmanager
    def suffering(self, fault: Fault) -> Iterator[None]:
        """Afterwards the victim runs again. Its players are as the fault left them."""
        harm = {"cut": self._cut, "freeze": self._frozen}.get(fault.act, self._ended)
        with harm(fault):
            yield

    def replace_players(self, fault: Fault) -> None:
        """Only those that the fault has ended: all others go on with the same handles."""
        if (fault.act, fault.part) == ("kill", "client"):
            self.cast([fault.victim])
        elif fault.act in ("kill", "restart") and fault.part in ("agent", "node"):
            self.attach(name for name, (node, _) in ROLES.items() if node == fault.victim)

    def dead_daemons(self) -> list[str]:
        return [host for host, each in self.cluster.daemons.items() if each.returncode is not None]

    @contextlib.contextmanager
    def _cut(self, fault: Fault) -> Iterator[None]:
        networks = [] if fault.part == "data" else [CONTROL]
        if fault.part in ("data", "node"):
            networks += [each.network for each in self.cluster.topology.node(fault.victim).networks]
        for network in networks:
            self.cluster.namespaces.set_link(fault.victim, network, up=False)
        yield
        for network in networks:
            self.cluster.namespaces.set_link(fault.victim, network, up=True)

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
            self.players[fault.victim].kill()
        elif fault.part != "worker":  # which its agent replaces
            self.cluster.daemons[fault.victim].stop()
            self.cluster.start(fault.victim).wait_ready(_START_SECONDS)

    def _processes(self, fault: Fault) -> list[psutil.Process]:
        if fault.part == "client":
            return [psutil.Process(self.players[fault.victim].pid)]
        pid = self.cluster.daemons[fault.victim].pid
        workers = workers_of(pid) if fault.part in ("worker", "node") else []
        return workers if fault.part == "worker" else [psutil.Process(pid), *workers]


def _signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def staged(folder: Path, deadline: float) -> Iterator[Stage]:
    (folder / "declared.yaml").write_text(CLUSTER)
    topology = load_cluster(folder / "declared.yaml").topology
    with contextlib.ExitStack() as stack:
        cluster = ShapedCluster(stack.enter_context(Namespaces()), topology, folder, {})
        cluster.coordinator_args = [f"--deadline={deadline}"]
        stack.callback(lambda: [each.kill() for each in cluster.daemons.values()])
        stage = Stage(cluster)
        stack.callback(lambda: [player.kill() for player in stage.players.values()])
        daemon.wait_ready([cluster.start(host) for host in (CONTROL, *NODES)], _START_SECONDS)
        stage.cast(ROLES)
        yield stage
