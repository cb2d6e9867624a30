"""Pass 2: choose sources, paths and trees between nodes, to minimise the busiest resource's time.

Candidates come simplest first, and one replaces another only if it is clearly faster.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorway.planner.demands import Demand, Routing, busy_seconds, endpoint_seconds
from tensorway.planner.greedy import balanced_routing, direct_routing
from tensorway.planner.network import Network
from tensorway.planner.resources import HOP_LATENCY
from tensorway.planner.tuning import WORTHWHILE, smallest_chunk


class Routes(NamedTuple):
    routing: Routing
    # No other node could make it faster: the ends' own NICs, or latency, set the time.
    is_final: bool


def route(network: Network, demands: Sequence[Demand], max_paths: int | None = None) -> Routes:
    if not demands:
        return Routes([], True)
    best = direct_routing(network, demands)
    best_seconds = estimate(network, demands, best)
    floor = endpoint_seconds(network, demands)
    candidates = _candidates(network, demands, floor, max_paths)
    # Anything else has a relay or a second path, and so at least one more hop to pay for.
    while best_seconds * WORTHWHILE > floor + 2 * HOP_LATENCY:
        candidate = next(candidates, None)
        if candidate is None:
            busiest = busy_seconds(network, demands, best).max()
            return Routes(best, busiest * WORTHWHILE <= floor)
        seconds = estimate(network, demands, candidate)
        if seconds < best_seconds * WORTHWHILE:
            best, best_seconds = candidate, seconds
    return Routes(best, True)


def _candidates(
    network: Network, demands: Sequence[Demand], floor: float, max_paths: int | None
) -> Iterator[Routing]:
    if balanced := balanced_routing(network, demands, floor):
        yield balanced


def estimate(network: Network, demands: Sequence[Demand], routing: Routing) -> float:
    """The busiest resource's time, plus the time to fill the longest pipeline."""
    speeds = network.bandwidth.tolist()
    fill = 0.0
    for demand, routes in zip(demands, routing, strict=True):
        for tree, share in routes:
            speed = min(speeds[resource] for resource in network.uses(tree))
            chunk = min(demand.size * share, smallest_chunk(speed))
            depth = network.depth(tree)
            fill = max(fill, (depth + len(routes) - 1) * HOP_LATENCY + (depth - 1) * chunk / speed)
    return float(busy_seconds(network, demands, routing).max()) + fill
