"""Describes a transformers model under the names that its checkpoints have.

transformers renames some tensors as it loads them, and fuses each layer's experts into one. Its own
code for saving undoes that. Here that code runs once, on tensors without memory, and the strides of
each result show which part of which tensor it is.
"""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

import torch

from tensorway.client.memory.changes import ViewsOf
from tensorway.client.memory.collect import named_tensors, shards_of
from tensorway.client.view import is_torch
from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.quantized import QuantizedShard
from tensorway.core.tensors.shard import Shard


class _Part(NamedTuple):
    """A checkpoint's tensor, as a box of one of the model's."""

    name: str
    offset: tuple[int, ...]
    extent: tuple[int, ...]
    # The model's dimension for each of the checkpoint's. In any other, the box has one index.
    dims: tuple[int, ...]


def checkpoint_names(model: Any, tensors: Any = None) -> Callable[[], Mapping[str, Any]]:
    """Return views of a model's tensors as `save_pretrained` names them, for `Client.attach`.

    Fused experts become one tensor for each expert and projection. The result can be a source or a
    destination. `tensors` defaults to the model's own, and may be anything that `attach` takes and
    that has the same names, such as the result of `peft_merged`.
    """
    pretrained = _pretrained_model(model)
    source = model if tensors is None else tensors
    shapes = {name: shards_of(each)[0].shape for name, each in named_tensors(source).items()}
    parts = _find_parts(pretrained, shapes)

    def cut(tensors: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, tensor in tensors.items():
            found |= _cut(tensor, parts[name], shapes[name]) if name in parts else {name: tensor}
        return found

    return ViewsOf(source, cut)


def _pretrained_model(model: Any) -> Any:
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        raise InputError(f"checkpoint_names needs transformers 5, not {transformers.__version__}")
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, transformers.PreTrainedModel):
            return module
    raise InputError(f"a {type(model).__name__} is not a transformers model")


class _KeepViews(torch.overrides.TorchFunctionMode):
    """Makes `contiguous` do nothing, so that a slice or a transposition stays a view."""

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is torch.Tensor.contiguous:
            return arguments[0]
        return function(*arguments, **(keywords or {}))


def _find_parts(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[_Part]]:
    from transformers.core_model_loading import revert_weight_conversion

    # The gaps give each dimension a different stride, even if its size is 1.
    stand_ins = {
        name: torch.empty_strided(
            shape, [prod(n + 1 for n in shape[d + 1 :]) for d in range(len(shape))], device="meta"
        )
        for name, shape in shapes.items()
    }
    name_of = {id(stand_in): name for name, stand_in in stand_ins.items()}
    with _KeepViews():
        saved = revert_weight_conversion(model, dict(stand_ins))
    parts: dict[str, list[_Part]] = {}
    computed = []
    for name, view in saved.items():
        whole = view if view._base is None else view._base
        if id(whole) in name_of and (part := _part_of(name, view, whole)) is not None:
            parts.setdefault(name_of[id(whole)], []).append(part)
        else:
            computed.append(name)
    if computed:
        raise InputError(
            f"the checkpoint's tensors {listed(computed)} are not slices of the model's: describe "
            "them with the helpers in tensorway.adapters"
        )
    return parts


def _part_of(name: str, view: Any, whole: Any) -> _Part | None:
    strides = whole.stride()
    if not set(view.stride()) <= set(strides) or len(set(view.stride())) < view.ndim:
        return None
    dims = tuple(map(strides.index, view.stride()))
    offset, rest = [], view.storage_offset()
    for stride in strides:
        index, rest = divmod(rest, stride)
        offset.append(index)
    extent = [view.shape[dims.index(d)] if d in dims else 1 for d in range(whole.ndim)]
    return _Part(name, tuple(offset), tuple(extent), dims)


def _cut(tensor: Any, parts: list[_Part], shape: tuple[int, ...]) -> dict[str, Any]:
    """Return what this rank holds of each part. Parts that it holds nothing of are left out."""
    first = parts[0]
    if len(parts) == 1 and first.extent == shape and first.dims == tuple(range(len(shape))):
        return {first.name: tensor}  # A DTensor stays one, since it gives the rank and world size.
    found: dict[str, list[Shard]] = {}
    for shard in shards_of(tensor):
        if isinstance(shard, QuantizedShard) or not is_torch(shard.data):
            raise InputError(f"{first.name!r} can be cut only from a plain torch tensor")
        data = shard.data.detach()
        sizes, strides, first_element = data.shape, data.stride(), data.storage_offset()
        for name, offset, extent, dims in parts:
            lows = list(map(max, offset, shard.offset))
            ends = zip(offset, extent, shard.offset, sizes, strict=True)
            highs = [min(a + n, b + m) for a, n, b, m in ends]
            if any(low >= high for low, high in zip(lows, highs, strict=True)):
                continue
            skipped = zip(lows, shard.offset, strides, strict=True)
            view = data.as_strided(
                [highs[d] - lows[d] for d in dims],
                [strides[d] for d in dims],
                first_element + sum((low - at) * stride for low, at, stride in skipped),
            )
            place = [extent[d] for d in dims], [lows[d] - offset[d] for d in dims]
            found.setdefault(name, []).append(Shard(view, *place))
    return found
