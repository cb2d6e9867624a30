"""The runner of `make gpu-check`, with stages that need no GPU."""

import socket
import sys
from pathlib import Path

import psutil

from rigs.commands import eventually
from rigs.doubles import uuid_of
from rigs.gpu.check import ROOT, STAGES, Stage, check


def stage(name, code, seconds=60):
    return Stage(name, [sys.executable, "-c", code], seconds)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_goes_on_after_a_failure_and_ends_what_a_stage_left(tmp_path):
    report, pid = tmp_path / "report", tmp_path / "pid"
    warn = "echo 'box:1:2 [0] init.cc:3 NCCL WARN no space' > $NCCL_DEBUG_FILE; echo why; exit 3"
    stages = [
        Stage("fails", ["sh", "-c", warn], 60),
        Stage("hangs", ["sh", "-c", f"sleep 600 & echo $! > {pid}; wait"], 1),
        stage("works", "print('measured')"),
    ]
    assert not check(stages, report)
    text = report.read_text()
    for part in ("fails: FAILED with status 3", "hangs: FAILED to end in 1 s", "works: passed"):
        assert part in text
    assert "why\nNCCL says: no space" in text and "measured" in text and "numpy" in text
    eventually(lambda: has_ended(int(pid.read_text())))
    assert check(stages[2:], report)


def test_the_report_names_no_secret_and_no_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWAY_TOKEN", "made-up-token")
    monkeypatch.setenv("NCCL_PLUGIN_API_KEY", "made-up-key")
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5")
    monkeypatch.setenv("UNRELATED", "not-printed")
    hidden = ["made-up-token", "ann:word", "203.0.113.7", uuid_of(0), socket.gethostname()]
    hidden += [str(ROOT), str(Path.home())]
    shown = f"https://ann:word@example.invalid 203.0.113.7:80 {' '.join(hidden[:1] + hidden[3:])}"
    check([stage("tells", f"print({shown!r}, '127.0.0.1:80 12.9.1.4')")], tmp_path / "report")
    text = (tmp_path / "report").read_text()
    assert not [each for each in (*hidden, "made-up-key", "not-printed") if each in text]
    assert "NCCL_IB_HCA=mlx5" in text and "127.0.0.1:80 12.9.1.4" in text


def test_every_stage_names_files_that_exist():
    paths = [w.rpartition("=")[2] for each in STAGES for w in each.command if "tests/" in w]
    assert len(paths) == 4 and all((ROOT / path).exists() for path in paths)
