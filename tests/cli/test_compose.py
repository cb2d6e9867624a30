"""Runs the commands of docker-compose.yml as processes on loopback, with no container engine."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from rigs.commands import TENSORWAY, eventually
from tensorway.formats.config.cluster import load_cluster
from tensorway.launch.daemon import Daemon

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_containers_have_the_cluster_files_addresses():
    for node in load_cluster(ROOT / "examples/compose-cluster.yaml").topology.nodes:
        given = {name: x["ipv4_address"] for name, x in SERVICES[node.name]["networks"].items()}
        assert {member.network: member.address for member in node.networks} == given


def find_compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            ran = subprocess.run([*command, "version", "--short"], capture_output=True, timeout=60)
            if ran.returncode == 0 and not ran.stdout.startswith(b"1."):
                return command
    pytest.skip("Docker Compose 2 or later is not installed")


def test_compose_accepts_the_file():
    command = [*find_compose(), "--profile=*", "config", "--services"]
    listed = subprocess.check_output(command, cwd=ROOT, timeout=60)
    assert set(listed.decode().split()) == set(SERVICES)


def reserve_port(stack):
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def test_the_services_run_the_demo(tmp_path):
    names = ("a.o_proj.weight", "a.down_proj.weight", "a.up_proj.weight", "norm.weight")
    save_file({name: np.eye(8, dtype="f4") for name in names}, tmp_path / "model.safetensors")
    for example in ("job.yaml", "compose-cluster.yaml"):
        text = (ROOT / "examples" / example).read_text().replace("10.201.", "127.201.")
        (tmp_path / example).write_text(re.sub(r"hf://\S+", "model.safetensors", text))

    with ExitStack() as stack:
        port, checks = reserve_port(stack), []
        for name, service in SERVICES.items():
            if "profiles" in service:
                continue
            text = re.sub(r"(0\.0\.0\.0|coordinator):7450", f"127.0.0.1:{port}", yaml.dump(service))
            text = text.replace(":7451", f":{reserve_port(stack)}")
            text = re.sub("/examples|/data", str(tmp_path), text)
            here = yaml.safe_load(re.sub(r"\$\{TENSORWAY_(\w+):-\}", r"secret \1", text))
            env = here["environment"] | {"TENSORWAY_AGENT": str(tmp_path / name[0])}
            words = shlex.split(here["command"])
            if name == "submit":
                submit = ([*TENSORWAY, *words], os.environ | env)
                continue
            stack.callback(Daemon(name, words, tmp_path / f"{name}.log", env=env).kill)
            checks.append([sys.executable, *here["healthcheck"]["test"][2:]])
        assert len(checks) == 4
        proxy = {"http_proxy": f"http://127.0.0.1:{reserve_port(stack)}"}  # It never answers.
        for check in checks:
            eventually(
                lambda c=check: not subprocess.run(c, env=proxy, capture_output=True).returncode, 60
            )
        ran = subprocess.run(submit[0], env=submit[1], capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    assert "gateway" in ran.stdout
    assert "every byte matches" in ran.stdout
