"""What the planner is asked."""

from dataclasses import dataclass

from tensorway.core.tensors.layout import SetLayout


@dataclass(frozen=True)
class Hints:
    """For the user who knows better. Relays are named by node."""

    force_relays: tuple[str, ...] = ()
    forbid_relays: tuple[str, ...] = ()
    max_paths: int | None = None
    chunk_size: int | None = None
    only_networks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for key in ("force_relays", "forbid_relays", "only_networks"):
            # Or each of its letters would be taken for a name.
            if isinstance(name := getattr(self, key), str):
                object.__setattr__(self, key, (name,))


@dataclass(frozen=True, eq=False)
class CopyProblem:
    """Fill every shard of `destinations` from `sources`, which all hold the same values.

    Of equally good sources the first is preferred. Where both sides name a tensor's dimensions,
    they pair by name.
    """

    sources: tuple[SetLayout, ...]
    destinations: tuple[SetLayout, ...]
    # Only these tensors; None for all that the destinations hold.
    names: frozenset[str] | None = None
    hints: Hints = Hints()
    # Pairs of nodes that must not talk to each other directly, in either direction.
    broken_links: frozenset[tuple[str, str]] = frozenset()
    # The layouts describe one page, and each run says how many. Routes and chunks are then
    # chosen for a typical request rather than for these few bytes.
    paged: bool = False
    # Whatever else gives the programs a different meaning; it goes into the plan's id.
    variant: bytes = b""
