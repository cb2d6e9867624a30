"""Packs and writes the smallest granted copies in the agent itself, with no worker on their path.

The agent maps a host cache when such a copy first needs it, and unmaps it when the rank's memory
goes. Each call is short and runs to its end, so nothing here can be left writing.
"""

import numpy as np

from tensorway.backends.host.inline import InlineCopy
from tensorway.backends.host.memory import MappedSegments
from tensorway.backends.kernel.build import MappedRank
from tensorway.core.plans.run import Picks, Run
from tensorway.nodeagent.grants.held import GrantedPlan, HeldGrant
from tensorway.nodeagent.ranks.rank import Rank
from tensorway.protos.convert.plans import decode_node_plan
from tensorway.protos.convert.runs import decode_memory_map
from tensorway.protos.grants_pb2 import PeerMessage


class InlineCopier:
    def __init__(self) -> None:
        self._mapped: dict[Rank, MappedSegments] = {}

    def pack(self, grant: HeldGrant, plan: GrantedPlan, opened: PeerMessage.Open) -> bytes:
        run = _run(plan, opened)
        return self._prepared(grant, plan, run).pack(run)

    def write(
        self, grant: HeldGrant, plan: GrantedPlan, opened: PeerMessage.Open, payload: bytes
    ) -> int:
        run = _run(plan, opened)
        return self._prepared(grant, plan, run).write(run, payload)

    def unmap(self, rank: Rank) -> None:
        """Every grant of the rank must have ended, since their tables hold its addresses."""
        if (mapped := self._mapped.pop(rank, None)) is not None:
            mapped.close()

    def _prepared(self, grant: HeldGrant, plan: GrantedPlan, run: Run) -> InlineCopy:
        def rank_of(name: str, number: int) -> MappedRank:
            return self._map(
                (grant.sources if name == grant.source else grant.destinations)[number]
            )

        assert not grant.has_ended
        if plan.inline is None:
            plan.inline = InlineCopy(decode_node_plan(plan.stored.payload), rank_of, run)
        return plan.inline

    def _map(self, rank: Rank) -> MappedRank:
        if rank not in self._mapped:
            memory = rank.buffers[0].memory
            assert memory is not None
            described = decode_memory_map(memory.message)
            self._mapped[rank] = MappedSegments(rank.layout, described, memory.fds)
        return self._mapped[rank].rank


def _run(plan: GrantedPlan, opened: PeerMessage.Open) -> Run:
    source, destination = (
        Picks({}, plan.dims, np.frombuffer(pages[plan.part], np.int64).reshape(-1, len(plan.dims)))
        for pages in (opened.source_pages, opened.destination_pages)
    )
    return Run(0, b"", {}, {}, {}, source, destination)
