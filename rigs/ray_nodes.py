"""A real Ray cluster on this machine, which contacts nothing outside it."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With this setting, Ray uses loopback and does not probe for the machine's address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # On a loaded machine, Ray would take a slow node or worker for a dead one.
    "RAY_health_check_failure_threshold": "1000",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "OPENBLAS_NUM_THREADS": "1",
}
# This starts a node as ray.cluster_utils does, but in a process of its own. It leaves out the API
# server, which contacts cloud providers' metadata addresses even with the dashboard and usage
# statistics off.
_NODE = """
import json, sys
from unittest import mock
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams
options = json.loads(sys.argv[1])
with mock.patch.object(Node, "start_api_server"):
    node = Node(RayParams(**options), head="gcs_address" not in options)
print("joined at", node.gcs_address, flush=True)
sys.stdin.read()
"""


class RayNodes:
    """The first node added is the head. Give `environment` to drivers."""

    def __init__(self):
        # Unix sockets need a short path.
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self.environment = QUIET | {
            "RAY_TMPDIR": str(self.folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        self._nodes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self._nodes)):
            self.kill(name)
        shutil.rmtree(self.folder, ignore_errors=True)

    def add(self, name, address="127.0.0.1", prefix=(), store_bytes=80 << 20):
        """Returns once it has joined. `name` is also a resource, to place actors with."""
        options = {
            "node_ip_address": address,
            "num_cpus": 0,
            "num_gpus": 0,
            "resources": {name: 100, "TPU": 0},
            "labels": {"tensorway-node": name},
            "object_store_memory": store_bytes,
            "node_manager_port": 0,
            "min_worker_port": 0,
            "max_worker_port": 0,
            "dashboard_agent_listen_port": 0,
            "include_dashboard": False,
            "include_log_monitor": False,
            "no_monitor": True,
        }
        if self._nodes:
            options["gcs_address"] = self.environment["RAY_ADDRESS"]
        log = self.folder / f"{name}.out"
        with log.open("w") as output:
            self._nodes[name] = process = subprocess.Popen(
                [*prefix, sys.executable, "-c", _NODE, json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | self.environment,
            )
        deadline = time.monotonic() + 120
        while not (joined := re.search(r"joined at (\S+)\n", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Ray's node {name} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        self.environment["RAY_ADDRESS"] = joined[1]

    def processes(self):
        return [each for node in self._nodes.values() for each in _tree(node)]

    def kill(self, name):
        node = self._nodes.pop(name)
        for process in _tree(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.communicate()


def _tree(node):
    if node.poll() is not None:
        return []
    root = psutil.Process(node.pid)
    return [root, *root.children(recursive=True)]
