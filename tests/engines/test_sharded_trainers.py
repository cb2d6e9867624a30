"""The real Megatron-core at TP 2, PP 2 and EP 2, and peft under FSDP2, to and from transformers."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_logits_equal_those_of_transformers_after_a_copy(relay_cluster, tmp_path):
    ranks = Path(__file__).with_name("trainer_ranks.py")
    command = [sys.executable, ranks, relay_cluster.socket("trainer"), tmp_path]
    settings = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=os.environ | settings, check=True, timeout=280)
    assert {path.stem for path in tmp_path.glob("*.passed")} == {"qwen2", "qwen3_moe", "peft"}
