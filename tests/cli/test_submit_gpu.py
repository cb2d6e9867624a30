"""On this machine's GPUs if it has any, and otherwise on the stand-in driver."""

import torch
from safetensors.torch import load_file, save_file

from rigs.commands import JobRunner
from rigs.gpu.machines import best_machine
from rigs.quantized import quantize
from tensorway.launch.local import LocalCluster


def test_a_job_loads_and_saves_gpu_memory(tmp_path):
    tensors = {"w": torch.randn(9, 5), "scale": torch.tensor(3), "none": torch.zeros(4, 0)}
    tensors["q"] = torch.randn(5, 40)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "cluster.yaml").write_text("nodes: {a: {devices: [cuda:0, cpu:0]}}")
    env = best_machine(gpus=1).environment
    source = {"name": "s", "devices": ["a/cuda:0", "a/cpu:0"], "load": ".", "layout": {"*": 0}}
    destination = source | {"name": "d", "layout": {"*": 1}, "dtype": "bfloat16"}
    del destination["load"]
    with LocalCluster(tmp_path / "cluster.yaml", data_dir=tmp_path, env=env) as cluster:
        saved = destination | {"save": "ranks", "save_model": "whole"}
        by_row = {"name": "q", "quantize": {"q": "int8-channel"}, "save": "codes"}
        both = saved, destination | by_row
        ran = JobRunner(cluster, tmp_path).submit(
            source | {"layout": {"q": 1, "*": 0}}, *both, flags=["--verify"]
        )
    assert ran.status == 0, ran.err
    expected = {n: t.bfloat16() if t.is_floating_point() else t for n, t in tensors.items()}
    assert torch.equal(load_file(tmp_path / "ranks/rank-0.safetensors")["w"], expected["w"][:, :3])
    codes, scales = quantize(tensors["q"].numpy(), "int8-channel")
    on_gpu = load_file(tmp_path / "codes/rank-0.safetensors")
    assert (on_gpu["q"].tolist(), on_gpu["q_scale"].tolist()) == (
        codes[:, :20].tolist(),
        scales.tolist(),
    )
    whole = load_file(tmp_path / "whole/model.safetensors")
    torch.testing.assert_close(whole, expected, rtol=0, atol=0)
