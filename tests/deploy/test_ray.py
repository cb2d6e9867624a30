"""These tests share three real Ray nodes, and one RayCluster until a test closes it."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorway as tw
from rigs.commands import eventually, running
from rigs.manual import ROOT, block
from rigs.ray_nodes import RayNodes
from tensorway.launch.daemon import Daemon

WHOLE = np.arange(7 * 6, dtype=np.float32).reshape(7, 6)


@pytest.fixture(scope="module")
def nodes():
    with RayNodes() as nodes, pytest.MonkeyPatch.context() as patch:
        (scratch := nodes.folder / "tmp").mkdir()
        nodes.environment["TMPDIR"] = str(scratch)
        for name in ("TENSORWAY_AGENT", "TENSORWAY_TOKEN"):
            patch.delenv(name, raising=False)
        nodes.add("train")
        nodes.add("serve")
        # Cache this process's temporary folder before TMPDIR changes.
        tempfile.gettempdir()
        for name, value in nodes.environment.items():
            patch.setenv(name, value)
        yield nodes


@pytest.fixture(scope="module")
def ray(nodes):
    import ray  # it reads its settings as it is imported

    ray.init(address=nodes.environment["RAY_ADDRESS"], log_to_driver=False)
    yield ray
    ray.shutdown()


@pytest.fixture(scope="module")
def cluster(ray, nodes):
    with tw.RayCluster(log_dir=nodes.folder / "logs") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def actor(ray, cluster):
    @ray.remote(num_cpus=0)
    class Rank:
        def connect(self):
            self.client = tw.connect()
            return self.client.node

        def attach(self, name, start=(0, 0), stop=(7, 6), rank=0, world_size=1):
            self.box = tuple(map(slice, start, stop))
            self.local = self.client.empty(WHOLE[self.box].shape, "float32")
            shard = tw.Shard(self.local, shape=WHOLE.shape, offset=start)
            self.set = self.client.attach(name, {"w": shard}, rank=rank, world_size=world_size)

        def train(self, version):
            with self.set.write(version=version):
                self.local[...] = WHOLE[self.box] * version

        def pull(self, version):
            self.set.pull("policy", version=version).wait(timeout=60)
            with self.set.read():
                return self.local.copy()

    return lambda node: Rank.options(resources={node: 1}).remote()


@pytest.fixture(scope="module")
def job(ray, actor):
    trainers, rollout = [actor("train"), actor("train")], actor("serve")
    found = ray.get([each.connect.remote() for each in (*trainers, rollout)], timeout=120)
    assert found == ["train", "train", "serve"]
    attaching = [
        trainers[0].attach.remote("policy", (0, 0), (4, 6), 0, 2),
        trainers[1].attach.remote("policy", (4, 0), (7, 6), 1, 2),
        rollout.attach.remote("rollout", (0, 2), (7, 5)),
    ]
    ray.get(attaching, timeout=60)

    def step(version):
        ray.get([each.train.remote(version) for each in trainers], timeout=60)
        got = ray.get(rollout.pull.remote(version), timeout=90)
        np.testing.assert_array_equal(got, WHOLE[:, 2:5] * version)

    return step, rollout


def command_line(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


def daemons(nodes, word="tensorway"):
    lines = {each: command_line(each) for each in nodes.processes()}
    return [each for each, line in lines.items() if "tensorway" in line and word in line]


def left_behind(nodes):
    return [*nodes.folder.glob("tmp/tensorway-*/*")]


def test_actors_find_their_own_nodes_agent_and_weights_arrive(cluster, job):
    step, _ = job
    assert set(cluster.nodes) == {"train", "serve"}
    step(1)
    step(2)


def test_the_token_is_in_no_log_and_no_command_line(nodes, job):
    (token,) = {each.environ()["TENSORWAY_TOKEN"] for each in daemons(nodes)}
    assert len(token) == 32
    assert not any(token in " ".join(command_line(each)) for each in nodes.processes())
    files = [path for path in nodes.folder.rglob("*") if path.is_file()]
    assert {"coordinator.log", "agent-serve.log", "gcs_server.out"} <= {f.name for f in files}
    assert not [path for path in files if token.encode() in path.read_bytes()]


def test_the_daemons_are_not_the_kernels_first_victims(nodes, job):
    def score(process):
        return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text())

    for daemon in daemons(nodes):
        actor = daemon.parent()
        assert score(daemon) == score(actor.parent()) < 1000  # Ray gives its workers 1000.


def test_the_coordinator_and_an_agent_are_restarted(ray, nodes, job):
    step, rollout = job
    (coordinator,), (agent,) = daemons(nodes, "coordinator"), daemons(nodes, "--name=serve")
    coordinator.parent().kill()  # its actor
    agent.kill()
    eventually(lambda: not running([coordinator, agent]))
    assert ray.get(rollout.connect.remote(), timeout=120) == "serve"
    ray.get(rollout.attach.remote("rollout", (0, 2), (7, 5)), timeout=60)
    step(3)  # the trainers never attached again
    # Ray's memory monitor first kills the actors that Ray would restart, and it left this one dead.
    actors = [x for x in ray._private.state.actors().values() if "Daemon" in x["ActorClassName"]]
    assert sorted(each["State"] for each in actors) == ["ALIVE", "ALIVE", "ALIVE", "DEAD"]


def test_a_node_that_joins_later_gets_an_agent(ray, nodes, cluster, actor):
    nodes.add("late")
    late = actor("late")
    assert ray.get(late.connect.remote(), timeout=120) == "late"
    assert set(cluster.nodes) == {"train", "serve", "late"}
    ray.kill(late)


def test_a_second_is_refused_and_close_leaves_nothing(nodes, cluster):
    with pytest.raises(tw.InputError, match="already has a RayCluster"):
        tw.RayCluster()
    started = daemons(nodes)
    assert started and left_behind(nodes)
    cluster.close()
    assert not running(started)
    assert not left_behind(nodes)


def test_a_driver_hears_why_it_cannot_start(ray, cluster):
    cluster.close()
    with pytest.raises(tw.InputError, match=r"^the coordinator did not start: .*no-such-file"):
        tw.RayCluster("no-such-file.yaml")


def test_agents_join_a_coordinator_and_leave_idle_nodes_to_the_autoscaler(
    ray, nodes, cluster, actor, tmp_path
):
    from ray.autoscaler.v2.sdk import get_cluster_status

    def is_idle(node):
        status = get_cluster_status(nodes.environment["RAY_ADDRESS"])
        return joined.nodes[f"b-{node}"] in [each.node_id for each in status.idle_nodes]

    cluster.close()
    coordinator = Daemon("the coordinator", ["coordinator", "--listen=:0"], tmp_path / "log")
    with contextlib.ExitStack() as stack:
        stack.callback(coordinator.stop)
        options = {"coordinator": coordinator.wait_ready(60), "node_prefix": "b-"}
        joined = stack.enter_context(tw.RayCluster(**options, idle_timeout=1))
        client = stack.enter_context(tw.connect())
        (kept,) = daemons(nodes, "--name=b-train")
        assert not daemons(nodes, "coordinator")
        eventually(lambda: is_idle("late"), 60)
        assert not daemons(nodes, "--name=b-late")

        rollout = actor("late")
        assert ray.get(rollout.connect.remote(), timeout=120) == "b-late"
        with client.attach("policy", {"w": WHOLE * 4}).write(version=4):
            pass
        ray.get(rollout.attach.remote("rollout"), timeout=60)
        np.testing.assert_array_equal(ray.get(rollout.pull.remote(4), timeout=90), WHOLE * 4)
        assert running([kept])
        joined.close()
        assert not daemons(nodes) and coordinator.returncode is None


THEN = """
import sys
rollout = Rollout.options(num_cpus=0, resources={"serve": 1}).remote()
node = ray.get(rollout.__ray_call__.remote(lambda self: self.client.node), timeout=120)
print("the actor is on", node, flush=True)
sys.stdin.read()
"""


def test_the_guides_driver_runs_and_leaves_nothing_when_killed(nodes, cluster, tmp_path):
    cluster.close()
    command = [sys.executable, "-c", block("docs/deployment.md", "python", "RayCluster") + THEN]
    # With RAY_ADDRESS, the guide's bare ray.init() joins these nodes and starts no head.
    env = os.environ | {"PYTHONPATH": str(ROOT), "RAY_ADDRESS": nodes.environment["RAY_ADDRESS"]}
    log = tmp_path / "output"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=output) as driver,
    ):
        try:
            eventually(
                lambda: "the actor is on" in log.read_text() or driver.poll() is not None, 200
            )
            assert "the actor is on serve" in log.read_text()
            started = daemons(nodes)
        finally:
            driver.kill()
    assert len(started) >= 3
    eventually(lambda: not running(started) and not left_behind(nodes), 60)
