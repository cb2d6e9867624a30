"""What the trainer and the processes of an engine must agree on: its sets' names and ranks."""

from typing import Any

# The method of vLLM's workers that `Updater` calls, with the name of a step and its arguments.
WORKER_METHOD = "tensorway_step"


def replica_name(engine: str, data_parallel_index: int) -> str:
    """Return the name of the set of one of an engine's data-parallel replicas."""
    return f"{engine}.{data_parallel_index}" if data_parallel_index else engine


def place_in_replica(parallel_config: Any) -> tuple[int, int]:
    """Return a worker's rank in its data-parallel replica, and how many ranks that has.

    vLLM's own `world_size` also counts the other replicas under `external_launcher`.
    """
    world_size = (
        parallel_config.tensor_parallel_size
        * parallel_config.pipeline_parallel_size
        * parallel_config.prefill_context_parallel_size
    )
    return parallel_config.rank % world_size, world_size
