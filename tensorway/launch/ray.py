"""RayCluster, which runs a coordinator, and an agent on each node of a Ray cluster.

Each daemon is the child of a `DaemonActor`. A thread of the driver follows Ray's nodes, and
replaces actors that die. Clients find their agent by its actor's name: see `client.rpc.ray_lookup`.
"""

import atexit
import logging
import os
import secrets
import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorway.client.rpc.calls import seconds
from tensorway.client.rpc.ray_lookup import CLUSTER_ACTOR, agent_actor, find_actor
from tensorway.core.deadlines import DEFAULT_DEADLINE
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.extras import import_extra
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.launch import ray_actor
from tensorway.launch.daemon import label_of, log_name
from tensorway.launch.job_cluster import JobCluster
from tensorway.launch.scratch import StrPath, reserve_port
from tensorway.launch.token import new_token

log = logging.getLogger(__name__)

NAME_LABEL = "tensorway-node"
_POLL_SECONDS = 1.0
_STOP_SECONDS = 15.0


@dataclass
class _RayDaemon:
    """A daemon that belongs on a Ray node, and the actor that runs it now, if any."""

    node: str | None  # None for the coordinator
    node_id: str
    arguments: list[str]
    socket_name: str | None = None
    is_wanted: bool = True  # false from when an agent goes idle until a client asks for it
    actor: Any = None
    poll: Any = None  # the actor's unanswered `stop_if_idle`


