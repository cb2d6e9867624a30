import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import tensorway as tw
from rigs.commands import eventually, running, tensorway
from tensorway.core.errors import InputError

# The address is one that this machine does not have.
CLUSTER = "nodes: {a: {devices: [cpu:0], networks: {east: {address: 192.0.2.1}}}}"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "cluster.yaml").write_text(CLUSTER)
    return tmp_path / "cluster.yaml"


def nodes(cluster):
    status = tensorway("status", "--coordinator", cluster.coordinator, "--json").json
    return [(node["state"], node["devices"][0]["registers"]) for node in status["nodes"]]


def test_it_outlives_its_thread_restarts_and_leaves_nothing(file, tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))
    before = set(psutil.Process().children(recursive=True))
    with ThreadPoolExecutor(1) as pool:
        cluster = pool.submit(tw.LocalCluster, file, deadline=4).result()
    with cluster:
        tw.connect(cluster.socket("a")).close()
        cluster.process().kill()
        cluster.restart()
        eventually(lambda: nodes(cluster) == [("ready", [8 << 20] * 4)])
        file.write_text("registers: [1KiB]\n" + CLUSTER)
        cluster.restart("a", cluster_file=file)
        assert nodes(cluster) == [("ready", [1024])]
        started = set(psutil.Process().children(recursive=True)) - before
        cluster.process("a").send_signal(signal.SIGSTOP)
    eventually(lambda: not running(started))
    assert not Path(cluster.socket("a")).parent.exists()
    with pytest.raises(InputError, match="closed"):
        cluster.restart()
    with pytest.raises(InputError, match="unknown node"):
        cluster.socket(["a"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster_file": {"nodes": {}}}, "must be text or a path"),
        ({"deadline": "10"}, "a deadline is"),
        ({"timeout": "10"}, "a timeout is"),
        ({"data_dir": 3}, "data_dir"),
        ({"log_dir": 3}, "log_dir"),
        ({"log_dir": os.devnull}, "cannot write logs"),
        ({"env": ["A=1"]}, "env must be a mapping"),
        ({"env": {"A": 1}}, r"env\['A'\]"),
        ({"env": {"A=1": ""}}, "cannot hold '='"),
        ({"coordinator_args": "--insecure"}, "must be a list"),
        ({"agent_args": ["--insecure"]}, "must be a mapping"),
        ({"agent_args": {"a": ["--trace-port", 0]}}, "each of agent_args"),
    ],
)
def test_a_bad_argument_is_refused_by_name(file, options, words):
    with pytest.raises(InputError, match=words):
        tw.LocalCluster(**{"cluster_file": file} | options)


def test_a_daemon_that_cannot_start_says_why(file):
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match="agent of 'a' did not start: cannot read /no/token"):
        tw.LocalCluster(file, agent_args={"a": ["--token-file=/no/token"]})
    assert set(psutil.Process().children()) <= before


PARENT = """
import signal, sys, time, tensorway as tw
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
with tw.LocalCluster(sys.argv[1]) as cluster:
    print(cluster.socket("a"), flush=True)
    time.sleep(120)
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_its_parent(file, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-c", PARENT, file], process_group=0, **pipes) as parent:
        socket = Path(parent.stdout.readline().strip())
        assert socket.is_socket()
        started = psutil.Process(parent.pid).children(recursive=True)
        assert len(started) >= 3
        os.killpg(parent.pid, number)
        assert parent.wait(60) == -number
    eventually(lambda: not running(started))
    assert not socket.parent.exists()
