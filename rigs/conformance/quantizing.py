"""Drives a copy that quantises its source, as the coordinator and the agents would."""

import itertools
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

from rigs.conformance.harness import TIMEOUT, Scene, dense
from rigs.quantized import quantize
from tensorway.coordinator.attempt.scales import ScaleMerger
from tensorway.coordinator.registry.structure import Structure
from tensorway.coordinator.resolve.quantizing import quantizing
from tensorway.core.plans.problem import CopyProblem, Hints
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.core.tensors.quantized import Format, codes_name, scales_name

_view_ids = itertools.count(1 << 40)


def in_format(layout, name, scales_dtype=None):
    """Returns the layout with every tensor quantised."""
    format, ranks = Format.named(name), []
    for rank in layout.ranks:
        holdings = {}
        for tensor, held in rank.items():
            holdings[tensor] = replace(held, dtype=format.codes, format=format)
            shape, boxes = format.scales_shape(held.shape), tuple(map(format.blocks_of, held.boxes))
            dtype = scales_dtype or format.scales[0]
            holdings[scales_name(tensor)] = Holding(dtype, shape, boxes, (), format, True)
        ranks.append(RankLayout.of(holdings))
    return replace(layout, ranks=tuple(ranks))


def answer(method, *arguments):
    future = Future()
    method(*arguments, future.set_result)
    if isinstance(result := future.result(TIMEOUT), Exception):
        raise result
    return result


class QuantizingScene(Scene):
    """A `Scene` whose source holds the matrices `wholes`, and whose destination is quantised."""

    def __init__(
        self, cluster, source, destination, wholes, topology=None, stores=(dense, dense), **hints
    ):
        self.cluster, self.wholes = cluster, wholes
        self.sources = cluster.attach(source, stores[0])
        self.destinations = cluster.attach(destination, stores[1])
        self._wanted = destination.tensors
        structures = [
            Structure.of(x, [frozenset()] * len(x.ranks), []) for x in (source, destination)
        ]
        self._quantizing = quantizing(*structures, None)
        self.views = [
            SimpleNamespace(id=next(_view_ids), map_on=rank.map_on) for rank in self.sources
        ]
        self.sets = {source.name: self.views, destination.name: self.destinations}
        viewed = self._quantizing.structure.layout
        self.copy = cluster.plan(
            CopyProblem((viewed,), (destination,), hints=Hints(**hints)), topology
        )

    def whole(self, name, holding):
        values = self.wholes[codes_name(name)]
        if holding.format is None:
            return values
        if (
            self._wanted[codes_name(name)].dims[::-1]
            == self.sources[0].layout.holdings[0].dims
            != ()
        ):
            values = values.T
        scales_dtype = self._wanted[scales_name(codes_name(name))].dtype.numpy
        return quantize(values, holding.format.name, scales_dtype)[holding.is_scales]

    def attempt(self, **options):
        """Fills the source from `wholes` as they are now, and measures it."""
        backends, recipe, partial = [], self._quantizing.recipe, []
        for rank, view in zip(self.sources, self.views, strict=True):
            rank.fill(self.whole)
            backends.append(self.cluster.backend(rank.device))
            partial.append(answer(backends[-1].measure, view.id, rank.id, recipe))
        merged = ScaleMerger(self._quantizing, tuple(range(len(partial)))).merge(partial)
        for backend, view, scales in zip(backends, self.views, merged, strict=True):
            if scales:
                answer(backend.replace_partial_scales, view.id, scales)
        return super().attempt(**options)
