"""Reads a `Quantized` into shards, and checks that its scales fit its codes.

`collect` calls it, and adds the tensor's name to each error.
"""

from dataclasses import replace

from tensorway.client.memory.arrays import view_of
from tensorway.client.view import View
from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import Holding
from tensorway.core.tensors.quantized import Format, QuantizedShard
from tensorway.core.tensors.shard import Shard


def quantized_shards(codes: list[Shard], scales: list[Shard], format_name: str) -> list[Shard]:
    """Pair each shard of codes with its scales. They may be stacks, for `stacked` to take apart."""
    format = Format.named(format_name)
    if len(codes) != len(scales):
        raise InputError(f"its codes are in {len(codes)} arrays, but its scales in {len(scales)}")
    for own, given in zip(codes, scales, strict=True):
        shape = tuple(own.data.shape)
        if len(shape) < 2 or len(given.data.shape) != len(shape):
            raise InputError(
                f"{format} is for matrices, but its codes have the shape {shape}, "
                f"and its scales {tuple(given.data.shape)}"
            )
        if 0 in shape or not len(own.shape) == len(own.offset) == len(shape):
            continue  # `Holding` refuses the second.
        format.check_aligned(own.shape[-2:], Box(own.offset[-2:], shape[-2:]))
        needed = (*shape[:-2], *format.scales_shape(shape[-2:]))
        if tuple(given.data.shape) != needed:
            raise InputError(
                f"{format} codes of shape {shape} need scales of shape {needed}, "
                f"not {tuple(given.data.shape)}"
            )
        first = format.blocks_of(Box(own.offset[-2:], shape[-2:])).offset
        if any(given.offset) and given.offset[-2:] != first:
            raise InputError(
                f"its codes at {own.offset} need the scales at {first}, not those at {given.offset}"
            )
    return [QuantizedShard(a, b.data, format) for a, b in zip(codes, scales, strict=True)]


def with_scales(codes: Holding, shards: list[Shard]) -> tuple[Holding, Holding, list[View]]:
    """Return the holdings of a quantised tensor's codes and scales, and its scales' views."""
    quantized = [shard for shard in shards if isinstance(shard, QuantizedShard)]
    format = quantized[0].format
    if len(quantized) < len(shards) or any(shard.format != format for shard in quantized):
        raise InputError("its shards disagree on the format")
    for box in codes.boxes:
        format.check_aligned(codes.shape, box)
    if codes.dtype is not format.codes:
        raise InputError(f"the codes of {format} are {format.codes}, not {codes.dtype}")
    views = [view_of(shard.scales) for shard in quantized]
    dtypes = {view.dtype for view in views}
    if len(dtypes) > 1 or not dtypes <= set(format.scales):
        allowed, given = (" or ".join(map(str, each)) for each in (format.scales, dtypes))
        raise InputError(f"the scales of {format} are {allowed}, not {given}")
    boxes = tuple(map(format.blocks_of, codes.boxes))
    # A shard with no codes has no scales, whatever array was given for them.
    views = [
        view if box.size else view._replace(data=_emptied(view), extent=box.extent)
        for view, box in zip(views, boxes, strict=True)
    ]
    scales = Holding(dtypes.pop(), format.scales_shape(codes.shape), boxes, (), format, True)
    return replace(codes, format=format), scales, views


def _emptied(view: View) -> object:
    return view.data[:0, :0] if view.size else view.data
