"""Codes and scales against vLLM's own functions, and a real fp8 engine that a trainer updates."""

import copy
import json
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import tensorway as tw
from rigs.commands import JobRunner
from rigs.engines import models
from rigs.engines.models import PROMPT, mismatch
from rigs.quantized import BLOCKS, quantize, varied
from tensorway.adapters.vllm import Updater


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    data = tmp_path_factory.mktemp("quantized")
    (data / "cluster.yaml").write_text("nodes: {only: {devices: [cpu:0]}}")
    with tw.LocalCluster(data / "cluster.yaml", data_dir=data) as cluster:
        yield JobRunner(cluster, data)


def by_vllm(whole, format):
    from vllm.model_executor.layers.quantization.online import fp8
    from vllm.model_executor.layers.quantization.utils.mxfp8_utils import _mxfp8_e4m3_quantize_torch
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    if format == "mxfp8":
        return _mxfp8_e4m3_quantize_torch(whole)
    if format == "fp8-channel":
        scales = fp8._fp8_channel_scale(fp8.weight_amax(whole, dim=-1, keepdim=True))
        return fp8._fp8_quant_per_channel(whole, scales), scales
    if format == "int8-channel":
        return int8_by_vllm(whole.float())
    return per_block_cast_to_fp8(whole, [128, 128], use_ue8m0=format.endswith("ue8m0"))


def int8_by_vllm(whole):
    """vLLM has this arithmetic only in a method that quantises a layer of experts."""
    from vllm.model_executor.layers.quantization.online.int8 import Int8OnlineMoEMethod

    layer = torch.nn.Module()
    layer.num_experts = layer.local_num_experts = 1
    layer.w13_weight, layer.w2_weight = (
        torch.nn.Parameter(whole[None].clone(), requires_grad=False) for _ in range(2)
    )
    method = SimpleNamespace(moe=SimpleNamespace(tp_size=1))
    Int8OnlineMoEMethod._quantize_weights(method, layer)
    return layer.w13_weight[0], layer.w13_scale[0, :, None]


def bits(tensor):
    return tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()


def compare_formats(socket):
    values = varied(0, (700, 1056), "float32")
    values[5] *= 1e-9  # so small that each format's least scale applies
    values[512:640, :128] *= 1e-9
    whole = torch.from_numpy(values)
    with tw.connect(socket) as client:
        for rank, rows in enumerate(whole.chunk(3)):
            left, right = rows[:, :50], rows[:, 50:]
            shards = [
                tw.Shard(x, whole.shape, (rank * 234, at)) for x, at in ((left, 0), (right, 50))
            ]
            with client.attach("masters", {"w": shards}, rank=rank, world_size=3).write(1):
                pass
        for format in BLOCKS:
            expected = by_vllm(whole.bfloat16(), format)
            held = [torch.empty_like(part.detach()) for part in expected]
            client.attach(format, {"w": tw.Quantized(*held, format)}).pull("masters").wait(60)
            assert [*map(bits, held)] == [*map(bits, expected)], format
            assert [part.tobytes() for part in quantize(values, format)] == [*map(bits, expected)]


def test_every_format_has_the_bits_of_vllms_own_function(start_program, runner):
    start_program(compare_formats, runner.cluster.socket("only")).wait()


def trainer(seed):
    model = models.dense(hidden_size=256, intermediate_size=256, num_attention_heads=2)
    models.randomise(model, seed)
    return model.bfloat16()


def as_served(model, format):
    """The model in float32, with what vLLM's function makes of each linear layer's weight."""
    from rigs.engines.quantized import restored

    served = copy.deepcopy(model).float()
    for name, weight in model.named_parameters():
        if re.search(r"_proj\.weight$", name):
            served.get_parameter(name).data = restored(*by_vllm(weight.detach(), format))
    # Casting the model has rounded these too.
    served.model.rotary_emb = type(served.model.rotary_emb)(served.config)
    return served


def save_quantized(runner, format):
    trainer(0).save_pretrained(runner.data / "bfloat16")
    models.save_without_weights(trainer(0), runner.data / "bfloat16")
    source = {"name": "s", "devices": ["only/cpu:0"], "load": "bfloat16"}
    destination = {"name": "d", "devices": ["only/cpu:0"], "save_model": format}
    done = runner.submit(source, destination | {"quantize": {"*_proj.weight": format}})
    assert done.status == 0, done
    return runner.data / format


def update_fp8_engine(folder):
    import vllm

    import rigs.engines.quantized  # noqa: F401
    from rigs.engines.cpu import OPTIONS

    def distance(model):
        greedy = vllm.SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
        (answer,) = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)[0].outputs
        chosen = zip(answer.token_ids, answer.logprobs, strict=True)
        return mismatch(model, PROMPT, ([*answer.token_ids], [x[t].logprob for t, x in chosen]))

    backend = {"weight_transfer_config": {"backend": "tensorway"}}
    llm = vllm.LLM(str(folder), **OPTIONS, tensor_parallel_size=2, **backend)
    model = trainer(0)
    assert (found := distance(as_served(model, "fp8-block"))) < 1e-3, found
    with tw.connect() as client:
        policy = client.attach("policy", model)
        for version, prefetch in enumerate((False, True, True), 1):
            with policy.write(version):
                models.randomise(model, version)
            results = Updater(client, "policy", llm, prefetch=prefetch).update(version)
            assert results["policy-vllm-0"].version == version, results
            assert (found := distance(as_served(model, "fp8-block"))) < 1e-3, found
            # The test can tell these scales from those of the nearest format.
            assert (found := distance(as_served(model, "fp8-block-ue8m0"))) > 1e-2, found
    llm.llm_engine.engine_core.shutdown()


def test_an_engine_from_a_saved_fp8_model_takes_a_bfloat16_trainers_updates(start_program, runner):
    folder = save_quantized(runner, "fp8-block")
    env = {"TENSORWAY_AGENT": runner.cluster.socket("only")}
    start_program(update_fp8_engine, folder, env=env).wait()


def open_saved(folders):
    from vllm.model_executor.layers.quantization import get_quantization_config

    for format, folder in folders.items():
        loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        said = json.loads((folder / "config.json").read_text())["quantization_config"]
        get_quantization_config(said["quant_method"]).from_config(said)
        ours, exact = (
            x(torch.tensor([PROMPT])).logits.float().flatten() for x in (loaded, trainer(0))
        )
        assert (found := torch.cosine_similarity(ours, exact, 0)) > 0.97, (format, found)


def test_transformers_runs_a_saved_model_of_each_format_and_vllm_reads_its_config(
    start_program, runner
):
    start_program(open_saved, {format: save_quantized(runner, format) for format in BLOCKS}).wait()
