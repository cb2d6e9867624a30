"""A model trains with FSDP2 and feeds two inference replicas, on CPUs.

    torchrun --standalone --nproc-per-node 5 examples/fsdp_to_replicas.py

Processes 0 and 1 train. Processes 2 and 3 are one tensor-parallel replica. Process 4 is a whole
replica that joins late. They share a process group only so that the logits can be compared.
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorway as tw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Each side says which pieces it holds, and the bytes find their own way."
TRAINERS, PARALLEL_REPLICA, LATE_REPLICA = [0, 1], [2, 3], 4
STEPS, JOINS_AT = 3, 2


def load_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def shard_for_training(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def shard_for_serving(model, mesh):
    plan = {
        "self_attn.o_proj": RowwiseParallel(input_layouts=Replicate()),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan, src_data_rank=None)
    return model


def train(client, model, tokens):
    """Train, and after each step yield the logits of the gathered weights, for comparison."""
    optimizer, gathered = torch.optim.SGD(model.parameters(), lr=0.01), load_model()
    policy = client.attach("policy", model)
    for step in range(1, STEPS + 1):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        with policy.write(version=step):
            optimizer.step()
        optimizer.zero_grad()
        if policy.rank == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                gathered.get_parameter(name).copy_(parameter.full_tensor())
            logits = gathered(tokens).logits
        yield logits


def serve(client, name, model, tokens, first_step):
    """Pull each step's weights and yield this replica's logits, or None before it has joined."""
    yield from [None] * (first_step - 1)
    weights = client.attach(name, model)
    for step in range(first_step, STEPS + 1):
        weights.pull("policy", version=step).wait(timeout=300)
        with weights.read(), torch.no_grad():
            logits = model(tokens).logits
        yield logits


def compare(step, logits, before):
    expected = logits[TRAINERS[0]]
    for process in [*PARALLEL_REPLICA, LATE_REPLICA]:
        if logits[process] is not None:
            # Tensor parallelism sums in another order; a whole replica must match to the bit.
            tolerance = 0 if process == LATE_REPLICA else 1e-3
            torch.testing.assert_close(logits[process], expected, atol=tolerance, rtol=0)
            print(f"step {step}: the logits of process {process} equal the trainer's", flush=True)
    assert before is None or (expected - before).abs().max() > 0.1, "the step changed nothing"
    return expected


def main():
    dist.init_process_group("gloo")
    process = dist.get_rank()
    trainers, servers = DeviceMesh("cpu", TRAINERS), DeviceMesh("cpu", PARALLEL_REPLICA)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    with tw.TorchrunCluster(deadline=60), tw.connect() as client:
        if process in TRAINERS:
            steps = train(client, shard_for_training(load_model(), trainers), tokens)
        elif process in PARALLEL_REPLICA:
            steps = serve(client, "replica-0", shard_for_serving(load_model(), servers), tokens, 1)
        else:
            steps = serve(client, "replica-1", load_model(), tokens, JOINS_AT)
        before = None
        for step, own in enumerate(steps, 1):
            logits = [None] * dist.get_world_size()
            dist.all_gather_object(logits, own)
            if process == 0:
                before = compare(step, logits, before)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
