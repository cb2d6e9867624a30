"""Finds the agent that a `RayCluster` runs on this process's Ray node.

`connect` calls it. The actors' names are defined here, and `RayCluster` starts them under those
names. Ray is used only if the user has already imported and initialised it.
"""

import sys
import time
from typing import Any

from tensorway.core.errors import TensorwayError, WaitTimeoutError

COORDINATOR_ACTOR = "tensorway-coordinator"


def agent_actor(node_id: str) -> str:
    return f"tensorway-agent-{node_id}"


def ray_socket(timeout: float) -> str | None:
    """Return the path of the agent's socket, waiting if the agent is still starting.

    Return None if this Ray namespace has no `RayCluster`.
    """
    ray = sys.modules.get("ray")
    if not (ray and hasattr(ray, "is_initialized") and ray.is_initialized()):
        return None
    if find_actor(ray, COORDINATOR_ACTOR) is None:
        return None
    node_id = ray.get_runtime_context().get_node_id()
    until = time.monotonic() + timeout
    late = WaitTimeoutError(f"Ray node {node_id} had no agent within {timeout:g} s")
    while (actor := find_actor(ray, agent_actor(node_id))) is None:
        if time.monotonic() > until:
            raise late
        time.sleep(0.1)
    try:
        answer = ray.get(actor.where.remote(), timeout=max(until - time.monotonic(), 0))
    except ray.exceptions.GetTimeoutError:
        raise late from None
    except ray.exceptions.RayError as error:
        raise TensorwayError(f"the agent of Ray node {node_id} has gone: {error}") from None
    if isinstance(answer, TensorwayError):
        raise answer
    return answer


def find_actor(ray: Any, name: str) -> Any:
    try:
        return ray.get_actor(name)
    except ValueError:
        return None
