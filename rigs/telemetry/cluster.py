"""A real cluster with every instrument turned on, for the telemetry tests.

By default it has the nodes `trainer` and `serve`, with two devices each.
"""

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
from rigs.commands import eventually, spawn
from rigs.telemetry.probes import wait_counters
from tensorway.core.system.address import Address

TOKEN = "hunter2-of-the-tests"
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


class InstrumentedCluster:
    """Attaches sets to a running cluster, reads its logs, and runs commands against it.

    Where a method takes `node`, None means the coordinator.
    """

    def __init__(self, cluster):
        self.cluster = cluster
        self.attached = contextlib.ExitStack()

    def connect(self, node):
        return self.attached.enter_context(tw.connect(self.cluster.socket(node)))

    def attach(self, node, name, elements, ranks=1, **options):
        """Attaches a set whose ranks hold equal parts of one float32 tensor.

        Returns a (tensor set, array) pair for each rank.
        """
        client, attached = self.connect(node), []
        for rank in range(ranks):
            device, size = f"cpu:{rank % 2}", elements // ranks
            array = client.empty((size,), np.float32, device=device)
            shards = {"w": tw.Shard(array, shape=(elements,), offset=(rank * size,))}
            tensors = client.attach(
                name, shards, rank=rank, world_size=ranks, device=device, **options
            )
            attached.append((tensors, array))
        return attached

    def log(self, node=None):
        lines = self.cluster.process(node).log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def logged(self, node, message, **fields):
        """Waits for log records that start with `message` and have these fields."""

        def found():
            wanted = (entry for entry in self.log(node) if entry["message"].startswith(message))
            return [entry for entry in wanted if fields.items() <= entry.items()]

        return eventually(found)

    def http(self, node=None):
        return Address.parse(self.logged(node, "the HTTP port is open")[-1]["address"])

    def trace_port(self, node=None):
        return Address.parse(self.logged(node, "the trace port is open")[-1]["address"])

    def counted(self, node, counter, key):
        """Waits until one value of a wait counter is above zero.

        It has to wait because a worker's counters reach the agent only with the next heartbeat.
        """
        address = self.http(node)
        eventually(lambda: wait_counters(address, TOKEN).get(counter, {}).get(key))

    def start(self, *words, **options):
        variables = {"TENSORWAY_TOKEN": TOKEN, "TENSORWAY_COORDINATOR": self.cluster.coordinator}
        environment = os.environ | variables | options.pop("env", {})
        return spawn(*words, env=environment, **options)

    def run(self, *words, status=0):
        with self.start(*words) as process:
            out, err = process.communicate(timeout=120)
        assert process.returncode == status, err
        return out + err

    def status(self):
        return json.loads(self.run("status", "--json"))


@contextlib.contextmanager
def instrumented_cluster(folder, nodes=CLUSTER):
    (folder / "cluster.yaml").write_text(nodes)
    ports = ["--http=127.0.0.1:0", "--trace-port=0"]
    with tw.LocalCluster(
        folder / "cluster.yaml",
        # This is long so that the cluster does not give up on a worker that a test freezes.
        deadline=60,
        log_dir=folder,
        env={"TENSORWAY_TOKEN": TOKEN, "TENSORWAY_LOG_JSON": "1", "TENSORWAY_SAMPLE_NET": "1"},
        coordinator_args=ports,
        agent_args=dict.fromkeys(("trainer", "gateway", "serve"), ports),
    ) as cluster:
        rig = InstrumentedCluster(cluster)
        with rig.attached:
            yield rig


def write(ranks, version):
    for tensors, array in ranks:
        with tensors.write(version=version):
            array[:] = version


def row_of(text, word):
    """Returns the table's first line that starts with `word`, with its padding removed."""
    return next(" ".join(line.split()) for line in text.splitlines() if line.startswith(f"{word} "))


def in_own_network(test):
    """Makes a test run in a new network namespace, where it may slow or break loopback."""

    @functools.wraps(test)
    def run(**fixtures):
        if os.environ.get(_INSIDE):
            subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "9000"], check=True)
            return test(**fixtures)
        unshare = ["unshare", "--map-root-user", "--net"]
        tools = all(map(shutil.which, ("unshare", "ip", "tc")))
        if not tools or subprocess.run([*unshare, "true"], capture_output=True).returncode:
            pytest.skip("needs iproute2, and permission to make a network namespace")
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
