"""Checks that run on four gloo ranks under torchrun. Each leaves a file once it has passed."""

import contextlib
import datetime
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensorway as tw
from tensorway.adapters import fused, stacked

CHECKS = []
# An older FSDP2, which assumes CUDA, also upsets autograd when it gathers for the backward pass.
FSDP_KNOWS_CPUS = hasattr(torch.cpu.Stream, "record_event")
NO_SCATTER = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}
BEFORE_2_10 = torch.__version__ < "2.10"


def check(function):
    CHECKS.append(function)
    return function


class Job:
    def __init__(self, socket, prefix):
        self.client, self.prefix, self.rank = tw.connect(socket), prefix, dist.get_rank()
        self.line = init_device_mesh("cpu", (4,))
        self.grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def attach(self, name, tensors, **options):
        return self.client.attach(f"{self.prefix}-{name}", tensors, **options)

    def publish(self, name, tensors, **options):
        handle = self.attach(name, tensors, **options)
        with handle.write(1):
            return handle

    def gather(self, source, like, version):
        """Copy all of `source` into a set that only this process holds, and return it."""
        wholes = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in like.items()}
        with self.attach(f"gathered{self.rank}", wholes) as replica:
            replica.pull(source.name, version).wait(60)
        dist.barrier()
        return wholes

    def sharded(self, layout, seed=0):
        model = make_model(seed)
        if "tp" in layout:
            plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
            parallelize_module(model, self.grid["tp"] if "fsdp" in layout else self.line, plan)
        if layout != "tp":
            mesh = {"fsdp": self.line, "hsdp": self.grid, "fsdp over tp": self.grid["dp"]}[layout]
            fully_shard(model[1], mesh=mesh, reshard_after_forward=FSDP_KNOWS_CPUS)
            fully_shard(model, mesh=mesh)
        return model


def make_model(seed):
    """Its sizes give uneven and empty shards, and its first and last weights are tied."""
    torch.manual_seed(seed)
    layers = nn.Embedding(5, 3), nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 3), nn.Linear(3, 5)
    layers[-1].weight = layers[0].weight
    return nn.Sequential(*layers)


def whole(model):
    state = model.state_dict()
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in state.items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def train(model, write, steps):
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 0.05, foreach=False), torch.arange(5)
    for step in steps:
        loss = nn.functional.cross_entropy(model(tokens) + 0, tokens.roll(1))
        loss.backward()
        with write(step):
            optimizer.step()
        optimizer.zero_grad()
        yield step, loss.item()


def check_training(job, layout):
    model, losses = job.sharded(layout), []
    parameters, policy = list(model.parameters()), job.attach("policy", model)
    assert (policy.rank, policy.world_size) == (job.rank, 4)
    for step, loss in train(model, policy.write, range(3)):
        losses.append((step, loss))
        assert_equal(job.gather(policy, model.state_dict(), step), whole(model))
    assert losses == list(train(job.sharded(layout), contextlib.nullcontext, range(3)))
    assert losses[-1][1] < losses[0][1]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model[0].weight is model[-1].weight


@check
def fsdp_trains_as_it_does_alone(job):
    check_training(job, "fsdp")


@check
def hsdp_trains_as_it_does_alone(job):
    check_training(job, "hsdp")


@check
def tp_trains_as_it_does_alone(job):
    check_training(job, "tp")


@check
def fsdp_over_tp_trains_as_it_does_alone(job):
    check_training(job, "fsdp over tp")


@check
def every_placement_there_and_back(job):
    tall = init_device_mesh("cpu", (4, 1))
    strided = _StridedShard(0, split_factor=2)
    placements = [
        (job.line, [Shard(0)]),
        (job.line, [Shard(1)]),
        (job.line, [Replicate()]),
        (job.line, [strided]),
        (job.line, [_StridedShard(1, split_factor=3)]),
        (job.grid, [Shard(0), Shard(0)]),
        (job.grid, [Shard(1), Shard(0)]),
        (job.grid, [strided, Shard(0)]),
        (job.grid, [strided, _StridedShard(1, split_factor=2)]),
        (job.grid, [Replicate(), strided]),
        (tall, [Shard(0), Shard(0)]),
        (DeviceMesh("cpu", [1, 3]), [Shard(0)]),
    ]
    wholes, spread = {}, {}
    for shape in [(16, 12), (6, 1), (13, 7), (1, 2)]:
        for number, (mesh, placed) in enumerate(placements):
            is_strided = any(isinstance(each, _StridedShard) for each in placed)
            if is_strided and shape != (16, 12) and BEFORE_2_10:
                continue
            name = f"{number} {placed} {shape}"
            wholes[name] = torch.arange(1.0, 1 + shape[0] * shape[1]).view(shape)
            spread[name] = distribute_tensor(wholes[name].clone(), mesh, placed, **NO_SCATTER)
    assert_equal(job.gather(job.publish("spread", spread), wholes, 1), wholes)
    expected = {name: tensor.to_local() * 2 for name, tensor in spread.items()}
    doubled = job.publish(
        "doubled", {n: t * 2 for n, t in wholes.items()}, rank=job.rank, world_size=4
    )
    job.attach("back", spread).pull(doubled.name).wait(60)
    assert_equal({name: tensor.to_local() for name, tensor in spread.items()}, expected)


@check
def uneven_fsdp_over_tp(job):
    for rows in (1, 3, 7) if torch.__version__ >= "2.8" else (4,):  # or torch refuses
        torch.manual_seed(0)
        layer = nn.Linear(2, rows)
        expected = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        parallelize_module(layer, job.grid["tp"], ColwiseParallel())
        source = job.publish(f"rows{rows}", fully_shard(layer, mesh=job.grid["dp"]))
        assert_equal(job.gather(source, expected, 1), expected)


