"""Takes a request to copy pages apart: into its parts, and into its pages and its form.

The form is all that a plan depends on, so requests with the same form can use the same grant.
"""

from tensorway.protos.requests_pb2 import Copy, Selection

Part = tuple[Selection, Selection]  # of the source, and of the destination


def parts_of(request: Copy) -> list[Part]:
    """The parts of a copy to one destination."""
    more = ((part.source, part.destination) for part in request.more_parts)
    return [(request.source, request.destinations[0]), *more]


def span_of(selection: Selection) -> tuple[int, int | None]:
    """The start and the stop of a selection's span. One that has none is spanned whole."""
    span = selection.span
    return span.start, span.stop if span.HasField("stop") else None


def form_of(request: Copy) -> bytes | None:
    """Returns None unless the copy is to one set, and lists its indices on both sides."""
    if len(request.destinations) != 1 or not request.source.dims:
        return None
    form = Copy()
    form.CopyFrom(request)
    form.tag, form.when_ready, form.age = "", False, 0.0
    for source, destination in parts_of(form):
        read, written = ({each.dim for each in side.dims} for side in (source, destination))
        if not read or read != written:
            return None
        for side in (source, destination):
            if side.HasField("span"):
                side.span.start = 0
                side.span.ClearField("stop")
            for each in side.dims:
                if not each.HasField("indices") or len(each.indices) % 8:
                    return None
                each.indices = b""
    return form.SerializeToString()


def needs_parts_feature(request: Copy) -> bool:
    """Whether a daemon without the feature "page-parts" would misread the request."""
    sides = request.source, *request.destinations
    return bool(request.more_parts or request.layers or any(s.HasField("span") for s in sides))
