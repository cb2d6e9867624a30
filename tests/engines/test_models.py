"""Models with unusual loaders. What Tensorway loads must equal what vLLM loads from files."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tensorway as tw
from rigs.engines import models


def whisper():
    """Its loader makes up zeros for the keys' part of a fused bias."""
    sizes = {"d_model": 64, "vocab_size": 259, "pad_token_id": 0, "max_target_positions": 256}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))


def mamba():
    """Its loader computes `A` from `A_log`, so that tensor must arrive whole."""
    sizes = {"hidden_size": 32, "num_heads": 2, "head_dim": 32, "n_groups": 1}
    return models.build(transformers.Mamba2Config(vocab_size=259, num_hidden_layers=2, **sizes))


def gpt2():
    """Its loader transposes, and its head is tied."""
    sizes = {"vocab_size": 259, "n_embd": 64, "n_layer": 1, "n_head": 2}
    return models.build(transformers.GPT2Config(activation_function="relu", **sizes))


# For each model: a tensor to leave out, and the parameter that must then be named.
CASES = {
    whisper: ("model.encoder.layers.0.self_attn.q_proj.bias", "0.self_attn.qkv_proj.bias'"),
    mamba: ("backbone.layers.1.mixer.D", "of 'backbone.layers.1.mixer.D'$"),
    gpt2: ("transformer.h.0.mlp.c_fc.weight", "of 'transformer.h.0.mlp.c_fc.weight'$"),
}


def load_each_model(folder, socket):
    from vllm import EngineArgs, distributed
    from vllm.config import LoadConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    from rigs.engines.cpu import OPTIONS

    def load(path, **extra):
        options = OPTIONS | {"skip_tokenizer_init": True, "max_num_batched_tokens": 2048}
        config = EngineArgs(str(path), **options).create_engine_config()
        how = LoadConfig("tensorway", model_loader_extra_config=extra) if extra else None
        with set_current_vllm_config(config):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
                distributed.initialize_model_parallel()
            return dict(get_model(vllm_config=config, load_config=how).named_parameters())

    client = tw.connect(socket)
    for make, (left_out, named) in CASES.items():
        models.randomise(model := make(), 0)
        model.save_pretrained(path := folder / make.__name__)
        transformers.WhisperFeatureExtractor().save_pretrained(path)
        tensors = load_file(path / "model.safetensors")
        with client.attach("complete", tensors) as source:
            with source.write(1):
                pass
            loaded = load(path, source="complete", socket=socket)
        torch.testing.assert_close(loaded, load(path), rtol=0, atol=0)
        del tensors[left_out]
        with client.attach("partial", tensors) as source:
            with source.write(1):
                pass
            with pytest.raises(tw.InputError, match=f"partial lacks all or part .*{named}"):
                load(path, source="partial", socket=socket)
    with pytest.raises(tw.InputError, match=r"needs a 'source'.* it got 'sorce'"):
        load(path, sorce="complete")
    with pytest.raises(tw.WaitTimeoutError, match="no set named 'absent'"):
        load(path, source="absent", socket=socket, timeout=0.1)


def test_each_loads_as_from_its_files_and_is_refused_if_incomplete(
    start_program, relay_cluster, tmp_path
):
    start_program(load_each_model, tmp_path, relay_cluster.socket("serve")).wait()
