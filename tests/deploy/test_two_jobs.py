"""Runs docs/two-jobs.md. The ranks get the variables that srun sets, but Slurm does not run."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensorway as tw
from rigs.commands import eventually, tensorway
from rigs.manual import block
from tensorway.launch.daemon import Daemon
from tensorway.launch.scratch import reserve_port

PAGE = "docs/two-jobs.md"
TRAINER = Path(__file__).with_name("two_jobs_trainer.py")
RAMP = np.arange(24, dtype=np.float32).reshape(6, 4)


def as_srun_sets(ranks):
    """Returns each rank's variables, for a job on one node."""
    with reserve_port("127.0.0.1") as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job |= {"SLURM_STEP_NUM_TASKS": str(ranks), "SLURM_STEP_NUM_NODES": "1", "SLURM_NODEID": "0"}
    return [job | {"SLURM_PROCID": str(rank)} for rank in range(ranks)]


@pytest.fixture(scope="module")
def running_coordinator(tmp_path_factory):
    log, env = tmp_path_factory.mktemp("two-jobs") / "log", {"TENSORWAY_TOKEN": "for both jobs"}
    daemon = Daemon("the coordinator", ["coordinator", "--listen=:0"], log, env=env)
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.stop)
        yield env | {"TENSORWAY_COORDINATOR": daemon.wait_ready(60), "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def address(running_coordinator, monkeypatch):
    """Makes this process a job of one rank, and gives the coordinator's address."""
    for name, value in (running_coordinator | as_srun_sets(1)[0]).items():
        monkeypatch.setenv(name, value)
    return running_coordinator["TENSORWAY_COORDINATOR"]


@contextlib.contextmanager
def trainer(ranks, run):
    """Gives the ranks once they have attached. At the end of their input they finish normally."""
    command = [sys.executable, TRAINER, block(PAGE, "python", "train(step)")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        base = os.environ | {
            "RUN": str(run),
            "TMPDIR": stack.enter_context(tempfile.TemporaryDirectory()),
        }
        processes = []
        for variables in as_srun_sets(ranks):
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=base | variables, **pipes))
            )
            stack.callback(processes[-1].kill)
        assert [each.stdout.readline() for each in processes] == ["ready\n"] * ranks
        yield processes


def take_step(processes, step):
    for process in processes:
        print(step, file=process.stdin, flush=True)
    assert {each.stdout.readline() for each in processes} == {"ready\n"}


def ready_nodes():
    nodes = tensorway("status", "--json").json["nodes"]
    return [node["name"] for node in nodes if node["state"] == "ready"]


def test_rollouts_outlive_a_trainer_that_resumes_with_fewer_ranks(address):
    engine, seen = {"w": np.zeros_like(RAMP)}, []

    def batches():
        with trainer(2, run=100) as ranks:
            take_step(ranks, 2)
            assert [name.split("-")[::2] for name in ready_nodes()] == [["job", "node0"]] * 2
            yield "first trainer"
        eventually(lambda: len(ready_nodes()) == 1)
        yield "it was killed"
        with trainer(1, run=200) as (rank,):
            yield "the next has written nothing"
            take_step([rank], 2)
            yield "the same version again"
            rank.stdin.close()
            assert rank.wait(60) == 0
        yield "it has finished"

    def generate(batch, version):
        seen.append((version, engine["w"].tolist()))

    with contextlib.closing(batches()) as scenario:
        names = {"engine": engine, "batches": scenario, "generate": generate}
        exec(block(PAGE, "python", "is_behind"), names)
    assert seen == [(2, (RAMP * 2 + run).tolist()) for run in (100, 100, 100, 200, 200)]
    eventually(lambda: ready_nodes() == [])  # The coordinator still answers.


def test_a_job_with_the_wrong_token_is_told_so(address, monkeypatch):
    monkeypatch.setenv("TENSORWAY_TOKEN", "wrong")
    with pytest.raises(tw.InputError, match=r"'mine-node0' did not start: .*the token is wrong"):
        tw.TorchrunCluster(coordinator=address, node_prefix="mine-")


@pytest.mark.parametrize("launcher", [tw.TorchrunCluster, tw.RayCluster])
def test_a_job_that_joins_refuses_the_coordinators_settings(launcher):
    for name, value in {"cluster_file": "a.yaml", "deadline": 5, "coordinator_args": ["-"]}.items():
        with pytest.raises(tw.InputError, match=f"^{name} is for a coordinator that this job"):
            launcher(coordinator="127.0.0.1:1", **{name: value})
    with pytest.raises(tw.InputError, match="write HOST:PORT"):
        launcher(coordinator="head")


def test_srun_needs_a_master(address, monkeypatch):
    monkeypatch.delenv("MASTER_PORT")
    with pytest.raises(tw.InputError, match="needs MASTER_ADDR and MASTER_PORT"):
        tw.TorchrunCluster()
