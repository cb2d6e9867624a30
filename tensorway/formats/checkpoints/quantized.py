"""How checkpoints hold quantised tensors: the names of their scales, and `quantization_config`.

The block formats are saved as DeepSeek's checkpoints are, and the others as compressed-tensors'.
transformers and vLLM read both.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.core.tensors.quantized import Format, codes_name

_BLOCK = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
_BY_ROW = {"strategy": "channel"}, {"strategy": "token"}
_BY_32 = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# For compressed-tensors: its name of the format, the codes' type, and how weights and activations
# share their scales.
_COMPRESSED: dict[str, tuple[str, str, Mapping[str, Any], Mapping[str, Any]]] = {
    "fp8-channel": ("float-quantized", "float", *_BY_ROW),
    "int8-channel": ("int-quantized", "int", *_BY_ROW),
    "mxfp8": ("mxfp8-quantized", "float", _BY_32, _BY_32),
}
_EMBEDDINGS = ("embed", "wte", "wpe")


def stored_scales_name(name: str, format: Format) -> str:
    """What a checkpoint calls the scales of the tensor `name`."""
    return name + ("_scale" if format.name in _COMPRESSED else "_scale_inv")


def as_stored(layout: RankLayout) -> RankLayout:
    """Returns the layout with codes and scales as the two plain tensors that files hold."""
    if not any(holding.format for holding in layout.holdings):
        return layout
    stored = {}
    for name, held in layout.items():
        if held.format and held.is_scales:
            name = stored_scales_name(codes_name(name), held.format)
            if name in layout.catalog.index:
                raise InputError(f"tensor {name!r} has the name that files give to scales")
        stored[name] = replace(held, format=None, is_scales=False)
    return RankLayout.of(stored)


def with_quantization_config(
    files: Mapping[str, bytes], tensors: Mapping[str, Holding]
) -> Mapping[str, bytes]:
    """Makes a model's config.json say how `tensors` are quantised, if any is."""
    formats = {name: x.format for name, x in tensors.items() if x.format and not x.is_scales}
    if not formats:
        return files
    if len(kinds := sorted(set(formats.values()))) > 1:
        raise InputError(f"a model is saved in one format, not in {listed([*map(str, kinds)])}")
    if unloadable := sorted(name for name in formats if not _is_linear(name)):
        raise InputError(
            f"transformers and vLLM load only linear layers in {kinds[0]}: "
            f"in 'quantize', keep {listed(unloadable)}"
        )
    if "config.json" not in files:
        raise InputError("a quantised model needs a config.json, to say what its format is")
    config = json.loads(files["config.json"])
    if "quantization_config" in config:
        raise InputError("its config.json has a quantization_config already")
    matrices = (n for n, x in tensors.items() if len(x.shape) == 2 and not x.format)
    kept = {name.removesuffix(".weight") for name in matrices if name.endswith(".weight")}
    # A head that is tied to the embedding is in no file, but is a linear layer when it is loaded.
    kept |= set() if "lm_head.weight" in formats else {"lm_head"}
    config["quantization_config"] = _config(kinds[0], sorted(kept))
    return {**files, "config.json": json.dumps(config, indent=2).encode() + b"\n"}


def _is_linear(name: str) -> bool:
    module, _, last = name.rpartition(".")
    return last == "weight" and not any(word in module.split(".")[-1] for word in _EMBEDDINGS)


def _config(format: Format, kept: list[str]) -> dict[str, Any]:
    if format.name not in _COMPRESSED:
        config = {**_BLOCK, "weight_block_size": format.block, "modules_to_not_convert": kept}
        return config | ({"scale_fmt": "ue8m0"} if format.name.endswith("ue8m0") else {})
    name, kind, weights, activations = _COMPRESSED[format.name]
    common = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**common, **weights, "dynamic": False},
        "input_activations": {**common, **activations, "dynamic": True},
        "format": name,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": kept,
    }
