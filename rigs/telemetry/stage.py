"""A real cluster with every instrument on: nodes `trainer` and `serve`, two devices each."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorway as tw
from rigs.telemetry.probes import eventually, wait_counters
from tensorway.core.system.address import Address

TOKEN = "hunter2-of-the-stage"
SERVE_ADDRESS = "127.0.0.3"
CLUSTER = f"""
registers: {{count: 4, size: 256KiB}}
nodes:
  trainer:
    devices: [cpu:0, cpu:1]
    networks: {{east: {{bandwidth: 10Gbit, address: 127.0.0.2}}}}
  serve:
    devices: [cpu:0, cpu:1]
    networks: {{east: {{bandwidth: 10Gbit, address: {SERVE_ADDRESS}}}}}
"""
_INSIDE = "TESTS_OWN_NETWORK"


class Stage:
    def __init__(self, cluster):
        self.cluster = cluster
        self.attached = contextlib.ExitStack()

    def connect(self, node):
        return self.attached.enter_context(tw.connect(self.cluster.socket(node)))

    def attach(self, node, name, elements, ranks=1, **options):
        """Each rank's (set, array): an equal part of one float32 tensor."""
        client, made = self.connect(node), []
        for rank in range(ranks):
            device, size = f"cpu:{rank % 2}", elements // ranks
            array = client.empty((size,), np.float32, device=device)
            shards = {"w": tw.Shard(array, shape=(elements,), offset=(rank * size,))}
            tensors = client.attach(
                name, shards, rank=rank, world_size=ranks, device=device, **options
            )
            made.append((tensors, array))
        return made

    def log(self, node=None):
        lines = self.cluster.process(node).log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def logged(self, node, message, **fields):
        def found():
            wanted = (entry for entry in self.log(node) if entry["message"].startswith(message))
            return [entry for entry in wanted if fields.items() <= entry.items()]

        return eventually(found)

    def http(self, node=None):
        return Address.parse(self.logged(node, "the HTTP port is open")[-1]["address"])

    def trace_port(self, node=None):
        return Address.parse(self.logged(node, "the trace port is open")[-1]["address"])

    def counted(self, node, counter, key):
        """Waits for it to be above zero: a worker's counters come with its next heartbeat."""
        address = self.http(node)
        eventually(lambda: wait_counters(address, TOKEN).get(counter, {}).get(key))

    def start(self, *words, **options):
        command = [sys.executable, "-m", "tensorway", *map(str, words)]
        variables = {"TENSORWAY_TOKEN": TOKEN, "TENSORWAY_COORDINATOR": self.cluster.coordinator}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        environment = os.environ | variables | options.pop("env", {})
        return subprocess.Popen(command, env=environment, text=True, **options)

    def run(self, *words, status=0):
        with self.start(*words) as process:
            out, err = process.communicate(timeout=120)
        assert process.returncode == status, err
        return out + err

    def status(self):
        return json.loads(self.run("status", "--json"))


@contextlib.contextmanager
def staged(folder, nodes=CLUSTER):
    (folder / "cluster.yaml").write_text(nodes)
    ports = ["--http=127.0.0.1:0", "--trace-port=0"]
    with tw.LocalCluster(
        folder / "cluster.yaml",
        deadline=60,  # a worker that a test freezes is not given up
        log_dir=folder,
        env={"TENSORWAY_TOKEN": TOKEN, "TENSORWAY_LOG_JSON": "1", "TENSORWAY_SAMPLE_NET": "1"},
        coordinator_args=ports,
        agent_args=dict.fromkeys(("trainer", "gateway", "serve"), ports),
    ) as cluster:
        stage = Stage(cluster)
        with stage.attached:
            yield stage


def write(ranks, version):
    for tensors, array in ranks:
        with tensors.write(version=version):
            array[:] = version


def row_of(text, word):
    """The first line of a table that starts with `word`, with single spaces."""
    return next(" ".join(line.split()) for line in text.splitlines() if line.startswith(f"{word} "))


def in_own_network(test):
    """Runs the test again in a network namespace of its own, where it may spoil the loopback."""

    @functools.wraps(test)
    def run(**fixtures):
        if os.environ.get(_INSIDE):
            subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "9000"], check=True)
            return test(**fixtures)
        unshare = ["unshare", "--map-root-user", "--net"]
        tools = all(map(shutil.which, ("unshare", "ip", "tc")))
        if not tools or subprocess.run([*unshare, "true"], capture_output=True).returncode:
            pytest.skip("needs iproute2, and leave to make a network namespace")
        this_test = f"{test.__code__.co_filename}::{test.__name__}"
        done = subprocess.run(
            [*unshare, sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", this_test],
            env=os.environ | {_INSIDE: "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
        return None

    return run
