"""Runs the GPU benchmark at a toy size, so that it is known to work before there is a GPU."""

import math
import sys

from benchmarks import gpu
from rigs.gpu.machines import on_doubles
from rigs.gpu.remote import Remote


def test_with_no_gpu_it_says_that_it_skipped(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu.main() == []
    assert "Skipped" in capsys.readouterr().out


def run_at_a_toy_size():
    sys.modules["torch"] = None  # it takes seconds to import, and cannot use the doubles
    return gpu.main(gpu.Sizes(2, 64, 96, 128, (2, 2, 2, 8), 1 << 20, 1))


def test_it_runs_on_the_doubles_at_a_toy_size():
    with Remote(on_doubles(gpus=1).environment) as process:
        *speeds, memory = process.call(run_at_a_toy_size)
    assert len(speeds) == 5 and all(0 < each.value < math.inf for each in speeds)
    assert memory.met
