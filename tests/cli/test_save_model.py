"""A saved model loads as its source does: in transformers, in peft, and as vLLM picks files."""

import json
import os
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from tensorway.core.tensors.dtypes import DType
from tensorway.formats.checkpoints import model_folder
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.output import OutputFolder
from tensorway.formats.checkpoints.safetensors import TensorEntry

WORDS = torch.tensor([[1, 5, 2]])


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=1, **sizes))


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(WORDS).logits


def vllm_weights(folder):
    """vLLM reads every safetensors file, but if there is an index, only those that it names."""
    files = {file.name for file in folder.glob("*.safetensors")}
    if (index := folder / "model.safetensors.index.json").exists():
        files &= set(json.loads(index.read_text())["weight_map"].values())
    return {name: x for file in files for name, x in load_file(folder / file).items()}


def check_holds(folder, model):
    assert torch.equal(logits(folder), model(WORDS).logits)
    torch.testing.assert_close(vllm_weights(folder), dict(model.state_dict()), rtol=0, atol=0)


def save_model(runner, load, folder, **more):
    source = {"name": "s", "devices": ["trainer/cpu:0"], "load": load}
    destination = {"name": "d", "devices": ["trainer/cpu:1", "trainer/cpu:2"], "layout": {"*": 0}}
    return runner.submit(source, destination | {"save_model": folder} | more)


@pytest.fixture(scope="module")
def adapted(runner):
    """Saves `base`, `adapter`, and `both`. Gives the logits of the base with its adapter."""
    llama(0).save_pretrained(runner.data / "base", max_shard_size="1KB")
    lora = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(runner.data / "base"), lora)
    model.save_pretrained(runner.data / "adapter")
    for part in ("base", "adapter"):
        shutil.copytree(runner.data / part, runner.data / "both", dirs_exist_ok=True)
    assert not torch.allclose(model(WORDS).logits, llama(0)(WORDS).logits)
    return model(WORDS).logits


def test_a_model_and_its_tokenizer_replace_an_earlier_sharded_model(runner):
    source, out = runner.data / "new", runner.data / "over"
    llama(1).save_pretrained(out, max_shard_size="1KB")
    (out / "notes.txt").write_text("mine")
    llama(2).save_pretrained(source)
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    templates = {"default": "plain", "tool_use": "with tools"}
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates).save_pretrained(source)
    (source / "1_Pooling").mkdir()
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_N"}]')
    others = ["tekken.json", "params.json", "1_Pooling/config.json", "bpe.codes"]
    for name in [*others, "modeling_mine.py", "secrets.json", "trainer_state.json"]:
        (source / name).write_text(json.dumps({"name": name}))

    ran = save_model(runner, "new", "over")
    left_out = "save_model does not copy 'modeling_mine.py', 'secrets.json' from new"
    assert (ran.status, ran.json["warnings"]) == (0, [left_out]), ran.err
    check_holds(out, llama(2))
    for name in [*others, "modules.json"]:
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert [file.name for file in out.glob("*.safetensors")] == ["model.safetensors"]
    assert ((out / "notes.txt").exists(), (out / "secrets.json").exists()) == (True, False)
    # This stand-in is not a tokenizer that transformers could read.
    (out / "tekken.json").unlink()
    assert AutoTokenizer.from_pretrained(out).chat_template == templates


def test_an_adapter_beside_the_model(runner, adapted):
    assert save_model(runner, "both", "both-copy").json["warnings"] == []
    torch.testing.assert_close(logits(runner.data / "both-copy"), adapted)
    assert vllm_weights(runner.data / "both-copy").keys() == llama(0).state_dict().keys()

    before = {file: file.read_bytes() for file in (runner.data / "both-copy").iterdir()}
    ran = save_model(runner, "base", "both-copy")
    assert (ran.status, ran.json["runs"]) == (2, [])
    assert "has no 'adapter_config.json', 'adapter_model.safetensors'" in ran.err
    assert {file: file.read_bytes() for file in (runner.data / "both-copy").iterdir()} == before

    ran = save_model(runner, "both/model.safetensors.index.json", "without")
    assert "does not copy 'adapter_config.json', 'adapter_model.safetensors'" in ran.err
    check_holds(runner.data / "without", llama(0))


@pytest.mark.parametrize("load", ["adapter", "both/adapter_model.safetensors"])
def test_an_adapter_alone(runner, adapted, load):
    out = runner.data / f"alone-{len(load)}"
    assert save_model(runner, load, out.name).status == 0
    torch.testing.assert_close(PeftModel.from_pretrained(llama(0), out)(WORDS).logits, adapted)
    torch.testing.assert_close(logits(out), adapted)


def test_a_cast_reaches_every_config_inside_the_config(runner):
    def config(dtype):
        return {
            "dtype": dtype,
            "text_config": {"torch_dtype": dtype, "talker_config": {"dtype": dtype}},
            "vision_config": {"dtype": None},
            "quantization_config": {"dtype": "float32"},
        }

    (source := runner.data / "parts").mkdir()
    save_file({"w": torch.ones(3)}, source / "own.safetensors")
    named = {"transformers_weights": "own.safetensors"}
    (source / "config.json").write_text(json.dumps(config("float32") | named))
    assert save_model(runner, "parts", "half", dtype="bfloat16").status == 0
    assert json.loads((runner.data / "half/config.json").read_text()) == config("bfloat16")


def test_shards_replace_an_earlier_model_only_when_all_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr(model_folder, "SHARD_BYTES", 600)
    data_dir = DataDir(tmp_path)

    def write(seed):
        tensors = llama(seed).state_dict()
        entries = {name: TensorEntry(DType.float32, tuple(x.shape)) for name, x in tensors.items()}
        files = {name: (tmp_path / name).read_bytes() for name in configs} | {"x/config.json": b""}
        output = OutputFolder(".", data_dir)
        output.supersede(model_folder.earlier_weights(".", data_dir, "model", files))
        model_folder.write_model(
            output, "model", entries, lambda name: [tensors[name].numpy()], files, str(seed)
        )
        return output

    configs = ["config.json", "generation_config.json"]
    llama(0).save_pretrained(tmp_path)
    before = sorted(os.listdir(tmp_path))
    write(1).close()
    assert sorted(os.listdir(tmp_path)) == before
    check_holds(tmp_path, llama(0))
    for seed in (2, 3):
        output = write(seed)
        output.commit()
        output.close()
        check_holds(tmp_path, llama(seed))
        shards = [load_file(file) for file in tmp_path.glob("*.safetensors")]
        assert max(sum(x.nbytes for x in shard.values()) for shard in shards) <= 600
        assert sum(map(len, shards)) == len(llama(seed).state_dict())