class RayCluster(JobCluster):
    """Starts the daemons on a Ray cluster. Call it once, after `ray.init`.

    It returns when every node's agent is ready, and `tensorway.connect()` then works in every actor
    and task. Nodes that join later get an agent too, and a daemon that dies is started again. The
    daemons stop at `close`, or when this process ends. A node is named by its Ray label
    `tensorway-node`, or else by its host name. `log_dir` is a folder on each node.

    With `coordinator="HOST:PORT"`, it starts only agents, which join that coordinator. With
    `idle_timeout`, an agent that has had no client for so many seconds stops, so that Ray's
    autoscaler can remove its node. The next `connect()` on that node starts it again.
    """

    _DEFAULT_TIMEOUT = 120.0

    def __init__(
        self,
        cluster_file: StrPath | None = None,
        *,
        coordinator: str | None = None,
        node_prefix: str | None = None,
        idle_timeout: float | None = None,
        deadline: float = DEFAULT_DEADLINE,
        log_dir: StrPath | None = None,
        coordinator_args: Sequence[str] = (),
        agent_args: Sequence[str] = (),
        timeout: float | None = None,
    ) -> None:
        self._idle_timeout = None if idle_timeout is None else seconds(idle_timeout)
        if self._idle_timeout is not None and self._idle_timeout < 1:
            raise InputError("idle_timeout must be at least 1 s, which a client needs to connect")
        super().__init__(
            cluster_file,
            coordinator=coordinator,
            node_prefix=node_prefix,
            deadline=deadline,
            log_dir=log_dir,
            coordinator_args=coordinator_args,
            agent_args=agent_args,
            timeout=timeout,
        )

    def _open(self) -> None:
        self._ray = ray = import_extra("ray", "ray", "RayCluster")
        _check_can_start(ray)
        self._access = Credentials(
            Credentials.load().token or (None if self._joins else new_token())
        )
        self._actor_class = ray.remote(ray_actor.DaemonActor)
        self._owner = self._identity()
        self._cluster_actor: Any = None
        self._coordinator: _RayDaemon | None = None
        self._agents: dict[str, _RayDaemon] = {}  # The key is Ray's node id.
        self._port: socket.socket | None = None
        self._started = False
        self._closed = threading.Event()
        self._lock = threading.Lock()
        atexit.register(self.close)
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        self._started = True
        threading.Thread(target=self._watch, name="tensorway-ray", daemon=True).start()

    @property
    def nodes(self) -> dict[str, str]:
        """Maps each agent's name to the id of its Ray node."""
        with self._lock:
            return {str(agent.node): node_id for node_id, agent in self._agents.items()}

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            if not self._closed.is_set() and self._is_connected():
                self._stop(list(self._agents.values()))
                self._stop([self._coordinator] if self._coordinator else [])
                if self._cluster_actor is not None:
                    self._ray.kill(self._cluster_actor)
            self._closed.set()
            self._agents.clear()
            if self._port is not None:
                self._port.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _identity(self) -> tuple[int, str, str]:
        context = self._ray.get_runtime_context()
        return os.getpid(), context.get_job_id(), context.get_node_id()

    def _is_connected(self) -> bool:
        """Whether this process is still connected to the Ray job that owns the actors.

        It is not after `ray.shutdown`, which has already ended them, nor in a forked child.
        """
        return self._ray.is_initialized() and self._identity() == self._owner

    def _daemons(self) -> list[_RayDaemon]:
        return [*filter(None, [self._coordinator]), *self._agents.values()]

    def _start(self) -> None:
        here = self._ray.get_runtime_context().get_node_id()
        cluster_class = self._ray.remote(ray_actor.ClusterActor)
        self._cluster_actor = cluster_class.options(
            name=CLUSTER_ACTOR, max_restarts=-1, **_placed_on(here)
        ).remote()
        if not self._joins:
            # The coordinator runs on this process's node, so its address never changes. That adds
            # no risk, because losing this node would end all the actors anyway.
            host = self._ray.util.get_node_ip_address()
            self._port = reserve_port(host)
            self.coordinator = str(Address(host, self._port.getsockname()[1]))
            self._coordinator = _RayDaemon(None, here, self._coordinator_command(self.coordinator))
        self._follow_nodes()
        for daemon in self._daemons():
            self._start_actor(daemon)
        for daemon in self._daemons():
            self._await_ready(daemon)

    def _await_ready(self, daemon: _RayDaemon) -> None:
        label = label_of(daemon.node)
        try:
            answer = self._ray.get(daemon.actor.where.remote(), timeout=self._timeout)
        except self._ray.exceptions.GetTimeoutError:
            hint = f": is a coordinator running at {self.coordinator}?" if self._joins else ""
            raise WaitTimeoutError(f"{label} was not ready in {self._timeout:g} s{hint}") from None
        except self._ray.exceptions.RayError as error:
            raise TensorwayError(f"{label} did not start: {error}") from None
        if isinstance(answer, TensorwayError):
            raise answer

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            with self._lock:
                if self._closed.is_set() or not self._is_connected():
                    return
                try:
                    self._follow_nodes()
                    for daemon in self._daemons():
                        self._supervise(daemon)
                    self._take_requests()
                except Exception as error:
                    log.warning("cannot follow Ray's nodes: %s", error)

    def _follow_nodes(self) -> None:
        alive = {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}
        for node_id in self._agents.keys() - alive.keys():
            self._kill_actor(self._agents.pop(node_id))
        for node_id, node in alive.items():
            if node_id not in self._agents:
                taken = {str(agent.node) for agent in self._agents.values()}
                name = _name_of(node, self._node_prefix, taken)
                # Another job's nodes may not reach Ray's network, but they do reach the one on
                # which the agent finds their coordinator.
                address = [] if self._joins else [f"--address={node['NodeManagerAddress']}"]
                arguments = self._agent_command(self.coordinator, name, *address)
                socket_name = f"ray-{secrets.token_hex(6)}"
                self._agents[node_id] = _RayDaemon(name, node_id, arguments, socket_name)

    def _supervise(self, daemon: _RayDaemon) -> None:
        """Replaces an actor that has died, and ends one whose agent is idle. It never waits."""
        errors = self._ray.exceptions
        if daemon.poll is not None:
            try:
                if self._ray.get(daemon.poll, timeout=0):
                    daemon.is_wanted = False
                    self._kill_actor(daemon)
            except errors.GetTimeoutError:
                return
            except errors.ActorUnavailableError:
                pass  # Ray does not know yet whether it is dead.
            except errors.RayError as error:
                log.warning("the actor of %s has died: %s", label_of(daemon.node), error)
                self._kill_actor(daemon)
        if daemon.actor is None and daemon.is_wanted:
            self._start_actor(daemon)
        idle_timeout = None if daemon.node is None else self._idle_timeout
        daemon.poll = daemon.actor and daemon.actor.stop_if_idle.remote(idle_timeout)

    def _take_requests(self) -> None:
        if self._idle_timeout is None:
            return
        asked = self._ray.get(self._cluster_actor.take_requests.remote(), timeout=_STOP_SECONDS)
        for node_id in asked & self._agents.keys():
            self._agents[node_id].is_wanted = True
            self._supervise(self._agents[node_id])

    def _start_actor(self, daemon: _RayDaemon) -> None:
        daemon.actor = self._actor_class.options(
            name=daemon.node and agent_actor(daemon.node_id),
            # Short of memory, Ray first kills the actors that it may restart. So we restart these.
            max_restarts=0,
            runtime_env={"env_vars": ray_actor.ENVIRONMENT},
            **_placed_on(daemon.node_id),
        ).remote(
            label_of(daemon.node),
            daemon.arguments,
            self._access,
            daemon.socket_name,
            self._logs and self._logs / log_name(daemon.node),
            self._timeout,
        )

    def _kill_actor(self, daemon: _RayDaemon) -> None:
        if daemon.actor is not None:
            self._ray.kill(daemon.actor)
        daemon.actor = daemon.poll = None

    def _stop(self, daemons: list[_RayDaemon]) -> None:
        # An actor that is still starting answers no call, so it is only killed. Its daemon then
        # stops by itself.
        stops = [each.actor.stop.remote() for each in daemons if each.actor and self._started]
        if stops:
            self._ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
        for daemon in daemons:
            self._kill_actor(daemon)


def _placed_on(node_id: str) -> dict[str, Any]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def _check_can_start(ray: Any) -> None:
    if not ray.is_initialized():
        raise InputError("call ray.init before RayCluster")
    if ray.util.client.ray.is_connected():
        raise InputError("RayCluster needs a driver on the cluster, not ray://: use ray job submit")
    if find_actor(ray, CLUSTER_ACTOR) is not None:
        raise InputError("this Ray namespace already has a RayCluster: just call connect()")


def _name_of(node: Mapping[str, Any], prefix: str, taken: set[str]) -> str:
    name = prefix + (node.get("Labels", {}).get(NAME_LABEL) or node["NodeManagerHostname"])
    return f"{name}-{node['NodeID'][:8]}" if name in taken else name
