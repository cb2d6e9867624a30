"""This node's part of a plan, which the agent keeps to give to its workers."""

from functools import cached_property

from tensorway.core.plans.peer_reads import with_peer_sources
from tensorway.protos.convert.plans import decode_node_plan


class StoredPlan:
    def __init__(self, payload: bytes) -> None:
        self.payload = payload

    @cached_property
    def peer_sources(self) -> dict[str, set[tuple[str, int]]]:
        """For each GPU, the set and number of each rank that it reads on another GPU."""
        plan = decode_node_plan(self.payload)
        return {
            program.device.name: {
                (binding.set_name, binding.rank)
                for binding in with_peer_sources(plan, number).bindings[len(program.bindings) :]
            }
            for number, program in enumerate(plan.programs)
            if program.device.is_gpu
        }
