"""Finds the agent that a `RayCluster` runs on this process's Ray node.

`connect` calls it. The actors' names are defined here, and `RayCluster` starts them under those
names. Ray is used only if the user has already imported and initialised it.
"""

import sys
import time
from typing import Any

from tensorway.core.errors import TensorwayError, WaitTimeoutError

# Clients of release 0.1.0 look for this name too, so it is used even where no coordinator runs.
CLUSTER_ACTOR = "tensorway-coordinator"
_RETRY_SECONDS = 0.1


def agent_actor(node_id: str) -> str:
    return f"tensorway-agent-{node_id}"


def ray_socket(timeout: float) -> str | None:
    """Return the path of the agent's socket, waiting if the agent has yet to start.

    Return None if this Ray namespace has no `RayCluster`.
    """
    ray = sys.modules.get("ray")
    if not (ray and hasattr(ray, "is_initialized") and ray.is_initialized()):
        return None
    if find_actor(ray, CLUSTER_ACTOR) is None:
        return None
    node_id = ray.get_runtime_context().get_node_id()
    until = time.monotonic() + timeout
    while (path := _ask_agent(ray, node_id, until)) is None:
        if (cluster := find_actor(ray, CLUSTER_ACTOR)) is None:
            raise TensorwayError(f"the agent of Ray node {node_id} has gone, with its RayCluster")
        if time.monotonic() > until:
            raise WaitTimeoutError(f"Ray node {node_id} had no agent within {timeout:g} s")
        if hasattr(cluster, "request_agent"):  # A RayCluster of release 0.1.0 has no such method.
            cluster.request_agent.remote(node_id)
        time.sleep(_RETRY_SECONDS)
    return path


def _ask_agent(ray: Any, node_id: str, until: float) -> str | None:
    """Return None if the node's actor is missing, is being replaced, or does not answer in time."""
    if (actor := find_actor(ray, agent_actor(node_id))) is None:
        return None
    try:
        answer = ray.get(actor.where.remote(), timeout=max(until - time.monotonic(), 0))
    except ray.exceptions.RayError:
        return None
    if isinstance(answer, TensorwayError):
        raise answer
    return answer


def find_actor(ray: Any, name: str) -> Any:
    try:
        return ray.get_actor(name)
    except ValueError:
        return None
