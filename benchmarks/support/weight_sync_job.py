"""The program of the five processes of `weight_sync`, in the example's roles and layouts."""

import contextlib
import ctypes
import gc
import itertools
import json
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import tensorway as tw
from examples import fsdp_to_replicas as example

CLUSTER = "nodes: {near: {devices: [cpu:0]}, far: {devices: [cpu:0]}}"


class SyncProcess:
    def __init__(self, folder: Path, cluster: tw.LocalCluster | None) -> None:
        self.folder, self.cluster, self.process = folder, cluster, dist.get_rank()
        sockets = [cluster and {node: str(cluster.socket(node)) for node in ("near", "far")}]
        dist.broadcast_object_list(sockets)
        self.near, self.far = (tw.connect(sockets[0][node]) for node in ("near", "far"))
        self.trainers = DeviceMesh("cpu", example.TRAINERS)
        self.servers = DeviceMesh("cpu", example.PARALLEL_REPLICA)
        self.broadcast_group = dist.new_group([0, *example.PARALLEL_REPLICA, example.LATE_REPLICA])
        self.trains, self.versions = self.process in example.TRAINERS, itertools.count()
        self.model, self.group, self.name = example.load_model(), None, "replica-1"
        if self.trains:
            example.shard_for_training(self.model, self.trainers)
            self.group, self.name = self.trainers.get_group(), "policy"
        elif self.process in example.PARALLEL_REPLICA:
            example.shard_for_serving(self.model, self.servers)
            self.group, self.name = self.servers.get_group(), "replica-0"
        # A tied weight is listed once, so the methods send it once.
        self.weights = {name: each.detach() for name, each in self.model.named_parameters()}

    def measure_sync(self) -> dict[str, float]:
        self._set = self.near.attach(self.name, self.model)
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        sizes = [weight.numel() for weight in self.weights.values()]
        self._bucket = torch.zeros(sum(sizes))
        self._wholes = [
            part.view(weight.shape)
            for part, weight in zip(self._bucket.split(sizes), self.weights.values(), strict=True)
        ]
        methods = {
            "tensorway": self._sync,
            "one broadcast": self._broadcast_once,
            "overlapped broadcasts": self._broadcast_overlapped,
            "checkpoint": self._checkpoint,
        }
        best = _best_together(methods, 3, before=self._invalidate_replicas, after=self._check)
        self._set.close()
        return best

    def measure_stall(self) -> dict[str, float]:
        """Times `write`, while a copy to a stopped worker holds one of the two snapshots."""
        if self.trains:
            policy = self.near.attach("kept", self.model, snapshots=2)
            size = sum(_local(each).nbytes for each in self.weights.values())
            source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
        elif self.process == example.LATE_REPLICA:
            replica = self.far.attach("frozen", self.model)

        def write() -> None:
            if self.trains:
                with policy.write(next(self.versions)):
                    pass

        write()
        dist.barrier()
        with self._far_worker_stopped():
            pull = replica.pull("kept") if self.process == example.LATE_REPLICA else None
            until = time.monotonic() + 20
            while pull and not pull.progress()[1]:
                assert time.monotonic() < until, "the copy to the frozen replica never started"
            methods = {"write": write, "memcpy": lambda: self.trains and np.copyto(target, source)}
            best = _best_together(methods, 15)
            assert not (pull and pull.done()), "the replica was not frozen"
            dist.barrier()
        return best

    def measure_memory(self, layers: int) -> dict[str, int]:
        """Measures the growth of resident memory, shared or not, over an attach and three syncs."""
        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(layers)))
        if self.trains:
            fully_shard(model, mesh=self.trainers)
        elif self.process != example.LATE_REPLICA:
            return {}
        shards = [
            _local(each.detach()).fill_(1) for each in model.to_empty(device="cpu").parameters()
        ]
        gc.collect()
        # Return freed memory to the system. Otherwise its reuse would hide any growth.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _status("VmRSS")
        with self.near.attach(f"{self.name}-{layers}", model) as self._set:
            for version in range(3):
                self._sync(f"policy-{layers}", version)
                dist.barrier(self._measured)
            kept, peak = _status("VmRSS") - before, _status("VmHWM") - before
        return {"shards": sum(each.nbytes for each in shards), "kept": kept, "peak": peak}

    def measure(self) -> dict[str, object]:
        self._measured = dist.new_group([*example.TRAINERS, example.LATE_REPLICA])
        sync, memory = self.measure_sync(), [self.measure_memory(layers) for layers in (1, 8, 48)]
        return {"sync": sync, "memory": memory[1:], "stall": self.measure_stall()}

    def _sync(self, source: str = "policy", version: int | None = None) -> None:
        version = next(self.versions) if version is None else version
        if self.trains:
            with self._set.write(version):
                pass
        else:
            self._set.pull(source, version).wait(60)

    def _broadcast_once(self) -> None:
        pairs = list(zip(self.weights.values(), self._wholes, strict=True))
        for weight, whole in pairs if self.trains else ():
            gathered = weight.full_tensor()
            if self.process == 0:
                whole.copy_(gathered)
        if self.process != 1:
            dist.broadcast(self._bucket, 0, self.broadcast_group)
        for weight, whole in () if self.trains else pairs:
            _local(weight).copy_(_part_for(weight, whole))

    def _broadcast_overlapped(self) -> None:
        """Broadcasts each weight while the next is gathered, in place if it is not sharded."""
        sent = []
        for weight, whole in zip(self.weights.values(), self._wholes, strict=True):
            if self.trains:
                whole = weight.full_tensor()
            elif not isinstance(weight, DTensor):
                whole = weight
            if self.process != 1:
                sent.append((dist.broadcast(whole, 0, self.broadcast_group, True), whole, weight))
        for work, whole, weight in sent:
            work.wait()
            if not self.trains and whole is not weight:
                _local(weight).copy_(_part_for(weight, whole))

    def _checkpoint(self) -> None:
        path = self.folder / "checkpoint"
        if self.trains:
            writer = dcp.FileSystemWriter(path, sync_files=False)
            dcp.save(
                self.weights, storage_writer=writer, planner=self._planner, process_group=self.group
            )
        dist.barrier()
        if not self.trains:
            dcp.load(self.weights, checkpoint_id=path, no_dist=True)

    def _invalidate_replicas(self) -> None:
        if self.process == 0:
            shutil.rmtree(self.folder / "checkpoint", ignore_errors=True)
        if not self.trains:
            for weight in self.weights.values():
                _local(weight).view(-1)[-1] = torch.nan

    def _check(self) -> None:
        assert not any(_local(weight).view(-1)[-1].isnan() for weight in self.weights.values())

    @contextlib.contextmanager
    def _far_worker_stopped(self) -> Iterator[None]:
        agent = self.cluster and psutil.Process(self.cluster.process("far").pid)
        workers = agent.children() if agent else []
        try:
            for worker in workers:
                worker.suspend()
            dist.barrier()
            yield
        finally:
            for worker in workers:
                worker.resume()


