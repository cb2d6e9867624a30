"""`make check-compat`: upgrades a cluster of release 0.1.0 in the order that the manual gives.

A trainer writes and two replicas pull all the while, and each replica checks every byte it reads.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from rigs import released
from rigs.commands import eventually
from rigs.manual import ROOT
from tensorway.core.release import RELEASE
from tensorway.launch.scratch import make_scratch, reserve_port
from tests.compat.installs import WAIT, Install

CLUSTER = """
registers: {count: 4, size: 256KiB}
nodes:
  trainer: {devices: [cpu:0], networks: {east: 10Gbit}}
  gateway: {devices: [cpu:0], networks: {east: 10Gbit, west: 10Gbit}}
  serve: {devices: [cpu:0], networks: {west: 10Gbit}}
"""
SETS = {"trainer": "policy", "gateway": "near", "serve": "far"}
TRAFFIC = Path(__file__).with_name("traffic.py")


class Deployment:
    """The coordinator, and each node's agent and client. Any one of them can be replaced."""

    def __init__(self, stack, folder):
        self._stack, self._folder, self._running = stack, folder, {}
        port = stack.enter_context(reserve_port("127.0.0.1")).getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        (folder / "cluster.yaml").write_text(CLUSTER)

    def run(self, install, role, node=None):
        """Stops that process with SIGTERM if it is running, and starts it from `install`."""
        if (role, node) in self._running:
            owner, process = self._running[role, node]
            owner.close()
            assert role == "client" or process.returncode == 0
        owner = self._stack.enter_context(contextlib.ExitStack())
        if role == "coordinator":
            started = install.daemon(role, "--listen", self.address, "--cluster", "cluster.yaml")
        elif role == "agent":
            options = ("--coordinator", self.address, "--name", node, "--socket", node)
            started = install.daemon(role, *options)
        else:
            output = owner.enter_context((self._folder / f"{node}.out").open("a"))
            started = install.python(TRAFFIC, SETS[node], node, stdout=output)
        self._running[role, node] = owner, owner.enter_context(started)
        return self._running[role, node][1]

    def events(self, node, kind):
        lines = (self._folder / f"{node}.out").read_text().split("\n")[:-1]
        return [line.removeprefix(kind) for line in lines if line.startswith(kind)]

    def newest(self, node):
        return int([0, *self.events(node, "version")][-1])

    def await_progress(self):
        """Waits until both replicas have read a version that has yet to be written."""
        later = self.newest("trainer") + 3
        eventually(lambda: min(map(self.newest, SETS)) > later, WAIT)

    def attachments(self):
        return {node: len(self.events(node, "attached")) for node in SETS}


def test_a_cluster_is_upgraded_one_process_at_a_time_with_no_wrong_read():
    with contextlib.ExitStack() as stack:
        folder = make_scratch()
        stack.callback(shutil.rmtree, folder)
        old = Install("0.1.0", released.python(), released.HOME, folder)
        new = Install(RELEASE, sys.executable, ROOT / "tensorway", folder)
        cluster = Deployment(stack, folder)
        processes = [cluster.run(old, "coordinator")]
        processes += [cluster.run(old, role, node) for role in ("agent", "client") for node in SETS]
        cluster.await_progress()
        old.check_runs(*(process.pid for process in processes))

        attachments = dict.fromkeys(SETS, 1)
        steps = [("coordinator", None), *(("agent", node) for node in reversed(SETS))]
        # A new trainer would start again from version 1, so only a replica is upgraded here.
        for role, node in [*steps, ("client", "serve")]:
            process = cluster.run(new, role, node)
            cluster.await_progress()
            new.check_runs(process.pid)
            # Only the clients of the node in question have to attach again.
            attachments |= {node: attachments[node] + 1} if node else {}
            assert cluster.attachments() == attachments

        status = json.loads(new.command("status", "--coordinator", cluster.address, "--json"))
        assert status["coordinator"]["release"] == RELEASE
        assert {(x["state"], x["release"]) for x in status["nodes"]} == {("ready", RELEASE)}
        assert {node: cluster.events(node, "wrong") for node in SETS} == {node: [] for node in SETS}
