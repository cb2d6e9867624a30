"""The planner's input: a `CopyProblem`, with the user's `Hints`.

Apart from the topology, a problem holds everything that a plan depends on. It has no addresses,
versions or page lists, which is why one plan can serve many transfers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorway.core.cluster.links import Link
from tensorway.core.tensors.layout import SetLayout


@dataclass(frozen=True)
class Hints:
    """Overrides choices of the planner, for one pull or copy.

    - `force_relays` names nodes. Every byte that leaves its source's node passes through one.
    - `forbid_relays` names nodes that must pass nothing on.
    - `max_paths` limits how many routes the bytes between the same nodes are spread over.
    - `chunk_size` sets the size of each message, in bytes.
    - `only_networks` names the only networks that may be used.
    """

    force_relays: tuple[str, ...] = ()
    forbid_relays: tuple[str, ...] = ()
    max_paths: int | None = None
    chunk_size: int | None = None
    only_networks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for key in ("force_relays", "forbid_relays", "only_networks"):
            # Accept a single name, whose letters would otherwise each be taken for a name.
            if isinstance(name := getattr(self, key), str):
                object.__setattr__(self, key, (name,))


@dataclass(frozen=True, eq=False)
class CopyProblem:
    """Fill every shard of `destinations` from `sources`, which all hold the same values.

    Among equally good sources, the first is preferred. If both sides name a tensor's dimensions,
    those are matched by name and not by position.
    """

    sources: tuple[SetLayout, ...]
    destinations: tuple[SetLayout, ...]
    # The tensors to copy. None means all that the destinations hold.
    names: frozenset[str] | None = None
    hints: Hints = Hints()
    # Pairs of nodes that must not talk to each other directly, in either direction.
    broken_links: frozenset[tuple[str, str]] = frozenset()
    # If true, the layouts describe one page, and each run says how many pages to copy. Routes and
    # chunks are then chosen for a typical request, and not for the few bytes of one page.
    paged: bool = False
    # Anything else that changes what the programs mean. It becomes part of the plan's id.
    variant: bytes = b""
    # Links that copies have shown to be slower than the topology says, with their speeds.
    slow_links: Mapping[Link, float] = field(default_factory=dict)
    # If true, the chunks will be coded. A codec works on TCP between two ranks' own pieces, so the
    # plan has no seams, and no NCCL between nodes.
    coded: bool = False
