"""A torchrun job of three ranks. Rank 0 holds the weights, and the others pull some columns.

The first argument says how the job ends. Any others are code from a guide, which runs first and
starts a cluster of its own.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

import tensorway as tw

ending, *guide = sys.argv[1:]
for code in guide:
    exec(code, names := {})
    os.write(1, f"the guide's client was on {names['client'].node}\n".encode())
    assert "TENSORWAY_AGENT" not in os.environ
rank = int(os.environ["RANK"])
if ending == "hang":
    # This is the effect of `torchrun --numa-binding`, which itself needs GPUs.
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cpus[rank % len(cpus)]])
cluster = tw.TorchrunCluster(timeout=120)
dist.init_process_group("gloo")
whole = torch.arange(35.0).reshape(5, 7)
client = tw.connect()
if rank == 0:
    weights = whole.clone()
    with client.attach("policy", {"w": weights}).write(version=1):
        weights *= 2
else:
    columns = torch.zeros(5, 3)
    shard = tw.Shard(columns, shape=(5, 7), offset=(0, rank))
    client.attach(f"rollout-{rank}", {"w": shard}).pull("policy", version=1).wait(timeout=60)
    assert torch.equal(columns, whole[:, rank : rank + 3] * 2)
dist.barrier()
dist.destroy_process_group()
os.write(1, f"rank {rank} is on {client.node}\n".encode())
if ending == "hang":
    time.sleep(300)
if rank == 2:
    # The ranks that own the daemons have finished their scripts by now.
    time.sleep(1)
    client.attach("last", {"w": torch.ones(2)}).close()
    os.write(1, b"the daemons waited\n")
