"""LocalCluster, which runs a whole cluster as real processes on this machine.

Users' scripts, tests, `submit --local` and `doctor` use it.
"""

import os
import shutil
import socket
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from tensorway.client.rpc.calls import seconds
from tensorway.core.arguments import as_list, as_mapping, system_text
from tensorway.core.cluster.declared import Cluster
from tensorway.core.cluster.topology import Node
from tensorway.core.deadlines import DEFAULT_DEADLINE, Deadlines
from tensorway.core.errors import InputError
from tensorway.core.system.address import LOOPBACK, is_loopback
from tensorway.formats.config.cluster import dump_cluster, load_cluster
from tensorway.launch import daemon
from tensorway.launch.daemon import Daemon, label_of, log_name
from tensorway.launch.scratch import StrPath, make_scratch, reserve_port


class LocalCluster:
    """Starts a coordinator, and an agent for each node of the file, and waits until all are ready.

    Everything listens on loopback, whatever addresses the file declares. The daemons stop at
    `close`, or when this process ends.

    Jobs may load and save only inside `data_dir`, or anywhere if it is None. Logs go to `log_dir`,
    or else to a folder that `close` removes. `env` is added to the daemons' environment.
    `coordinator_args` is added to the coordinator's command line, and `agent_args[node]` to that
    agent's.
    """

    def __init__(
        self,
        cluster_file: StrPath,
        *,
        deadline: float = DEFAULT_DEADLINE,
        data_dir: StrPath | None = ".",
        log_dir: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        coordinator_args: Sequence[str] = (),
        agent_args: Mapping[str, Sequence[str]] | None = None,
        timeout: float = 120.0,
    ) -> None:
        cluster = load_cluster(cluster_file)
        self._topology = cluster.topology
        self._coordinator_args = [
            f"--deadline={Deadlines(deadline).total}",
            *_checked_arguments(coordinator_args, "coordinator_args"),
        ]
        self._agent_args = {
            node: _checked_arguments(words, f"agent_args[{node!r}]")
            for node, words in as_mapping(agent_args, "agent_args").items()
        }
        self._data_dir_flag = "--any-path"
        if data_dir is not None:
            self._data_dir_flag = (
                f"--data-dir={os.path.realpath(system_text(data_dir, 'data_dir'))}"
            )
        self._env = _checked_environment(env)
        self._timeout = seconds(timeout)
        logs = _make_log_folder(system_text(log_dir, "log_dir")) if log_dir else None
        self._daemons: dict[str | None, Daemon] = {}
        self._port = reserve_port(LOOPBACK)
        self._scratch = make_scratch()
        self._logs = logs or self._scratch
        self._close = weakref.finalize(
            self, _shut_down, os.getpid(), self._daemons, self._port, self._scratch
        )
        self.coordinator = f"{LOOPBACK}:{self._port.getsockname()[1]}"
        try:
            self._file = self._write_cluster_file(cluster, "cluster.yaml")
            self._spawn_coordinator()
            for node in self.nodes:
                self._spawn_agent(node, self._file)
            daemon.wait_ready(list(self._daemons.values()), self._timeout)
        except BaseException:
            self.close()
            raise

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(self._topology.by_name)

    def socket(self, node: str) -> str:
        """Returns the path to pass to `tensorway.connect` to reach this node's agent."""
        return str(self._scratch / f"{self._node_index(node)}.sock")

    def process(self, node: str | None = None) -> Daemon:
        """Returns a node's agent, or the coordinator if no node is given.

        The result has `.pid`, `.log`, `.stop()` and `.kill()`.
        """
        return self._daemons[None if node is None else self._topology.node(node).name]

    def restart(
        self, node: str | None = None, *, cluster_file: StrPath | None = None, wait: bool = True
    ) -> None:
        """Stops that process if it still runs, and starts another on the same address.

        An agent given a `cluster_file` comes back with the devices and registers declared there.
        """
        if not self._close.alive:
            raise InputError("the cluster is closed")
        self.process(node).stop()
        if node is None:
            self._spawn_coordinator()
        elif cluster_file is None:
            self._spawn_agent(node, self._file)
        else:
            changed = self._write_cluster_file(
                load_cluster(cluster_file), f"{self._node_index(node)}.yaml"
            )
            self._spawn_agent(node, changed)
        if wait:
            self.process(node).wait_ready(self._timeout)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _node_index(self, node: str) -> int:
        return self.nodes.index(self._topology.node(node).name)

    def _write_cluster_file(self, cluster: Cluster, name: str) -> Path:
        nodes = tuple(map(_on_loopback, cluster.topology.nodes))
        local = replace(cluster, topology=replace(cluster.topology, nodes=nodes))
        path = self._scratch / name
        path.write_text(dump_cluster(local))
        return path

    def _spawn_coordinator(self) -> None:
        arguments = ["coordinator", f"--listen={self.coordinator}", f"--cluster={self._file}"]
        self._spawn(None, arguments + self._coordinator_args)

    def _spawn_agent(self, node: str, file: Path) -> None:
        arguments = [
            "agent",
            f"--coordinator={self.coordinator}",
            f"--name={node}",
            self._data_dir_flag,
        ]
        arguments += [f"--cluster={file}", f"--socket={self.socket(node)}"]
        arguments += self._agent_args.get(node, ())
        self._spawn(node, arguments)

    def _spawn(self, node: str | None, arguments: list[str]) -> None:
        label, path = label_of(node), self._logs / log_name(node)
        self._daemons[node] = Daemon(label, arguments, path, env=self._env, scratch=self._scratch)


def _checked_arguments(words: object, what: str) -> list[str]:
    return [system_text(word, f"each of {what}") for word in as_list(words, what)]


def _checked_environment(env: object) -> dict[str, str]:
    variables = {
        system_text(name, "a name in env"): system_text(value, f"env[{name!r}]")
        for name, value in as_mapping(env, "env").items()
    }
    if any("=" in name for name in variables):
        raise InputError("a name in env cannot hold '='")
    return variables


def _make_log_folder(path: str) -> Path:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write logs to {path}: {error.strerror}") from None
    return Path(path)


def _on_loopback(node: Node) -> Node:
    networks = tuple(
        member if is_loopback(member.address or "") else replace(member, address=None)
        for member in node.networks
    )
    return replace(node, networks=networks)


def _shut_down(
    owner_pid: int, daemons: dict[str | None, Daemon], port: socket.socket, scratch: Path
) -> None:
    # A forked child inherits this finalizer, and must not stop its parent's daemons.
    if os.getpid() != owner_pid:
        return
    try:
        daemon.stop(process for node, process in daemons.items() if node is not None)
    finally:
        try:
            daemon.stop(daemons.values())
        finally:
            port.close()
            shutil.rmtree(scratch, ignore_errors=True)
