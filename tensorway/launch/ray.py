"""RayCluster, which runs a coordinator, and an agent on each node of a Ray cluster.

Each daemon is the child of a `DaemonActor`, which Ray restarts. Clients find their agent by the
actor's name: see `client.rpc.ray_lookup`.
"""

import atexit
import logging
import os
import secrets
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorway.client.rpc.ray_lookup import COORDINATOR_ACTOR, agent_actor, find_actor
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.extras import import_extra
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.launch import ray_actor
from tensorway.launch.daemon import label_of, log_name
from tensorway.launch.job_cluster import JobCluster
from tensorway.launch.scratch import reserve_port
from tensorway.launch.token import new_token

log = logging.getLogger(__name__)

NAME_LABEL = "tensorway-node"
_POLL_SECONDS = 1.0
_STOP_SECONDS = 15.0


class _Agent(NamedTuple):
    name: str
    actor: Any


class RayCluster(JobCluster):
    """Starts the daemons on a Ray cluster. Call it once, after `ray.init`.

    It returns when every node's agent is ready, and `tensorway.connect()` then works in every actor
    and task. Nodes that join later get an agent too, and Ray restarts a daemon that dies. The
    daemons stop at `close`, or when this process ends. A node is named by its Ray label
    `tensorway-node`, or else by its host name. `log_dir` is a folder on each node.
    """

    _DEFAULT_TIMEOUT = 120.0

    def _open(self) -> None:
        self._ray = ray = import_extra("ray", "ray", "RayCluster")
        _check_can_start(ray)
        self._access = Credentials(Credentials.load().token or new_token())
        self._actor_class = ray.remote(ray_actor.DaemonActor)
        self._owner = self._identity()
        self._coordinator: Any = None
        self._agents: dict[str, _Agent] = {}  # The key is Ray's node id.
        self._started = False
        self._closed = threading.Event()
        self._lock = threading.Lock()
        host = ray.util.get_node_ip_address()
        self._port = reserve_port(host)
        self.coordinator = str(Address(host, self._port.getsockname()[1]))
        atexit.register(self.close)
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        self._started = True
        threading.Thread(target=self._watch_nodes, name="tensorway-ray", daemon=True).start()

    @property
    def nodes(self) -> dict[str, str]:
        """Maps each agent's name to the id of its Ray node."""
        with self._lock:
            return {agent.name: node_id for node_id, agent in self._agents.items()}

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            if not self._closed.is_set() and self._is_connected():
                self._stop([agent.actor for agent in self._agents.values()])
                self._stop([self._coordinator] if self._coordinator else [])
            self._closed.set()
            self._agents.clear()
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

    def _start(self) -> None:
        # The coordinator runs on this process's node, so its address never changes. That adds no
        # risk, because losing this node would end all the actors anyway.
        here = self._ray.get_runtime_context().get_node_id()
        arguments = self._coordinator_command(self.coordinator)
        self._coordinator = self._start_actor(COORDINATOR_ACTOR, here, None, arguments)
        self._update_agents()
        actors = {label_of(None): self._coordinator}
        actors |= {label_of(agent.name): agent.actor for agent in self._agents.values()}
        for label, actor in actors.items():
            try:
                answer = self._ray.get(actor.where.remote(), timeout=self._timeout)
            except self._ray.exceptions.GetTimeoutError:
                raise WaitTimeoutError(f"{label} was not ready in {self._timeout:g} s") from None
            except self._ray.exceptions.RayError as error:
                raise TensorwayError(f"{label} did not start: {error}") from None
            if isinstance(answer, TensorwayError):
                raise answer

    def _watch_nodes(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            with self._lock:
                if self._closed.is_set() or not self._is_connected():
                    return
                try:
                    self._update_agents()
                except Exception as error:
                    log.warning("cannot follow Ray's nodes: %s", error)

    def _update_agents(self) -> None:
        alive = {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}
        for node_id in self._agents.keys() - alive.keys():
            self._ray.kill(self._agents.pop(node_id).actor)
        for node_id, node in alive.items():
            if node_id not in self._agents:
                name = _name_of(node, {agent.name for agent in self._agents.values()})
                address = f"--address={node['NodeManagerAddress']}"
                arguments = self._agent_command(self.coordinator, name, address)
                actor = self._start_actor(agent_actor(node_id), node_id, name, arguments)
                self._agents[node_id] = _Agent(name, actor)

    def _start_actor(self, actor: str, node_id: str, node: str | None, arguments: list[str]) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        socket_name = None if node is None else f"ray-{secrets.token_hex(6)}"
        return self._actor_class.options(
            name=actor,
            num_cpus=0,
            max_restarts=-1,
            max_task_retries=-1,
            runtime_env={"env_vars": ray_actor.ENVIRONMENT},
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        ).remote(
            label_of(node),
            arguments,
            self._access,
            socket_name,
            self._logs and self._logs / log_name(node),
            self._timeout,
        )

    def _stop(self, actors: list[Any]) -> None:
        # An actor that is still starting answers no call, so it is only killed. Its daemon then
        # stops by itself.
        if self._started and actors:
            stops = [actor.stop.options(max_task_retries=0).remote() for actor in actors]
            self._ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
        for actor in actors:
            self._ray.kill(actor)


def _check_can_start(ray: Any) -> None:
    if not ray.is_initialized():
        raise InputError("call ray.init before RayCluster")
    if ray.util.client.ray.is_connected():
        raise InputError("RayCluster needs a driver on the cluster, not ray://: use ray job submit")
    if find_actor(ray, COORDINATOR_ACTOR) is not None:
        raise InputError("this Ray namespace already has a RayCluster: just call connect()")


def _name_of(node: Mapping[str, Any], taken: set[str]) -> str:
    name = node.get("Labels", {}).get(NAME_LABEL) or node["NodeManagerHostname"]
    return f"{name}-{node['NodeID'][:8]}" if name in taken else name
