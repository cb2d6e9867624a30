"""Checks a page copy that has several parts or a list of layers, before any of it moves.

The coordinator copies such a request part by part, once all its layers are ready. Only a grant
sends a layer as soon as it is.
"""

from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.resolve.selection import matching_names, select, selected_names
from tensorway.core.errors import InputError, listed
from tensorway.core.limits import MAX_LAYERS, MAX_PARTS, check_limit
from tensorway.core.tensors.layout import SetLayout
from tensorway.protos.convert.page_requests import parts_of
from tensorway.protos.requests_pb2 import Copy


def check_parts(request: Copy, source: SetRecord, destination: SetRecord) -> None:
    check_limit("MAX_PARTS", MAX_PARTS, len(request.more_parts) + 1, "parts of a copy")
    check_limit("MAX_LAYERS", MAX_LAYERS, len(request.layers), "layers of a copy")
    if len(request.destinations) != 1 or source.versioned or destination.versioned:
        raise InputError("a copy with parts or layers is between two sets with versioned=False")
    layered = frozenset[str]().union(*layers_of(request, destination.layout))
    for read, written in parts_of(request):
        if (read.set, written.set) != (source.name, destination.name):
            raise InputError("the parts of a selection must all be of one set")
        if source is destination and request.more_parts:
            raise InputError(f"a copy within {source.name} cannot have parts")
        names = selected_names(read, written, destination.layout)
        if read.dims or written.dims:
            select(source.layout, read, destination.layout, written, names)
        wanted = destination.structure.names if names is None else names
        if request.layers and (missing := sorted(wanted - layered)):
            raise InputError(f"the tensors {listed(missing)} are selected, but in no layer")


def layers_of(request: Copy, destination: SetLayout) -> list[frozenset[str]]:
    """The names of the tensors in each layer."""
    layers = [matching_names(destination, tuple(layer.names)) for layer in request.layers]
    seen: set[str] = set()
    for layer in layers:
        if twice := sorted(seen & layer):
            raise InputError(f"the tensors {listed(twice)} are in more than one layer")
        seen |= layer
    return layers