def _best_together(
    methods: Mapping[str, Callable[[], object]],
    rounds: int,
    before: Callable[[], object] = lambda: None,
    after: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Returns each method's best time, from the first process's start to the last one's end."""
    best = dict.fromkeys(methods, float("inf"))
    for _, (name, run) in itertools.product(range(rounds), methods.items()):
        before()
        dist.barrier()
        # This clock is the same in every process of the machine.
        started = time.monotonic()
        run()
        span = torch.tensor([-started, time.monotonic()], dtype=torch.float64)
        dist.all_reduce(span, dist.ReduceOp.MAX)
        best[name] = min(best[name], span.sum().item())
        after()
    return best


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _part_for(weight: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    if not isinstance(weight, DTensor) or weight.placements[0].is_replicate():
        return whole
    mesh, (placement,) = weight.device_mesh, weight.placements
    return whole.chunk(mesh.size(), placement.dim)[mesh.get_local_rank()]


def _status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def run(folder: Path) -> None:
    dist.init_process_group("gloo")
    # Loading with no_dist gives this warning, and we mean to load that way.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with contextlib.ExitStack() as stack:
        cluster = None
        if dist.get_rank() == 0:
            (folder / "cluster.yaml").write_text(CLUSTER)
            cluster = stack.enter_context(tw.LocalCluster(folder / "cluster.yaml", deadline=120))
        job = SyncProcess(folder, cluster)
        with job.near, job.far:
            measured = job.measure()
        dist.barrier()
        if cluster is not None:
            (folder / "measured.json").write_text(json.dumps(measured))
    dist.destroy_process_group()


if __name__ == "__main__":
    run(Path(sys.argv[1]))
