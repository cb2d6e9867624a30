import json
import os
import signal

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from rigs.commands import eventually, running, spawn

JOB = """\
source: {name: s, devices: [a/cpu:0, a/cpu:1], load: ../w.safetensors, layout: {"*": 0}}
destinations: [{name: "[red]d", devices: [a/cpu:0, a/cpu:1], layout: {"*": 1}, save: out}]
"""
W = np.arange(35, dtype=np.int16).reshape(7, 5)


@pytest.fixture
def submit(tmp_path, tmp_path_factory):
    here, scratch = tmp_path / "here", tmp_path_factory.mktemp("t")
    here.mkdir()
    save_file({"w": W}, tmp_path / "w.safetensors")
    (here / "job.yaml").write_text(JOB)
    (here / "cluster.yaml").write_text("nodes: {a: {devices: [cpu:0, cpu:1]}}")
    options = {"cwd": here, "env": os.environ | {"TMPDIR": str(scratch)}, "process_group": 0}
    yield lambda *flags: spawn("submit", "job.yaml", "--local=cluster.yaml", *flags, **options)
    assert os.listdir(scratch) == []


def test_paths_are_the_users_own(submit, tmp_path):
    out, err = submit("--verify").communicate(timeout=120)
    assert (err, "every byte matches" in out, "[red]d to out" in out) == ("", True, True)
    assert np.array_equal(load_file(tmp_path / "here/out/rank-1.safetensors")["w"], W[:, 3:])


@pytest.mark.parametrize(
    ("number", "moment"), [(signal.SIGINT, "loader"), (signal.SIGTERM, "tensorway agent")]
)
def test_a_signal_leaves_nothing(submit, tmp_path, number, moment):
    command = submit("--repeat=999999", "--json")

    def family():
        children = psutil.Process(command.pid).children(recursive=True)
        return any(moment in " ".join(child.cmdline()) for child in running(children)) and children

    started = eventually(family, 60)
    os.killpg(command.pid, number)
    out, err = command.communicate(timeout=60)
    assert (command.returncode, err) == (128 + number, "tensorway: error: interrupted\n")
    assert json.loads(out)["destinations"] == [{"name": "[red]d", "state": "failed"}]
    eventually(lambda: not running(started), 5)
    assert sorted(os.listdir(tmp_path / "here")) == ["cluster.yaml", "job.yaml"]
