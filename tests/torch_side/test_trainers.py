"""The helpers for peft and transformers, against what those libraries compute and save."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tensorway as tw
from rigs.sets import WAIT
from tensorway.adapters.trainers import checkpoint_names, megatron_as_hf, peft_adapter, peft_merged

SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
TOKENS = torch.tensor([[3, 1, 4, 15, 9, 2, 6]])
LINEAR = ["q_proj", "v_proj", "down_proj"]
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, lora_alpha=3, target_modules=LINEAR),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=LINEAR, use_dora=True),
    "embeddings": lambda: peft.LoraConfig(
        r=2, target_modules=["embed_tokens"], modules_to_save=["lm_head"]
    ),
    "tokens": lambda: peft.LoraConfig(r=2, target_modules=LINEAR, trainable_token_indices=[1, 4]),
    "ia3": lambda: peft.IA3Config(target_modules=LINEAR, feedforward_modules=["down_proj"]),
}


def make_model(kind="llama", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **EXPERTS.get(kind, {}))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += torch.randn_like(parameter) / 10


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in actual if not torch.equal(actual[name], expected[name])] == []


@pytest.fixture
def attach(connect, unique):
    client = connect("serve")
    return lambda name, tensors, **options: client.attach(unique(name), tensors, **options)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_merged_model_equals_pefts_merge_and_the_trainer_is_unchanged(attach, kind):
    model, engine = peft.get_peft_model(make_model(), ADAPTERS[kind]()), make_model(seed=1)
    options = {"snapshots": 2} if kind == "dora" else {}
    policy, weights = attach("policy", peft_merged(model), **options), attach("engine", engine)
    for version in 1, 2:
        with policy.write(version):
            train(model)
            before = copy.deepcopy(model)
        weights.pull(policy.name, version).wait(WAIT)
        assert_equal(model.state_dict(), before.state_dict())
        torch.testing.assert_close(engine(TOKENS).logits, model(TOKENS).logits)
        assert_equal(engine.state_dict(), before.merge_and_unload().state_dict())


def test_merging_follows_the_active_adapter_and_never_merges_twice():
    model = peft.get_peft_model(make_model(), ADAPTERS["lora"]())
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["o_proj"]))
    model.set_adapter("other")
    train(model)
    merged, expected = peft_merged(model), copy.deepcopy(model).merge_and_unload().state_dict()
    assert_equal(merged(), expected)
    with model.disable_adapter():
        assert_equal(merged(), make_model().state_dict())
    model.merge_adapter()
    assert_equal(merged(), expected)


def test_a_merged_model_is_refused_as_a_destination(attach):
    merged = attach("merged", peft_merged(peft.get_peft_model(make_model(), ADAPTERS["lora"]())))
    with pytest.raises(tw.InputError, match=r"down_proj\.weight.* would be lost"):
        merged.pull("policy")


@pytest.mark.parametrize("kind", ["dora", "embeddings"])
def test_an_adapter_alone_is_what_peft_saves_and_fills_another(attach, tmp_path, kind):
    model, engine = (peft.get_peft_model(make_model(), ADAPTERS[kind](), "ours") for _ in range(2))
    policy = attach("policy", peft_adapter(model))
    with policy.write(1):
        train(model)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_equal(peft_adapter(model)(), load_file(tmp_path / "ours/adapter_model.safetensors"))
    attach("engine", peft_adapter(engine, "ours")).pull(policy.name).wait(WAIT)
    assert_equal(engine.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", EXPERTS)
def test_fused_experts_go_to_and_come_from_the_checkpoints_names(attach, tmp_path, kind):
    model, engine = make_model(kind), make_model(kind, seed=1)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert any(".experts.2." in name for name in saved.keys() - model.state_dict().keys())
    received = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    policy, files = attach("policy", checkpoint_names(model)), attach("files", received)
    with policy.write(1):
        pass
    files.pull(policy.name).wait(WAIT)
    assert_equal(received, saved)
    attach("engine", checkpoint_names(engine)).pull(files.name).wait(WAIT)
    assert_equal(engine.state_dict(), model.state_dict())


@pytest.mark.parametrize("snapshots", [0, 2])
def test_the_views_of_experts_follow_replaced_and_offloaded_memory(attach, snapshots):
    model, engine = make_model("mixtral"), make_model("mixtral", seed=1)
    policy = attach("policy", checkpoint_names(model), snapshots=snapshots)
    weights = attach("engine", checkpoint_names(engine))
    trained, served = (each.model.layers[1].mlp.experts.gate_up_proj for each in (model, engine))
    for version in range(5):
        if version == 2:
            trained.data, served.data = trained.data + 1, served.data + 2
        elif version == 3:
            policy.suspend()
            saved = trained.detach().clone()
            trained.untyped_storage().resize_(0)
            trained.data = saved
            policy.resume()
        with policy.write(version):
            train(model)
        weights.pull(policy.name, version).wait(WAIT)
        assert_equal(engine.state_dict(), model.state_dict())


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_sharded_experts_are_cut_where_they_lie(attach, tmp_path, dim):
    model = make_model("mixtral")
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    for rank in range(3):
        shards = {}
        for name, whole in model.state_dict().items():
            along = min(dim, whole.ndim - 1)
            parts = whole.tensor_split(3, along)
            offset = [0] * whole.ndim
            offset[along] = sum(part.shape[along] for part in parts[:rank])
            shards[name] = tw.Shard(parts[rank].clone(), whole.shape, offset)
        policy = attach("policy", checkpoint_names(model, shards), rank=rank, world_size=3)
        with policy.write(1):
            pass
    received = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    attach("files", received).pull(policy.name).wait(WAIT)
    assert_equal(received, saved)


def test_adapters_on_fused_experts_are_merged_and_then_named_for_each_expert(tmp_path):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets)
    model = peft.get_peft_model(make_model("qwen3_moe"), config)
    read = checkpoint_names(model, peft_merged(model))
    train(model)
    found = {
        name: each[0].data if isinstance(each, list) else each for name, each in read().items()
    }
    model.merge_and_unload().save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert_equal(found, saved)


def test_a_peft_model_attached_as_it_is_gets_an_error_with_its_nearest_names(attach):
    policy = attach("policy", peft.get_peft_model(make_model(), ADAPTERS["lora"]()))
    with policy.write(1):
        pass
    pull = attach("engine", make_model()).pull(policy.name, tensors="*.1.self_attn.q_proj.weight")
    nearest = "'base_model.model.model.layers.1.self_attn.q_proj.base_layer.weight' for 'model"
    with pytest.raises(tw.InputError, match=nearest):
        pull.wait(WAIT)


def test_what_the_helpers_cannot_describe_is_refused():
    for helper in peft_merged, peft_adapter, checkpoint_names, megatron_as_hf:
        with pytest.raises(tw.InputError, match="a Linear is not a"):
            helper(torch.nn.Linear(1, 1))
    model = make_model("mixtral")
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    with pytest.raises(tw.InputError, match="only from a plain torch tensor"):
        checkpoint_names(model, arrays)()
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(tw.InputError, match="no layers to merge"):
        peft_merged(peft.get_peft_model(make_model(), prompt))
    model = peft.get_peft_model(make_model(), ADAPTERS["lora"]())
    with pytest.raises(tw.InputError, match="no adapter 'other', only 'default'"):
        peft_adapter(model, "other")
    model.base_model.model.model.layers[0].mlp.down_proj.base_layer.to(torch.float8_e4m3fn)
    with pytest.raises(tw.InputError, match=r"layers\.0\.mlp\.down_proj' is quantised"):
        peft_merged(model)()
