"""Real torchrun jobs. Starting one is slow, so each runs many checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def torchrun(processes, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--nproc-per-node={processes}", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **output) as job:
        try:
            return job.communicate(timeout=540)[0], job.returncode
        finally:
            job.terminate()  # torchrun then ends its ranks, which a kill would leave behind


@pytest.mark.timeout(600)
def test_four_ranks(relay_cluster, unique, tmp_path):
    arguments = relay_cluster.socket("trainer"), unique("job"), tmp_path
    output, status = torchrun(4, "-m", "tests.torch_side.ranks", *arguments)
    assert status == 0, output
    # Imported here, because it loads all of torch.distributed.
    from tests.torch_side.ranks import CHECKS

    assert {path.name for path in tmp_path.iterdir()} == {check.__name__ for check in CHECKS}


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this FSDP2 needs GPUs")
@pytest.mark.timeout(600)
def test_the_example_feeds_two_replicas():
    output, status = torchrun(5, "examples/fsdp_to_replicas.py")
    assert status == 0, output
    equal = {
        (step, process)
        for step in (1, 2, 3)
        for process in (2, 3, 4)
        if f"step {step}: the logits of process {process} equal the trainer's" in output
    }
    assert equal == {(1, 2), (1, 3), (2, 2), (2, 3), (2, 4), (3, 2), (3, 3), (3, 4)}
