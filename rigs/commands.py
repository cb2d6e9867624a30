"""Runs the `tensorway` command for tests, and checks on the processes that it leaves."""

import contextlib
import io
import json
import subprocess
import sys
import time
from typing import NamedTuple

import psutil
import yaml

from tensorway.cli.main import main

TENSORWAY = [sys.executable, "-m", "tensorway"]


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def tensorway(*words):
    """Runs the command in this process, which is quicker than starting an interpreter."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(word) for word in words])
    return CommandResult(status, out.getvalue(), err.getvalue())


class JobRunner:
    """Writes job files into `data`, the agents' data folder, and runs them on `cluster`."""

    def __init__(self, cluster, data):
        self.cluster = cluster
        self.data = data

    def run(self, *words):
        return tensorway(*words, "--coordinator", self.cluster.coordinator)

    def job(self, source, *destinations, **more):
        path = self.data / "job.yaml"
        job = {"source": source, "destinations": list(destinations), **more}
        path.write_text(yaml.safe_dump(job, sort_keys=False))
        return path

    def submit(self, source, *destinations, flags=(), **more):
        job = self.job(source, *destinations, **more)
        return self.run("submit", job, "--json", "--wait=0", *flags)

    def sets(self):
        return sorted(each["name"] for each in self.run("status", "--json").json["sets"])


def spawn(*words, **options):
    """Starts the command as a child process, with its output piped."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*TENSORWAY, *map(str, words)], **pipes | options)


def eventually(condition, seconds=30):
    """Polls `condition` until it gives a true value, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def running(processes):
    """Returns those of the psutil processes that have not ended. A zombie counts as ended."""
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive
