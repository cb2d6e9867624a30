"""The tensors of real models, and the attach messages of ranks that hold them under FSDP or TP.

The planning benchmark and the planner's tests use them to plan large copies without any memory.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.protos.convert.layouts import encode_rank_layout


class Weight(NamedTuple):
    shape: tuple[int, ...]
    tp_dim: int | None  # the dimension that tensor parallelism splits
    expert: int | None = None
    dtype: DType = DType.bfloat16


Model = dict[str, Weight]


def llama_405b(layers: int = 126) -> Model:
    hidden, inner, kv, vocabulary = 16384, 53248, 1024, 128256
    layer = {
        "input_layernorm": Weight((hidden,), None),
        "post_attention_layernorm": Weight((hidden,), None),
        "self_attn.q_proj": Weight((hidden, hidden), 0),
        "self_attn.k_proj": Weight((kv, hidden), 0),
        "self_attn.v_proj": Weight((kv, hidden), 0),
        "self_attn.o_proj": Weight((hidden, hidden), 1),
        "mlp.gate_proj": Weight((inner, hidden), 0),
        "mlp.up_proj": Weight((inner, hidden), 0),
        "mlp.down_proj": Weight((hidden, inner), 1),
    }
    return _with_ends(hidden, vocabulary, [layer] * layers)


def deepseek_v3() -> Model:
    """Return DeepSeek-V3's 45,000 or so tensors: 61 layers, of which 58 have 256 experts."""
    hidden, experts = 7168, 256
    attention = {
        "input_layernorm": Weight((hidden,), None),
        "post_attention_layernorm": Weight((hidden,), None),
        "self_attn.q_a_proj": Weight((1536, hidden), None),
        "self_attn.q_a_layernorm": Weight((1536,), None),
        "self_attn.q_b_proj": Weight((24576, 1536), 0),
        "self_attn.kv_a_proj_with_mqa": Weight((576, hidden), None),
        "self_attn.kv_a_layernorm": Weight((512,), None),
        "self_attn.kv_b_proj": Weight((32768, 512), 0),
        "self_attn.o_proj": Weight((hidden, 16384), 1),
    }

    def mlp(prefix: str, inner: int, expert: int | None = None) -> Model:
        return {
            f"{prefix}.gate_proj": Weight((inner, hidden), 0, expert),
            f"{prefix}.up_proj": Weight((inner, hidden), 0, expert),
            f"{prefix}.down_proj": Weight((hidden, inner), 1, expert),
        }

    sparse = attention | mlp("mlp.shared_experts", 2048)
    sparse["mlp.gate"] = Weight((experts, hidden), None)
    for expert in range(experts):
        sparse |= mlp(f"mlp.experts.{expert}", 2048, expert)
    return _with_ends(hidden, 129280, [attention | mlp("mlp", 18432)] * 3 + [sparse] * 58)


def _with_ends(hidden: int, vocabulary: int, layers: list[Model]) -> Model:
    model = {
        f"model.layers.{number}.{name}.weight": weight
        for number, layer in enumerate(layers)
        for name, weight in layer.items()
    }
    return model | {
        "model.embed_tokens.weight": Weight((vocabulary, hidden), 0),
        "model.norm.weight": Weight((hidden,), None),
        "lm_head.weight": Weight((vocabulary, hidden), 0),
    }


def fsdp_messages(model: Model, ranks: int) -> list[bytes]:
    """Return each rank's message when every rank holds some rows of every tensor."""
    kinds = {name: weight._replace(expert=None, tp_dim=0) for name, weight in model.items()}
    first = RankLayout.of({name: _holding(kind, 0, ranks) for name, kind in kinds.items()})
    weights = [Weight(holding.shape, 0, None, holding.dtype) for holding in first.holdings]
    return [
        _message(replace(first, holdings=tuple(_holding(w, rank, ranks) for w in weights)))
        for rank in range(ranks)
    ]


def parallel_messages(model: Model, ranks: int, expert_ranks: int) -> list[bytes]:
    """Return each rank's message under TP, with the experts divided among `expert_ranks`."""
    return _messages(model, ranks, expert_ranks, lambda weight: weight.tp_dim)


def fsdp_with_experts_messages(model: Model, ranks: int, expert_ranks: int) -> list[bytes]:
    return _messages(model, ranks, expert_ranks, lambda _: 0)


def _messages(
    model: Model, ranks: int, expert_ranks: int, dim_of: Callable[[Weight], int | None]
) -> list[bytes]:
    names: dict[Weight, list[str]] = {}
    for name, weight in model.items():
        names.setdefault(weight, []).append(name)
    experts = 1 + max((weight.expert or 0) for weight in names)
    sharers = ranks // expert_ranks
    messages = []
    for rank in range(ranks):
        tensors = {}
        for weight, same in names.items():
            split = weight._replace(tp_dim=dim_of(weight))
            if weight.expert is None:
                tensors |= dict.fromkeys(same, _holding(split, rank, ranks))
            elif weight.expert * expert_ranks // experts == rank // sharers:
                tensors |= dict.fromkeys(same, _holding(split, rank % sharers, sharers))
        messages.append(_message(RankLayout.of(tensors)))
    return messages


def _holding(weight: Weight, rank: int, ranks: int) -> Holding:
    offset, extent = [0] * len(weight.shape), list(weight.shape)
    if (dim := weight.tp_dim) is not None:
        step = -(-weight.shape[dim] // ranks)
        offset[dim] = min(rank * step, weight.shape[dim])
        extent[dim] = min(step, weight.shape[dim] - offset[dim])
    return Holding(weight.dtype, weight.shape, (Box(tuple(offset), tuple(extent)),))


def _message(layout: RankLayout) -> bytes:
    return encode_rank_layout(layout).SerializeToString()
