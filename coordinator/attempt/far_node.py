"""Saves a copy one round trip, when its only destination node is far from the coordinator.

Usually every node is asked for its locks, and then told to start. A far destination is instead
asked last, once all the others have their locks, and starts as soon as it has its own. So no byte
is written before every lock is held, as ever. If it refuses, the senders have started in vain.
"""

from collections.abc import Mapping

from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.registry.nodes import NodeRecord
from tensorway.protos import coordinator_pb2 as pb

# A node is far if its round trip is this many seconds longer than every other's.
_FAR_SECONDS = 0.005


def node_to_ask_last(
    spec: AttemptSpec, nodes: Mapping[str, NodeRecord], commands: Mapping[str, pb.Command]
) -> str | None:
    far = spec.written_ranks[0].device.node
    record, prepare = nodes[far], commands[far].prepare
    # A plan counts as sent from now on, so a Prepare that carries one must not be held back.
    if record.round_trip < _FAR_SECONDS or record.refuses or prepare.start or prepare.plan:
        return None
    if any(rank.device.node != far for rank in spec.written_ranks):
        return None
    if any(rank.device.node == far for rank in spec.measured_ranks):
        return None
    nearest_rival = max((nodes[name].round_trip for name in commands if name != far), default=1e9)
    return far if record.round_trip - nearest_rival >= _FAR_SECONDS else None
