"""The vLLM adapter: its receiver always, and a real engine where vLLM is installed."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tensorway as tw
from rigs.manual import blocks
from tensorway.adapters.vllm.receiver import Receiver, RequestedTensor
from tests.torch_side import fake_vllm

needs_vllm = pytest.mark.skipif(
    not importlib.util.find_spec("vllm"), reason="vLLM is not installed"
)


@pytest.fixture
def receivers(relay_cluster, unique):
    made = []

    def make(world_size, timeout=30):
        options = {"socket": relay_cluster.socket("serve"), "device": "cpu", "timeout": timeout}
        for rank in range(world_size):
            names = unique("engine"), unique("policy")
            made.append(Receiver(*names, rank=rank, world_size=world_size, **options))
        return made

    yield make
    for receiver in made:
        receiver.close()


def test_each_rank_receives_only_its_slices(connect, unique, receivers):
    source = {name: torch.zeros(4, 6) for name in ("gate", "up", "tiled")}
    source |= {"odd": torch.zeros(2), "steps": torch.zeros(3, dtype=torch.int64)}
    policy, ranks = connect("trainer").attach(unique("policy"), source), receivers(2)
    assert {name: each.shape for name, each in ranks[0].source_tensors().items()} == {
        name: each.shape for name, each in source.items()
    }
    fused = [torch.zeros(4, 6, dtype=torch.bfloat16) for _ in ranks]
    tiled, steps = torch.zeros(3, 2, 2), torch.zeros(3)

    def receive(rank):
        rows = [(2 * rank, 2 * rank + 2), (0, 6)]
        targets = {
            "gate": [(rows, fused[rank][:2])],
            "up": [(rows, fused[rank][2:].flatten())],
            "tiled": [(rows, tiled.permute(1, 2, 0).transpose(0, 1))] if rank else [],
            "steps": [] if rank else [([(0, 3)], steps)],
            "odd": None,
        }
        wanted = {
            name: RequestedTensor(t.shape, t.dtype, targets[name]) for name, t in source.items()
        }
        return ranks[rank].receive(wanted, version)

    for version in (1, 2):
        with policy.write(version):
            for tensor in source.values():
                tensor.copy_(torch.randint(100, tensor.shape))
        with ThreadPoolExecutor(2) as pool:
            wholes = list(pool.map(receive, range(2)))
        for rank, rows in enumerate((slice(0, 2), slice(2, 4))):
            assert torch.equal(fused[rank], torch.cat([source["gate"][rows], source["up"][rows]]))
            assert wholes[rank].keys() == {"odd"} and torch.equal(
                wholes[rank]["odd"], source["odd"]
            )
        assert torch.equal(tiled.permute(2, 1, 0).reshape(2, 6), source["tiled"][2:])
        assert torch.equal(steps, source["steps"])
        assert ranks[0].received_bytes == 2 * 24 * 2 + 12 * 4 + 2 * 2 * 4 + 3 * 8


def test_an_update_can_follow_one_that_failed(connect, unique, receivers):
    (receiver,), weight = receivers(1, timeout=0.2), torch.zeros(2)
    with pytest.raises(tw.WaitTimeoutError, match="no set named 'policy-"):
        receiver.source_tensors()
    policy = connect("trainer").attach(unique("policy"), {"w": torch.ones(2)})
    wanted = {"w": RequestedTensor((2,), torch.float32, [([(0, 2)], weight)])}
    with pytest.raises(tw.WaitTimeoutError):
        receiver.receive(wanted, 1)
    with policy.write(1):
        receiver._timeout = 30
    receiver.receive(wanted, 1)
    assert weight.all()


def test_the_guide_updates_a_stand_in_engine(connect, relay_cluster, monkeypatch):
    for name, module in fake_vllm.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setenv("TENSORWAY_AGENT", relay_cluster.socket("serve"))
    trained, served = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
    with connect("trainer").attach("policy", trained).write(version=7):
        pass
    (code,) = blocks("docs/vllm.md", "python")
    exec(code, names := {"model": served})
    names["llm"].engine.shutdown()
    torch.testing.assert_close(served.state_dict(), trained.state_dict(), rtol=0, atol=0)


@needs_vllm
@pytest.mark.timeout(900)
def test_a_real_engine_with_more_ranks_than_kv_heads(relay_cluster, tmp_path):
    from transformers import Qwen2Config, Qwen2ForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2}
    config = Qwen2Config(vocab_size=1000, num_attention_heads=4, num_key_value_heads=1, **sizes)
    Qwen2ForCausalLM(config).save_pretrained(tmp_path)
    arguments = relay_cluster.socket("trainer"), tmp_path, 2
    command = [sys.executable, "-m", "tests.torch_side.vllm_on_cpu", *map(str, arguments)]
    subprocess.run(command, check=True, timeout=800, cwd=Path(__file__).parents[2])
