"""Measures loading: what a store serves to eight nodes, and the time and memory of a reshard.

Four torch processes save a real model as a distributed checkpoint, by rows. Two ranks then load it
by columns, from the page cache, with Tensorway and with `torch.distributed.checkpoint.load`. Both
start from running processes, read the metadata, and fill memory that has not been touched.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from safetensors import deserialize

import tensorway as tw
from benchmarks.support.report import Result
from benchmarks.support.resharding import Weights, chunk_slices
from benchmarks.support.timing import Timer, best_of
from benchmarks.support.weights import load_weights
from rigs.commands import JobRunner
from rigs.stores import Store
from tensorway.cli.jobs.agent_calls import JobCalls, parts_by_node
from tensorway.cli.jobs.problem import plan_on_cluster
from tensorway.client.control import CoordinatorSession
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.formats.config.job import load_job
from tensorway.protos import jobs_pb2 as pb

NODES = [f"n{number}" for number in range(8)]
MIB = 1 << 20
ROUNDS = 5
TIMEOUT = 300
# Eight nodes share this machine's cores, so one may be kept from answering for a long time.
DEADLINE = 120


def torch_rank(weights: Weights, folder: Path, rank: int, ranks: int, pipe: Connection) -> None:
    """Saves its rows if there are four ranks. Otherwise it loads its columns whenever asked."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard

    torch.set_num_threads(max(1, psutil.cpu_count() // ranks))
    dist.init_process_group("gloo", f"file://{folder}/ranks-{ranks}", rank=rank, world_size=ranks)
    mesh, saves = init_device_mesh("cpu", (ranks,)), ranks == 4
    dim = 0 if saves else 1

    def shard(whole: np.ndarray) -> DTensor:
        split = dim < whole.ndim
        part = whole[chunk_slices(whole.shape, dim, rank, ranks)] if split else whole
        bits = part.view(np.int16).copy() if saves else np.empty(part.shape, np.int16)
        meta = torch.empty(whole.shape, device="meta")
        local, placement = torch.from_numpy(bits), Shard(dim) if split else Replicate()
        return DTensor.from_local(
            local.view(torch.bfloat16), mesh, [placement], shape=meta.shape, stride=meta.stride()
        )

    while pipe.recv():
        state = {name: shard(whole) for name, whole in weights.items()}
        dist.barrier()
        started = time.perf_counter()
        (dcp.save if saves else dcp.load)(state, checkpoint_id=folder / "checkpoint")
        pipe.send(time.perf_counter() - started)


@contextmanager
def torch_ranks(weights: Weights, folder: Path, ranks: int) -> Iterator[Timer]:
    context = multiprocessing.get_context("fork")
    pipes, processes = [], []
    for rank in range(ranks):
        ours, theirs = context.Pipe()
        arguments = (weights, folder, rank, ranks, theirs)
        processes.append(context.Process(target=torch_rank, args=arguments, daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)

    def timer() -> float:
        for pipe in pipes:
            pipe.send(True)
        assert all(pipe.poll(TIMEOUT) for pipe in pipes), "torch did not answer"
        return max(pipe.recv() for pipe in pipes)

    try:
        yield timer
    finally:
        for process in processes:
            process.kill()
            process.join()


def check_saved(file: Path, weights: Weights) -> None:
    saved = dict(deserialize(file.read_bytes()))
    assert saved.keys() == weights.keys()
    assert all(saved[name]["data"] == whole.tobytes() for name, whole in weights.items())


def store_traffic(runner: JobRunner, store: Store, weights: Weights) -> Result:
    store.upload(runner.data / "checkpoint", "checkpoint")
    devices = [f"{node}/cpu:0" for node in NODES]
    source = {"name": "s", "devices": devices, "load": "s3://bucket/checkpoint", "layout": {"*": 0}}
    replicas = [{"name": f"replica-{node}", "devices": f"{node}/cpu:0"} for node in NODES]
    replicas[0]["save"] = "replica"
    ran = runner.submit(source, *replicas, flags=["--verify"])
    assert ran.status == 0, ran.err
    check_saved(runner.data / "replica/rank-0.safetensors", weights)
    size, served = sum(map(len, store.objects.values())), sum(store.bytes_served)
    detail = f"{served / MIB:.1f} MiB in {len(store.bytes_served):,} responses"
    measure = "Eight nodes start from S3: bytes served, to the checkpoint's"
    return Result(measure, served / size, at_most=1.05, detail=detail)


def memory_of(process: psutil.Process, field: str) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) << 10


def resharding(runner: JobRunner, theirs: Timer, weights: Weights) -> list[Result]:
    source = {"name": "s", "devices": ["n0/cpu:0", "n0/cpu:1"], "load": "checkpoint"}
    whole = {"name": "d", "devices": "n0/cpu:0", "save": "whole"}
    job = runner.job(source | {"layout": {"*": 1}}, whole)
    assert runner.run("submit", job).status == 0
    check_saved(runner.data / "whole/rank-0.safetensors", weights)
    agent, extra = psutil.Process(runner.cluster.process("n0").pid), []

    def ours() -> float:
        address = Address.parse(runner.cluster.coordinator)
        with (
            CoordinatorSession(address, Credentials()) as session,
            JobCalls(session, TIMEOUT) as calls,
        ):
            problem, _ = plan_on_cluster(load_job(job), session, calls, 0)
            layout = problem.layouts["s"]
            (part,) = parts_by_node(layout, problem.topology, pb.Set(load="checkpoint")).values()
            (loader,) = (x for x in agent.children() if "loader" in " ".join(x.cmdline()))
            before, started = memory_of(loader, "VmRSS"), time.perf_counter()
            calls.ask({"n0": pb.Request(inspect=pb.Inspect(path="checkpoint", tensors=True))})
            calls.ask({"n0": pb.Request(create=pb.Sets(sets=[part]))})
            seconds = time.perf_counter() - started
            extra.append(memory_of(loader, "VmHWM") - before - sum(x.nbytes for x in layout.ranks))
        return seconds

    best = best_of({"ours": ours, "torch": theirs}, ROUNDS)
    detail = f"{best['ours'] * 1e3:.0f} ms; torch: {best['torch'] * 1e3:.0f} ms"
    return [
        Result("Rows to columns, to torch", best["torch"] / best["ours"], "x", 1, detail=detail),
        # Each of the loader's eight threads holds at most 8 MiB of a file.
        Result("Its peak memory, beyond the shards", max(extra) / MIB, "MiB", at_most=96),
    ]


@contextmanager
def job_runner(folder: Path, nodes: list[str], devices: str, **options: Any) -> Iterator[JobRunner]:
    described = ", ".join(f"{node}: {{devices: [{devices}]}}" for node in nodes)
    (file := folder / "cluster.yaml").write_text(f"nodes: {{{described}}}")
    with tw.LocalCluster(file, deadline=DEADLINE, data_dir=folder, **options) as cluster:
        yield JobRunner(cluster, folder)


def against_torch(weights: Weights, folder: Path) -> list[Result]:
    with (
        torch_ranks(weights, folder, 2) as theirs,
        job_runner(folder, NODES[:1], "cpu:0, cpu:1") as runner,
    ):
        return resharding(runner, theirs, weights)


def from_a_store(weights: Weights, folder: Path) -> Result:
    flags = {node: ["--allow-url=s3://bucket"] for node in NODES}
    with (
        Store() as store,
        job_runner(folder, NODES, "cpu:0", env=store.environment, agent_args=flags) as runner,
    ):
        return store_traffic(runner, store, weights)


def main() -> list[Result]:
    weights = load_weights()
    with tempfile.TemporaryDirectory() as scratch:
        with torch_ranks(weights, folder := Path(scratch), 4) as save:
            save()
        return [*against_torch(weights, folder), from_a_store(weights, folder)]
