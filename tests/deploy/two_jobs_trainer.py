"""One rank of the trainer of docs/two-jobs.md. The argument is the page's code.

Each line of input is a step to take. Its weights are then `RAMP * step + RUN`, where RUN comes from
the environment.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

rank, ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
dist.init_process_group("gloo", rank=rank, world_size=ranks)
ramp = torch.arange(24.0).reshape(6, 4).chunk(ranks)[rank]
local = torch.zeros_like(ramp)


def steps():
    print("ready", flush=True)
    for line in sys.stdin:
        yield int(line)
        print("ready", flush=True)


def train(step):
    local.copy_(ramp * step + int(os.environ["RUN"]))


model = {"w": DTensor.from_local(local, init_device_mesh("cpu", (ranks,)), [Shard(0)])}
exec(sys.argv[1], {"model": model, "steps": steps(), "train": train})
dist.destroy_process_group()
