"""Two real torchrun nodes: in network namespaces where they can be made, or else on loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from torch.distributed.run import get_args_parser

import tensorway as tw
from rigs import netns
from rigs.commands import eventually, running
from rigs.manual import block
from tensorway.launch import torchrun_store
from tensorway.launch.binding import Binding
from tensorway.launch.scratch import reserve_port

JOB = Path(__file__).with_name("torchrun_job.py")


@contextlib.contextmanager
def two_hosts():
    """Yields the first host's address, and each host's command prefix and interface."""
    if netns.unavailable():
        yield "127.0.0.1", [([], "lo")] * 2
        return
    with netns.Namespaces() as namespaces:
        master, _ = (namespaces.join(host, "net") for host in "ab")
        yield master, [(namespaces.prefix("a"), "p0"), (namespaces.prefix("b"), "p1")]


class Job:
    def __init__(self, master, hosts, folder, arguments, options):
        self.folder, self.nodes, self.processes = folder, [], []
        with reserve_port("127.0.0.1") as free:
            port = free.getsockname()[1]
        for number, (prefix, interface) in enumerate(hosts):
            command = [*prefix, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={number}", f"--nproc-per-node={number + 1}", *options]
            command += [f"--master-addr={master}", f"--master-port={port}", JOB, *arguments]
            env = os.environ | {"TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": interface}
            env["CUDA_VISIBLE_DEVICES"] = "5,3"
            with (folder / "output").open("ab") as output:
                self.nodes.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def has_copied(self):
        done = self.output.count(" is on node") == 3
        assert done or all(node.poll() is None for node in self.nodes), self.output
        self.note_processes()
        return done

    def note_processes(self):
        for node in self.nodes:
            with contextlib.suppress(psutil.NoSuchProcess):
                root = psutil.Process(node.pid)
                self.processes = list({*self.processes, root, *root.children(recursive=True)})

    def left_behind(self):
        return [*running(self.processes), *self.folder.glob("tensorway-*")]


@pytest.fixture
def start():
    jobs = []
    with tempfile.TemporaryDirectory() as folder, two_hosts() as (master, hosts):

        def start(*arguments, options=()):
            jobs.append(job := Job(master, hosts, Path(folder), arguments, options))
            eventually(job.has_copied, 200)
            return job

        yield start
        for job in jobs:
            job.note_processes()
            for process in running(job.processes):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for node in job.nodes:
                node.wait()


def test_a_job_gains_a_cluster_that_lasts_until_its_last_rank_ends(start):
    job = start("finish", block("docs/deployment.md", "python", "TorchrunCluster"))
    assert [node.wait(90) for node in job.nodes] == [0, 0], job.output
    for line in ("rank 0 is on node0", "rank 2 is on node1", "the daemons waited"):
        assert line in job.output
    assert job.output.count("the guide's client was on node1") == 2
    assert not job.left_behind()


def test_agents_get_the_gpus_and_cpus_of_all_their_ranks_and_a_killed_job_leaves_nothing(start):
    # Before torch 2.10 there is no such option, and every rank sees every GPU.
    is_virtual = "--virtual-local-rank" in get_args_parser().format_help()
    job = start("hang", options=["--virtual-local-rank"] * is_virtual)
    daemons = [each for each in running(job.processes) if "tensorway" in each.cmdline()]
    (token,) = {each.environ()["TENSORWAY_TOKEN"] for each in daemons}
    assert len(daemons) == 3 and len(token) == 32
    assert token not in job.output + str([each.cmdline() for each in daemons])
    (agent,) = [each for each in daemons if "--name=node1" in each.cmdline()]
    assert agent.environ()["CUDA_VISIBLE_DEVICES"] == "5,3"
    cpus = sorted(os.sched_getaffinity(0))
    assert set(agent.cpu_affinity()) == {cpus[rank % len(cpus)] for rank in (1, 2)}
    assert agent.parent().cpu_affinity() == [cpus[1 % len(cpus)]]
    assert len([*job.folder.glob("tensorway-*/agent.sock")]) == 2
    (rank,) = psutil.Process(job.nodes[0].pid).children()
    rank.kill()
    job.nodes[1].terminate()
    assert all(node.wait(60) for node in job.nodes)
    eventually(lambda: not job.left_behind())


@pytest.fixture
def meet(monkeypatch):
    """Runs ranks as threads that share one store, which outlives them as torchrun's does."""
    store = dist.HashStore()
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(store, 0, 0)]))

    def meet(ranks, timeout=30):
        places = iter([torchrun_store.RankPosition(rank, 3, 0, 1, "") for rank in ranks])
        monkeypatch.setattr(torchrun_store.RankPosition, "from_environment", places.__next__)
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(torchrun_store.JobStore, [timeout] * len(ranks)))

    return meet


def test_a_restarted_job_hears_nothing_of_its_earlier_attempts(meet):
    first = meet([0, 1, 2])
    first[0].put("address", "old")
    first[1].fail(tw.InputError("a bad file"))
    with pytest.raises(tw.InputError, match="a bad file"):
        first[2].get("socket")
    with pytest.raises(tw.WaitTimeoutError, match=r"rank 1 waited 0\.05 s for rank 0"):
        meet([1], timeout=0.05)
    with pytest.raises(tw.WaitTimeoutError, match="every rank to call"):
        meet([0], timeout=0.05)
    again = meet([2, 1, 0])
    again[0].put("address", "new")
    assert [each.get("address") for each in again] == ["new"] * 3


def test_outside_torchrun_it_says_so(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(tw.InputError, match="under torchrun, which sets RANK"):
        tw.TorchrunCluster()


def test_an_agent_sees_every_gpu_if_any_of_its_ranks_does():
    ranks = [Binding([0], ["1"]), Binding([2], [])]
    assert Binding.union(ranks).environment() == {"CUDA_VISIBLE_DEVICES": "1"}
    assert Binding.union([*ranks, Binding([0], None)]) == ([0, 2], None)
