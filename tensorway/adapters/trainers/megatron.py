"""Describes a Megatron-core `GPTModel` under the names of a Hugging Face checkpoint.

The model's `sharded_state_dict()` already says which part of each tensor a rank holds, under any
tensor, pipeline and expert parallelism. This module takes its stacked layers and experts and its
fused projections apart, as views, and renames them. It imports nothing of Megatron.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tensorway.adapters.fusing import fused, fused_qkv, padded
from tensorway.core.errors import InputError
from tensorway.core.tensors.shard import Shard

# They apply in order. A name that none matches, such as a custom layer's, stays as it is.
_RENAMES = (
    (r"^embedding\.word_embeddings\.", "model.embed_tokens."),
    (r"^decoder\.final_layernorm\.", "model.norm."),
    (r"^output_layer\.", "lm_head."),
    (r"^decoder\.layers\.", "model.layers."),
    (r"\.self_attention\.linear_qkv\.layer_norm_", ".input_layernorm."),
    (r"\.(mlp\.linear_fc1\.layer_norm_|pre_mlp_layernorm\.)", ".post_attention_layernorm."),
    (r"\.self_attention\.linear_proj\.", ".self_attn.o_proj."),
    (r"\.self_attention\.([qk])_layernorm\.", r".self_attn.\1_norm."),
    (r"\.self_attention\.", ".self_attn."),
    (r"\.mlp\.router\.weight", ".mlp.gate.weight"),
    (r"\.linear_fc2\.", ".down_proj."),
)
# With these, tensors have the usual names and shapes, but do not mean what Hugging Face's do.
_REFUSED_OPTIONS = "attention_output_gate", "layernorm_zero_centered_gamma", "rotary_interleaved"


def megatron_as_hf(model: Any, vocab_size: int | None = None) -> Callable[[], dict[str, Any]]:
    """Return views of this rank's tensors as Llama and Qwen name them, for `Client.attach`.

    `model` is a `GPTModel`, or a list of this rank's pipeline chunks, with or without Megatron's
    wrappers. `vocab_size` is the size without padding. The result can be a source or a destination.
    """
    chunks = [_unwrapped(each) for each in (model if isinstance(model, list | tuple) else [model])]

    def read() -> dict[str, Any]:
        found: dict[str, list[Shard]] = {}
        for chunk in chunks:
            for sharded in _sharded_tensors(chunk.sharded_state_dict()):
                for name, shards in _parts_of(sharded, chunk.config, vocab_size).items():
                    if held := [shard for shard in shards if shard.data.numel()]:
                        found.setdefault(name, []).extend(held)
        return found

    return read


def _unwrapped(chunk: Any) -> Any:
    while hasattr(chunk, "module"):  # Megatron's DistributedDataParallel and Float16Module
        chunk = chunk.module
    if not hasattr(chunk, "sharded_state_dict"):
        raise InputError(f"a {type(chunk).__name__} is not a Megatron-core model")
    for option in _REFUSED_OPTIONS:
        if getattr(chunk.config, option, False):
            raise InputError(f"a model with {option} does not have the weights of Llama or Qwen")
    return chunk


def _sharded_tensors(value: Any) -> Iterator[Any]:
    """Find the `ShardedTensor`s, with those that factories build, and skip all other state."""
    if isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _sharded_tensors(each)
    elif hasattr(value, "build_fn"):
        yield from _sharded_tensors(value.build())
    elif hasattr(value, "prepend_axis_num"):
        yield value


def _parts_of(sharded: Any, config: Any, vocab_size: int | None) -> dict[str, list[Shard]]:
    stacked = sharded.prepend_axis_num
    shard = Shard(sharded.data, sharded.global_shape[stacked:], sharded.global_offset[stacked:])
    name = _with_indices(sharded.key, sharded.global_offset[:stacked])
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    if ".linear_qkv." in name:
        names = [name.replace("linear_qkv", f"{each}_proj") for each in "qkv"]
        heads, kv_heads = config.num_attention_heads, config.num_query_groups
        return fused_qkv(shard, names, heads=heads, kv_heads=kv_heads, interleaved=True)
    if ".linear_fc1." in name:
        parts = ("gate_proj", "up_proj") if config.gated_linear_unit else ("up_proj",)
        size = shard.shape[0] // len(parts)
        return fused(shard, {name.replace("linear_fc1", part): size for part in parts})
    if vocab_size is not None and name.startswith(("model.embed_tokens.", "lm_head.")):
        if vocab_size > shard.shape[0]:
            raise InputError(f"vocab_size is {vocab_size}, but {name!r} has {shard.shape[0]} rows")
        return {name: padded(shard, vocab_size)}
    return {name: [shard]}


def _with_indices(key: str, indices: tuple[int, ...]) -> str:
    """Put the numbers of the layer and the expert, which are leading dimensions, in the name."""
    name, left = key, list(indices)
    for pattern in r"(?<=\.layers\.)(?!\d)", r"(?<=\.experts\.)experts\.":
        if left and re.search(pattern, name):
            name = re.sub(pattern, f"{left.pop(0)}.", name, count=1)
    if left:
        raise InputError(f"{key!r} is stacked along something other than layers and experts")
    return name
