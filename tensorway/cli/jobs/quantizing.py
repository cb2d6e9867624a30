"""States a job with quantised destinations as one planning problem, for its report.

The coordinator runs a copy for each way in which the destinations are quantised, side by side. Here
each such way gets tensor names of its own, so that one plan shows all of their traffic.
"""

from dataclasses import replace

from tensorway.core.plans.problem import CopyProblem
from tensorway.core.tensors.layout import RankLayout, SetLayout
from tensorway.core.tensors.quantized import scales_name
from tensorway.core.tensors.quantizing.views import recipe_of, view_of


def with_views(problem: CopyProblem) -> CopyProblem:
    """Adds a quantised view of the problem's one source for each destination that needs one."""
    (source,) = problem.sources
    views: dict[bytes, tuple[SetLayout, dict[str, str]]] = {}
    destinations = []
    for destination in problem.destinations:
        held, wanted = source.tensors, destination.tensors
        names = [n for n, x in wanted.items() if x.format and n in held and not held[n].format]
        if names:
            recipe = recipe_of(wanted, names)
            if recipe.digest not in views:
                own = {name: f"{name} as {wanted[name].format} {len(views) + 1}" for name in names}
                own |= {scales_name(name): scales_name(own[name]) for name in names}
                ranks = (_renamed(view_of(rank, recipe), own, False) for rank in source.ranks)
                label = f"{source.name}, quantised {len(views) + 1}"
                views[recipe.digest] = SetLayout(label, tuple(ranks), source.devices), own
            own = views[recipe.digest][1]
            ranks = (_renamed(rank, own, True) for rank in destination.ranks)
            destination = replace(destination, ranks=tuple(ranks))
        destinations.append(destination)
    sources = (source, *(view for view, _ in views.values()))
    return replace(problem, sources=sources, destinations=tuple(destinations))


def _renamed(rank: RankLayout, names: dict[str, str], keeps_others: bool) -> RankLayout:
    return RankLayout.of(
        {names.get(n, n): x for n, x in rank.items() if keeps_others or n in names}
    )
