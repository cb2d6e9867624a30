"""Lets a quantised vLLM model take a trainer's floating-point weights.

vLLM's loaders expect a checkpoint that has codes and scales. So `ModelReceiver` offers them one,
and then pairs the two targets of each weight as a `Quantized`, under the source's name.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from tensorway.adapters.releases import importing
from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.quantized import FORMATS, Format, Quantized
from tensorway.core.tensors.shard import Shard
from tensorway.formats.boxes import within

with importing("vllm"):
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader.reload import plan_loads

_SUFFIXES = ("_scale_inv", "_scale")


class QuantizedWeights:
    """Finds the tensors that this rank holds quantised, and for which the source has no scales.

    `offered` is then the source's list of tensors, as a checkpoint of this model would have it.
    """

    def __init__(self, model: Any, model_config: Any, offered: list[Any]) -> None:
        self.offered = offered
        self._found: dict[str, tuple[Format, str]] = {}  # with the name of the tensor's scales
        scaled = tuple(f"weight{suffix}" for suffix in _SUFFIXES)
        if not model_config.quantization or any(each.name.endswith(scaled) for each in offered):
            return
        config = getattr(model_config.hf_config, "quantization_config", None) or {}
        # Only the model's own loaders know which parameter each name belongs to.
        entries, self.offered = plan_loads(model, offered).entries, []
        unfilled = {
            n for n, each in model.named_parameters() if each.itemsize == 1 and each.ndim > 1
        }
        for meta in offered:
            write = next(iter(entries[meta.name].writes or ()), None)
            layer = write and model.get_submodule(write.module)
            if write is None or getattr(layer, write.tensor).itemsize > 1 or len(meta.shape) < 2:
                self.offered.append(meta)
                continue
            format, suffix = _format_of(meta, layer, write.tensor, config.get("scale_fmt"))
            codes, scales = (getattr(layer, write.tensor + end) for end in ("", suffix))
            self._found[meta.name] = format, meta.name + suffix
            unfilled -= {f"{write.module}.{write.tensor}{end}" for end in ("", suffix)}
            self.offered += [
                ParamMeta(meta.name, codes.dtype, meta.shape),
                ParamMeta(meta.name + suffix, scales.dtype, format.scales_shape(meta.shape)),
            ]
        if unfilled and any(entry.writes is None for entry in entries.values()):
            # A loader that got such a tensor whole would cast it to codes with no scale.
            raise InputError(
                f"the parameters {listed(sorted(unfilled))} cannot be quantised from the source, "
                "because it lacks them or their loader does more than slice"
            )

    def paired(self, targets: Mapping[str, list[Shard] | None]) -> dict[str, Any]:
        """Turn the targets of `offered` into those of the source's own names."""
        paired: dict[str, Any] = dict(targets)
        for name, (format, scales_name) in self._found.items():
            codes, scales = targets.get(name), paired.pop(scales_name, None)
            own = _scales_of_each(codes, scales, format) if codes and scales else None
            if own is None:
                raise InputError(
                    f"tensor {name!r} cannot be quantised for this model, because its loader does "
                    "more than slice the codes and scales"
                )
            paired[name] = Quantized(codes, own, format.name)
        return paired


def _format_of(meta: Any, layer: Any, parameter: str, scale_fmt: str | None) -> tuple[Format, str]:
    """Tell the format from a parameter and its scales. Also return what their name adds."""
    codes = getattr(layer, parameter)
    suffix = next((each for each in _SUFFIXES if hasattr(layer, parameter + each)), None)
    if suffix and len(meta.shape) == 2 and getattr(layer, f"{parameter}_zero_point", None) is None:
        scales = getattr(layer, parameter + suffix)
        for format in FORMATS.values():
            if (
                codes.dtype == getattr(torch, format.codes.name)
                and scales.dtype in [getattr(torch, dtype.name) for dtype in format.scales]
                and scales.shape == (*codes.shape[:-2], *format.scales_shape(codes.shape[-2:]))
                and (format.name, scale_fmt) != ("fp8-block", "ue8m0")
            ):
                return format, suffix
    known = ", ".join(map(str, FORMATS.values()))
    raise InputError(
        f"tensor {meta.name!r} of shape {meta.shape} is {meta.dtype} in the source, but the engine "
        f"holds it quantised, and not as a matrix in one of the formats {known}"
    )


def _scales_of_each(codes: list[Shard], scales: list[Shard], format: Format) -> list[Any] | None:
    """A box that the model holds twice has its scales twice, in the same order."""
    found, seen = [], Counter[Box]()
    for shard in codes:
        blocks = format.blocks_of(box := _box(shard))
        holding = [each for each in scales if _box(each).contains(blocks)]
        if seen[box] >= len(holding):
            return None
        own = holding[seen[box]]
        found.append(own.data[within(blocks, _box(own))])
        seen[box] += 1
    return found


def _box(shard: Shard) -> Box:
    return Box(shard.offset, tuple(shard.data.shape))
