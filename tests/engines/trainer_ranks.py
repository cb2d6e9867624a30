"""Shards models over four gloo ranks, by Megatron-core and FSDP2, and copies them to transformers.

The oracle is each library's own forward pass: the logits agree only if every head, gate, expert and
layer has reached its place. Each case leaves a file once it has passed.
"""

import contextlib
import datetime
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch.distributed.fsdp import fully_shard

import tensorway as tw
from tensorway.adapters.trainers import checkpoint_names, megatron_as_hf, peft_adapter, peft_merged

VOCABULARY, PADDED, HIDDEN, LAYERS = 37, 48, 32, 4
TOKENS = torch.tensor([[3, 36, 4, 15, 29, 2, 6, 0]])
# For each kind of model: Megatron's options, and those that say the same to transformers.
CASES = {
    "qwen2": ({"add_qkv_bias": True}, {"tie_word_embeddings": True}),
    "qwen3_moe": (
        {"qk_layernorm": True, "num_moe_experts": 4, "moe_ffn_hidden_size": 12},
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    ),
}


def run_megatron_without_a_gpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor: tensor
    moe_utils.te_general_gemm = None  # Without Transformer Engine, Megatron leaves it undefined.
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()


def make_megatron(options, tied):
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=HIDDEN,
        ffn_hidden_size=24,
        num_attention_heads=8,
        num_query_groups=4,
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        expert_model_parallel_size=2 if "num_moe_experts" in options else 1,
        expert_tensor_parallel_size=1,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.2,
        **options,
    )
    layer = get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    return GPTModel(
        config,
        layer,
        PADDED,
        TOKENS.shape[1],
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=tied,
        position_embedding_type="rope",
    ).eval()


def make_transformers(kind, options, seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=24,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=4,
        norm_topk_prob=True,
        **options,
    )
    return nudge(transformers.AutoModelForCausalLM.from_config(config).eval(), seed)


def nudge(model, seed):
    """Norms, biases and adapters start as constants, which would hide a mix-up."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 5
    return model


def forward(model):
    """Runs the two stages in turn. On the second stage, it returns the logits."""
    length = TOKENS.shape[1]
    mask = torch.ones(1, 1, length, length).triu(1).bool()
    if not model.pre_process:
        dist.recv(hidden := torch.empty(length, 1, HIDDEN), dist.get_rank() - 2)
        model.set_input_tensor(hidden)
    output = model(TOKENS, torch.arange(length)[None], mask)
    if not model.post_process:
        dist.send(output.detach().contiguous(), dist.get_rank() + 2)
    return output


@torch.no_grad()
def assert_same_logits(model, other):
    logits = forward(model)
    if model.post_process:
        expected = other(TOKENS).logits
        torch.testing.assert_close(logits[..., :VOCABULARY], expected, atol=1e-4, rtol=1e-4)


def check_megatron(client, kind, ours, theirs):
    rank = dist.get_rank()
    model = make_megatron(ours, theirs.get("tie_word_embeddings", False))
    policy = client.attach(kind, megatron_as_hf(model, VOCABULARY), rank=rank, world_size=4)

    pretrained = make_transformers(kind, theirs, seed=1)
    if rank == 0:
        with client.attach(f"{kind}-pretrained", checkpoint_names(pretrained)).write(1):
            pass
    policy.pull(f"{kind}-pretrained").wait(60)
    assert_same_logits(model, pretrained)

    with policy.write(2), torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.sin() / 4  # Ranks that hold the same values keep doing so.
    engine = make_transformers(kind, theirs, seed=2)
    weights = client.attach(f"{kind}-engine-{rank}", checkpoint_names(engine))
    weights.pull(kind, 2, verify=True).wait(60)
    assert_same_logits(model, engine)
    assert not torch.allclose(engine(TOKENS).logits, pretrained(TOKENS).logits, atol=0.1)
    dist.barrier()


def check_peft_under_fsdp(client):
    def adapted(seed):
        experts = ["experts.gate_up_proj"]
        config = peft.LoraConfig(r=3, target_modules=["v_proj"], target_parameters=experts)
        model = peft.get_peft_model(make_transformers("qwen3_moe", options, 1), config)
        return nudge(model, seed)

    options, rank = CASES["qwen3_moe"][1], dist.get_rank()
    model, unsharded = adapted(seed=5), adapted(seed=5)
    for layer in model.get_base_model().model.layers:
        fully_shard(layer)
    fully_shard(model)
    merged = client.attach("merged", checkpoint_names(model, peft_merged(model)))
    adapter = client.attach("adapter", peft_adapter(model))
    assert (merged.rank, merged.world_size) == (adapter.rank, adapter.world_size) == (rank, 4)
    with merged.write(1), adapter.write(1), torch.no_grad():
        for parameter in (*model.parameters(), *unsharded.parameters()):
            parameter *= 1.5 if parameter.requires_grad else 1
    plain, other = make_transformers("qwen3_moe", options, seed=2), adapted(seed=6)
    client.attach(f"plain-{rank}", checkpoint_names(plain)).pull("merged").wait(60)
    client.attach(f"other-{rank}", peft_adapter(other)).pull("adapter").wait(60)
    for engine in plain, other:
        torch.testing.assert_close(
            engine(TOKENS).logits, unsharded(TOKENS).logits, atol=1e-4, rtol=1e-4
        )
    dist.barrier()


def run_rank(rank, socket, folder):
    run_megatron_without_a_gpu()
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=4, rank=rank)
    parallel_state.initialize_model_parallel(
        2, 2, expert_model_parallel_size=2, expert_tensor_parallel_size=1
    )
    with tw.connect(socket) as client:
        for kind, (ours, theirs) in CASES.items():
            check_megatron(client, kind, ours, theirs)
            Path(folder, f"{kind}.passed").touch()
        check_peft_under_fsdp(client)
        Path(folder, "peft.passed").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    # The ranks are forked, because importing these libraries takes longer than all the checks.
    torch.multiprocessing.start_processes(run_rank, tuple(sys.argv[1:]), 4, start_method="fork")