@check
def ranks_come_from_the_meshes(job):
    tensor = torch.arange(8.0)
    on = {axis: distribute_tensor(tensor, job.grid[axis], [Shard(0)]) for axis in ("dp", "tp")}
    row = job.attach(f"row{job.rank // 2}", {"tp": on["tp"]})
    assert (row.rank, row.world_size) == (job.rank % 2, 2)
    both = job.publish("both", on)
    assert (both.rank, both.world_size) == (job.rank, 4)
    assert_equal(job.gather(both, on, 1), {"dp": tensor, "tp": tensor})


@check
def partial_is_refused_by_name(job):
    tensor = DTensor.from_local(torch.ones(2), job.grid, [Replicate(), Partial()])
    with pytest.raises(tw.InputError, match=f"'sum' of rank {job.rank} .* axis 1 is Partial"):
        job.attach("partial", {"sum": tensor})


@check
def helpers_take_dtensors(job):
    experts = torch.arange(24.0).view(3, 4, 2)
    parts = stacked(distribute_tensor(experts, job.grid, [Shard(0), Shard(1)]), ["a", "b", "c"])
    parts |= fused(parts.pop("c"), {"gate": 1, "up": 3})
    expected = {"a": experts[0], "b": experts[1], "gate": experts[2, :1], "up": experts[2, 1:]}
    source = job.publish("experts", parts, rank=job.rank, world_size=4)
    assert_equal(job.gather(source, expected, 1), expected)


@check
def a_gathered_fsdp_root_sees_each_new_version(job):
    tokens = torch.arange(5)
    for way, given in enumerate([lambda m: m, lambda m: m.state_dict()]):
        trained, model = make_model(1), job.sharded("fsdp")
        if BEFORE_2_10:
            with torch.no_grad():
                model(tokens)
        source = job.attach(f"source{way}", trained, rank=job.rank, world_size=4)
        replica = job.attach(f"replica{way}", given(model))
        for version in range(4):
            pull = replica.pull(source.name, version) if version % 2 else None
            with torch.no_grad():
                model(tokens)  # the pull, if any, is still waiting for its version
                dist.barrier()
                with source.write(version):
                    trained[0].weight += 1
                if pull is None and job.rank == 0:
                    job.client.copy(source, replica, version).wait(60)
                dist.barrier()
                with replica.read(60) as held:
                    assert held == version
                    torch.testing.assert_close(model(tokens), trained(tokens))


@check
def an_old_torchs_pitfalls_are_named(job):
    model = job.sharded("fsdp")
    for given in (model, model.state_dict()):
        with warnings.catch_warnings(record=True, action="always") as heard:
            job.attach(f"early{given is model}", given).close()
        warned = any("first forward" in str(each.message) for each in heard)
        # Rank 2 holds one row where the others hold two, so only its shard is padded and moves.
        assert warned == (BEFORE_2_10 and given is not model and job.rank == 2)
    if BEFORE_2_10:
        placed = [_StridedShard(0, split_factor=2)]
        uneven = DTensor.from_local(torch.ones(2), job.line, placed, shape=(7,), stride=(1,))
        with pytest.raises(tw.InputError, match="uneven strided shard"):
            job.attach("uneven", {"w": uneven})


@check
def fsdp_offloads_and_trains_on(job):
    model = job.sharded("fsdp")
    policy, losses = job.attach("policy", model), []
    for step, loss in train(model, policy.write, range(3)):
        losses.append((step, loss))
        policy.suspend()
        for parameter in model.parameters():
            storage = parameter._local_tensor.untyped_storage()
            saved = storage.clone()
            storage.resize_(0)
            storage.resize_(saved.nbytes())
            storage.copy_(saved)
        policy.resume()
        assert_equal(job.gather(policy, model.state_dict(), step), whole(model))
    assert losses == list(train(job.sharded("fsdp"), contextlib.nullcontext, range(3)))


@check
def collectives_inside_write_and_read_never_hang(job):
    """Two ranks write and two read, while copies are always pending against both."""
    writes, pair = job.rank < 2, job.grid["tp"]
    tensor = distribute_tensor(torch.zeros(512, 512), pair, [Shard(0 if writes else 1)])
    handle, pending = job.attach("policy" if writes else "replica", {"w": tensor}), []
    names = f"{job.prefix}-policy", f"{job.prefix}-replica"
    if not writes:
        handle.pull(names[0], min_version=0).wait(60)
    for version in range(40):
        pending.append(job.client.copy(*names))
        with handle.write(version, 60) if writes else handle.read(60) as held:
            dist.all_reduce(torch.ones(1), group=pair.get_group())
            if writes:
                tensor.to_local().fill_(version)
            else:
                assert tensor.full_tensor().unique().tolist() == [held]
            dist.barrier(pair.get_group())
    for transfer in pending:
        transfer.wait(60)
    dist.barrier()
    if not writes:
        handle.pull(names[0], 39).wait(60)
        assert tensor.full_tensor().unique().tolist() == [39]


def let_fsdp_run_on_cpus():
    """An old FSDP2 expects CUDA's streams, and an average, which gloo lacks."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None
    _fsdp_collectives._get_gradient_divide_factors = lambda group, *_: (1, group.size())


def main(socket, prefix, passed):
    if not FSDP_KNOWS_CPUS:
        let_fsdp_run_on_cpus()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    job = Job(socket, prefix)
    for function in CHECKS:
        job.prefix = f"{prefix}-{function.__name__}"
        function(job)
        dist.barrier()
        Path(passed, function.__name__).touch()
    job.client.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
