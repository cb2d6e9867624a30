"""What a plan's NCCL communicators cost each GPU, in number, memory and time.

`route` and `place` weigh these costs against speed, and `passes` reports them. The costs are
estimates from reading NCCL 2.28, and have not been measured.
"""

from typing import NamedTuple

import numpy as np

from tensorway.core.cluster.topology import Node
from tensorway.planner.arrays import Ints, distinct

# The GPU memory that one communicator takes. NCCL opens many more buffers over NVLink.
NETWORK_COMMUNICATOR_BYTES = 50 << 20
INTRANODE_COMMUNICATOR_BYTES = 390 << 20
# A communicator beyond a GPU's cap is closed after each copy, and takes this long to set up again.
SETUP_SECONDS = 0.1


class Communicators(NamedTuple):
    """Two columns with a row for each device: its communicators, and their memory in bytes."""

    number: Ints
    memory: Ints


def network_room(node: Node, gpus: int) -> int:
    """Return the communicators that a GPU has left, once `gpus` of its node all regroup bytes."""
    return node.max_communicators - 2 * (gpus - 1)


def count_communicators(sender: Ints, receiver: Ints, node_of: Ints) -> Communicators:
    """Count what these NCCL hops between devices need: one for each direction of each GPU pair."""
    example, _ = distinct(sender, receiver)
    sender, receiver = sender[example], receiver[example]
    is_inner = node_of[sender] == node_of[receiver]
    size = np.where(is_inner, INTRANODE_COMMUNICATOR_BYTES, NETWORK_COMMUNICATOR_BYTES)
    ends = np.concatenate((sender, receiver))
    memory = np.bincount(ends, np.tile(size, 2), len(node_of)).astype(np.int64)
    return Communicators(np.bincount(ends, minlength=len(node_of)), memory)
