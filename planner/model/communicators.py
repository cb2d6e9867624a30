"""What a plan's NCCL communicators cost each GPU, in number, memory and time.

`route` and `place` weigh these costs against speed, and `passes` reports them. The costs are
estimates from reading NCCL 2.28, and have not been measured.
"""

from typing import NamedTuple

import numpy as np

from tensorway.core.cluster.topology import Node
from tensorway.planner.arrays import Ints, distinct

# The GPU memory that one end of a communicator takes. NCCL opens many more channels over NVLink,
# and puts most of their buffers on the receiver.
NETWORK_END_BYTES = 50 << 20
INTRANODE_SENDER_BYTES = 130 << 20
INTRANODE_RECEIVER_BYTES = 260 << 20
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
    sizes = np.where(
        is_inner, [[INTRANODE_SENDER_BYTES], [INTRANODE_RECEIVER_BYTES]], NETWORK_END_BYTES
    )
    ends = np.concatenate((sender, receiver))
    memory = np.bincount(ends, sizes.ravel(), len(node_of)).astype(np.int64)
    return Communicators(np.bincount(ends, minlength=len(node_of)), memory)
