"""Lets the PyPI wheel of vLLM generate on a CPU. Import it before vLLM.

The wheel has no CPU kernels. This selects the model runner that needs no Triton, and supplies its
operations in torch. All else is vLLM's own: its server, scheduler, workers, models and loaders.
Seeds, sliding windows and speculative decoding are not supported.
"""

import os

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_CPU_CI_ENV="1",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)

import torch
from vllm import envs
from vllm.platforms import CpuArchEnum, Platform
from vllm.utils import cpu_resource_utils

Platform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
# vLLM would want a NUMA node for each data-parallel replica.
cpu_resource_utils.get_worker_memory_nodes = lambda _: cpu_resource_utils.get_memory_affinity()
# On a CPU vLLM would spawn its processes, and each would spend ten seconds on imports.
envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"

from vllm import _cpu_ops  # noqa: E402 - it reads the architecture

# The arguments that every engine needs.
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 8,
    "block_size": 32,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.02,
    "compilation_config": {"custom_ops": ["none"]},
}


def operation(function):
    setattr(_cpu_ops, function.__name__, function)


def spans(requests, starts):
    starts = starts.tolist()
    return zip(requests.tolist(), starts, starts[1:], strict=False)


torch.ops._C.init_cpu_memory_env = lambda _: None


@operation
def gather_block_table_cpu(table, out, idx, nblocks, padded):
    out[: len(idx)] = table[idx]
    out[len(idx) : padded] = 0


@operation
def compute_slot_mapping_cpu(table, slots, idx, loc, pos, bs, on, pad):
    slots.fill_(pad)
    for r, a, b in spans(idx, loc):
        if on and r >= 0:
            slots[a:b] = table[r, pos[a:b] // bs].long() * bs + pos[a:b] % bs


@operation
def prepare_prefill_inputs_cpu(ids, nxt, idx, loc, toks, plen, done):
    for r, a, b in spans(idx, loc):
        if (d := int(done[r])) < plen[r]:
            ids[a:b] = toks[r, d : d + b - a]


@operation
def prepare_pos_seq_lens_cpu(idx, loc, done, pos, lens):
    lens.zero_()
    for i, (r, a, b) in enumerate(spans(idx, loc)):
        lens[i] = done[r] + b - a
        pos[a:b] = torch.arange(b - a) + done[r]


@operation
def combine_sampled_and_draft_tokens_cpu(ids, idx, last, loc, lens, plen, *_):
    ends = loc[1 : len(idx) + 1].long() - 1
    decoding = lens[: len(idx)] > plen[idx]
    ids[ends[decoding]] = last.flatten()[idx[decoding]].to(ids.dtype)
    return ends


@operation
def post_update_cpu(idx, done, last, counts, sampled, n, rejected, loc, toks, total):
    for i, r in enumerate(idx.tolist()):
        if r < 0:
            continue
        if n[i]:
            last[r] = toks[r, total[r]] = t = int(sampled[i, 0])
            total[r] += 1
            if counts is not None:
                counts[r, t] += 1
        if loc is not None:
            done[r] += loc[i + 1] - loc[i]


@operation
def gumbel_sample_cpu(logits, idx, temp, seed, pos, scale, *_):
    t = temp[idx][:, None]
    x = logits.float() / t.clamp(min=1e-6) if scale else logits.float()
    return torch.where(t > 0, x - torch.empty_like(x).exponential_().log(), logits.float()).argmax(
        -1
    )


@operation
def cpu_attn_get_scheduler_metadata(**_):
    return torch.empty(0)


@operation
def cpu_attn_reshape_and_cache(k, v, kc, vc, slots, *_, **__):
    ok = (slots >= 0).nonzero()[:, 0]
    s = slots[ok]
    bs = kc.shape[2]
    kc[s // bs, :, s % bs] = k[ok]
    vc[s // bs, :, s % bs] = v[ok]


@operation
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for i, (n, a, b) in enumerate(spans(seq_lens, query_start_loc)):
        pages = block_table[i, : -(-n // key_cache.shape[2])].long()
        k, v = (c[pages].transpose(0, 1).flatten(1, 2)[:, :n] for c in (key_cache, value_cache))
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        output[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


@operation
def cpu_prepack_moe_weight(weight, isa):
    # On a CPU, vLLM packs experts only at the first load, so keep the checkpoint's order.
    return weight


@operation
def cpu_fused_moe(out, states, w13, w2, w13_bias, w2_bias, weights, experts, *_):
    gate, up = torch.einsum("th,tkih->tki", states, w13[experts.long()]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up
    each = torch.einsum("tki,tkhi->tkh", inner, w2[experts.long()])
    out.copy_((each * weights[..., None]).sum(1))
