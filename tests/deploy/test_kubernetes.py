"""Checks the manifests against the API's schemas, and runs their commands on loopback.

No Kubernetes cluster or container engine runs here.
"""

import os
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import grpc
import kubernetes_validate
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rigs.commands import tensorway
from tensorway.launch.daemon import Daemon
from tensorway.launch.scratch import make_scratch, reserve_port

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/kubernetes"
FILES = {file.name: file.read_text() for file in FOLDER.glob("*.yaml")}
KUSTOMIZATION = yaml.safe_load(FILES.pop("kustomization.yaml"))


def objects(edit=str):
    return {x["kind"]: x for text in FILES.values() for x in yaml.safe_load_all(edit(text))}


def pod(manifest):
    return manifest["spec"].get("template", manifest)["spec"]


def container(manifest):
    (only,) = pod(manifest)["containers"]
    return only


@pytest.mark.parametrize("version", ["1.27", "1.37"])  # gRPC probes are stable from 1.27
def test_the_manifests_meet_the_schemas(version):
    assert set(objects()) == {"Namespace", "Deployment", "Service", "DaemonSet", "Pod"}
    for manifest in objects().values():
        kubernetes_validate.validate(manifest, version, strict=True)
    mistyped = objects(lambda text: text.replace("hostPID", "hostPid"))["Pod"]
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(mistyped, version, strict=True)


def test_the_manifests_fit_each_other_and_the_image():
    found, image = objects(), (ROOT / "Dockerfile").read_text()
    assert set(KUSTOMIZATION["resources"]) == set(FILES) - {"workload.yaml"}
    assert 'ENTRYPOINT ["tensorway"]' in image
    for daemon in (found["Deployment"], found["DaemonSet"]):
        labels = daemon["spec"]["template"]["metadata"]["labels"]
        assert daemon["spec"]["selector"]["matchLabels"] == labels
        assert (found["Service"]["spec"]["selector"] == labels) == (daemon["kind"] == "Deployment")
        user = pod(daemon)["securityContext"]
        assert user["runAsNonRoot"] and f"USER {user['runAsUser']}:{user['runAsGroup']}" in image
    for manifest in (found["Deployment"], found["DaemonSet"], found["Pod"]):
        volumes = {volume["name"] for volume in pod(manifest)["volumes"]}
        assert {mount["name"] for mount in container(manifest)["volumeMounts"]} == volumes
    (group,) = pod(found["Pod"])["securityContext"]["supplementalGroups"]
    assert f"--socket-group={group}" in container(found["DaemonSet"])["args"]
    ports = {
        port["name"]: port["containerPort"] for port in container(found["Deployment"])["ports"]
    }
    assert {x["targetPort"]: x["port"] for x in found["Service"]["spec"]["ports"]} == ports


def environment(spec):
    fields = {"spec.nodeName": "gpu-7.example", "status.hostIP": "127.0.0.2"}
    return {
        x["name"]: x.get("value") or fields[x["valueFrom"]["fieldRef"]["fieldPath"]]
        for x in spec["env"]
    }


def python(command, spec):
    assert command[0] == "python"
    env = os.environ | environment(spec)
    command = [sys.executable, *command[1:]]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=90)


def test_the_manifests_own_commands_and_probes_work(tmp_path):
    with ExitStack() as stack:
        root = make_scratch()
        stack.callback(shutil.rmtree, root)
        here = {"0.0.0.0": "127.0.0.1", "coordinator:7450": "127.0.0.1:7450"}
        here["group=10001"] = f"group={os.getgid()}"
        for port in ("7450", "7451", "7452"):
            here[port] = str(stack.enter_context(reserve_port("127.0.0.1")).getsockname()[1])
        for folder in ("/etc/tensorway", "/run/tensorway", "/data"):
            here[folder] = f"{root}{folder}"
            Path(here[folder]).mkdir(parents=True)
        (token := root / "etc/tensorway/token").write_text("secret")

        def on_this_machine(text):
            for theirs, ours in here.items():
                text = re.sub(rf"{re.escape(theirs)}\b", ours, text)
            return text

        def start(spec):
            env = environment(spec)
            words = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], x) for x in spec["args"]]
            daemon = Daemon(spec["name"], words, tmp_path / spec["name"], env=env)
            stack.callback(daemon.kill)
            return daemon

        found = objects(on_this_machine)
        coordinator, agent, workload = (
            container(found[x]) for x in ("Deployment", "DaemonSet", "Pod")
        )
        readiness = agent["readinessProbe"]["exec"]["command"]
        daemons = [start(agent)]
        assert python(readiness, agent).returncode == 1  # there is no coordinator yet
        daemons.append(start(coordinator))
        for daemon in daemons:
            daemon.wait_ready(90)

        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            with grpc.insecure_channel(
                f"127.0.0.1:{coordinator[probe]['grpc']['port']}"
            ) as channel:
                health = health_pb2_grpc.HealthStub(channel)
                answer = health.Check(health_pb2.HealthCheckRequest(), timeout=30)
            assert answer.status == answer.SERVING
        url = "http://{host}:{port}{path}".format(**agent["livenessProbe"]["httpGet"])
        with urllib.request.urlopen(url, timeout=30) as answer:
            assert answer.status == 200
        assert python(readiness, agent).returncode == 0
        ran = python(workload["command"], workload)
        assert ran.stdout == "gpu-7.example [7. 7. 7. 7.]\n", ran.stderr

        status = ("status", "--coordinator", environment(agent)["TENSORWAY_COORDINATOR"])
        assert tensorway(*status).status == 2
        assert tensorway(*status, "--token-file", token).status == 0
        for daemon in daemons:
            daemon.stop(30)
            assert daemon.returncode == 0
