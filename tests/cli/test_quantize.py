"""A job's `quantize`, and the models that it saves."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig

from rigs.quantized import BLOCKS, quantize

SOURCE = {"name": "s", "devices": ["trainer/cpu:0", "trainer/cpu:1", "trainer/cpu:2"]}
SOURCE |= {"load": "llama", "layout": {"*": 0}}
LINEAR = {"*.k_proj.*": "keep", "*_proj.*": "fp8-block"}


@pytest.fixture(scope="module", autouse=True)
def llama(runner):
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    config = LlamaConfig(num_attention_heads=2, attention_bias=True, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(runner.data / "llama")
    return load_file(runner.data / "llama" / "model.safetensors")


def destination(name, quantize, **more):
    devices = ["serve-1/cpu:0", "serve-1/cpu:1"]
    return {"name": name, "devices": devices, "layout": {"*": -1}, "quantize": quantize} | more


def bits(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


def test_each_format_is_saved_under_the_names_that_libraries_read(runner, llama):
    sets = [destination(x, LINEAR | {"*_proj.*": x}, save_model=x) for x in BLOCKS]
    sets[0]["dtype"] = "bfloat16"
    report = runner.submit(SOURCE, *sets, destination("plain", "keep"), flags=["--verify"]).json
    assert (report["state"], report["verified"]) == ("done", True)
    assert runner.run("plan", runner.data / "job.yaml", "--json").json["bytes"] == report["bytes"]
    for format in BLOCKS:
        saved, expected = load_file(runner.data / format / "model.safetensors"), {}
        for name, whole in llama.items():
            if name.endswith("_proj.weight") and "k_proj" not in name:
                scales = name + ("_scale_inv" if "block" in format else "_scale")
                parts = map(np.ndarray.tobytes, quantize(whole.numpy(), format))
                expected |= dict(zip((name, scales), parts, strict=True))
            else:
                expected[name] = bits(whole.bfloat16() if format == "fp8-block" else whole)
        assert {name: bits(tensor) for name, tensor in saved.items()} == expected
        config = json.loads((runner.data / format / "config.json").read_text())
        said = config["quantization_config"]
        kept = said["modules_to_not_convert" if "block" in format else "ignore"]
        assert kept == ["lm_head", "model.embed_tokens", "model.layers.0.self_attn.k_proj"]
    for format in ("fp8-block", "fp8-block-ue8m0"):
        # With no GPU, transformers multiplies the codes by their scales.
        loaded = AutoModelForCausalLM.from_pretrained(runner.data / format).state_dict()
        assert loaded.keys() == llama.keys()
        for name, whole in llama.items():
            torch.testing.assert_close(loaded[name].float(), whole, rtol=0.07, atol=1e-5)


def test_verify_tells_quantising_from_casts(runner):
    job = runner.job(SOURCE, destination("told", LINEAR, dtype={"lm_head.*": "bfloat16"}))
    said = " ".join(runner.run("submit", job, "--verify").out.split())
    assert "after the cast of 1 tensor to bfloat16 and quantising 6 tensors to fp8-block" in said


def test_a_kept_quantised_set_is_a_source_of_its_like(runner, llama):
    assert runner.submit(SOURCE, destination("kept", LINEAR, keep=True)).status == 0
    again = {"name": "again", "devices": ["serve-0/cpu:0", "serve-0/cpu:1"], "layout": {"*": 0}}
    result = runner.submit({"name": "kept"}, again | {"save": "ranks"}, flags=["--verify"])
    runner.run("release", "kept")
    assert result.json["verified"]
    name, (_, second) = "model.layers.0.mlp.up_proj.weight", sorted(runner.data.glob("ranks/rank*"))
    codes, scales = quantize(llama[name].numpy(), "fp8-block")
    assert bits(load_file(second)[name]) == codes[128:].tobytes()
    assert bits(load_file(second)[f"{name}_scale_inv"]) == scales[1:].tobytes()


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"quantize": "fp4"}, "unknown format 'fp4'"),
        ({"quantize": {"*norm*": "mxfp8"}}, "matches only 'model.layers.0.input_layernorm.weight'"),
        ({"quantize": {"*.q_porj.*": "mxfp8"}}, "matches no tensor"),
        ({"quantize": {"*": "mxfp8", "*head*": "keep"}}, 'put this before "*"'),
        (
            {"devices": ["serve-1/cpu:0"] * 3},
            "_proj.weight': its shard [0:256, 0:86] of (256, 256)",
        ),
        ({"quantize": "mxfp8", "save_model": "bad"}, "keep 'model.embed_tokens.weight'"),
        ({"quantize": {"*head*": "mxfp8"} | LINEAR, "save_model": "bad"}, "saved in one format"),
    ],
)
def test_a_bad_rule_is_refused_before_anything_is_loaded(runner, more, words):
    result = runner.submit(SOURCE, destination("d", LINEAR) | more)
    assert result.status == 2 and words in result.json["error"] and "job.yaml" in result.out
    assert runner.sets() == [] and not (runner.data / "bad").exists()
