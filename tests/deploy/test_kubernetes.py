"""Checks the manifests against the API's schemas, and runs their commands on loopback.

No Kubernetes cluster or container engine runs here.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from rigs.commands import tensorway
from rigs.telemetry.probes import fetch
from tensorway import InputError
from tensorway.cli.dispatch import _parser
from tensorway.launch.daemon import Daemon
from tensorway.launch.scratch import make_scratch, reserve_port

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/kubernetes"
FILES = {file.name: file.read_text() for file in FOLDER.glob("*.yaml")}
NODE_IP = "127.0.0.2"
KUSTOMIZATION = yaml.safe_load(FILES.pop("kustomization.yaml"))


def objects(edit=str):
    return {x["kind"]: x for text in FILES.values() for x in yaml.safe_load_all(edit(text))}


def pod(manifest):
    return manifest["spec"].get("template", manifest)["spec"]


def container(manifest):
    (only,) = pod(manifest)["containers"]
    return only


@pytest.mark.parametrize("version", ["1.27", "1.37"])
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


def build(components, folder):
    """Returns the agent's pod template, with these components turned on, and all the objects."""
    if not shutil.which("kubectl"):
        pytest.skip("kubectl is not installed")
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    text = (folder / "kustomization.yaml").read_text()
    (folder / "kustomization.yaml").write_text(
        re.sub(f"# (- components/({components}))", r"\1", text)
    )
    # Some builds of kubectl first ask the cluster for its version, so it gets one that is absent.
    with reserve_port("127.0.0.1") as absent:
        server = f"--server=http://127.0.0.1:{absent.getsockname()[1]}"
        command = ["kubectl", "kustomize", server, f"--kubeconfig={os.devnull}", folder]
        found = {
            x["kind"]: x for x in yaml.safe_load_all(subprocess.check_output(command, timeout=60))
        }
    kubernetes_validate.validate(found["DaemonSet"], "1.27", strict=True)
    return found["DaemonSet"], found


def flags_of(agent):
    return _parser("agent").parse_args(container(agent)["args"])


def test_agents_get_gpus_and_rdma_or_do_not_start(tmp_path):
    agent = objects()["DaemonSet"]
    assert pod(agent)["runtimeClassName"] == "nvidia" and flags_of(agent).require_gpu
    agent, found = build("rdma|nri|prometheus", tmp_path)
    assert "runtimeClassName" not in pod(agent) and flags_of(agent).require_rdma
    assert agent["spec"]["template"]["metadata"]["annotations"] == {
        f"nvidia.cdi.k8s.io/container.{container(agent)['name']}": "management.nvidia.com/gpu=all"
    }
    user = container(agent)["securityContext"]
    assert (user["runAsUser"], user["capabilities"]) == (0, {"add": ["IPC_LOCK"], "drop": ["ALL"]})
    assert pod(agent)["initContainers"][0]["command"][1] == "0:10001"
    assert list(container(agent)["resources"]["limits"]) == ["rdma/rdma_shared_device_a"]

    monitor = found["PodMonitor"]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    for daemon in (agent, found["Deployment"]):
        assert (
            monitor["selector"]["matchLabels"].items()
            < daemon["spec"]["selector"]["matchLabels"].items()
        )
        assert endpoint["port"] in [port["name"] for port in container(daemon)["ports"]]
        (secret,) = [x for x in container(daemon)["env"] if x["name"] == "TENSORWAY_METRICS_TOKEN"]
        assert (
            endpoint["authorization"]["credentials"].items()
            < secret["valueFrom"]["secretKeyRef"].items()
        )


def test_agents_can_do_without_gpus(tmp_path):
    agent, _ = build("no-gpu", tmp_path)
    assert not {"runtimeClassName", "nodeSelector"} & pod(agent).keys()
    assert not flags_of(agent).require_gpu
    assert "NVIDIA_VISIBLE_DEVICES" not in environment(container(agent))


def environment(spec):
    def value_from(source):
        fields = {"spec.nodeName": "gpu-7.example", "status.hostIP": NODE_IP}
        return fields[source["fieldRef"]["fieldPath"]] if "fieldRef" in source else "for metrics"

    return {x["name"]: x.get("value") or value_from(x["valueFrom"]) for x in spec["env"]}


def address_of(spec, port):
    """Where the kubelet and Prometheus reach a container's named port."""
    (number,) = [each["containerPort"] for each in spec["ports"] if each["name"] == port]
    return NODE_IP if spec["name"] == "agent" else "127.0.0.1", number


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
            env = environment(spec) | {"CUDA_VISIBLE_DEVICES": ""}
            words = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], x) for x in spec["args"]]
            daemon = Daemon(spec["name"], words, tmp_path / spec["name"], env=env)
            stack.callback(daemon.kill)
            return daemon

        found = objects(on_this_machine)
        coordinator, agent, workload = (
            container(found[x]) for x in ("Deployment", "DaemonSet", "Pod")
        )
        readiness = agent["readinessProbe"]["exec"]["command"]
        # This machine's GPUs, if it has any, are hidden.
        daemons = [start(agent | {"args": [x for x in agent["args"] if x != "--require-gpu"]})]
        assert python(readiness, agent).returncode == 1  # there is no coordinator yet
        daemons.append(start(coordinator))
        for daemon in daemons:
            daemon.wait_ready(90)

        for probe in ("startupProbe", "readinessProbe"):
            port = coordinator[probe]["tcpSocket"]["port"]
            socket.create_connection(address_of(coordinator, port), 30).close()
        for spec in (coordinator, agent):
            probe = spec["livenessProbe"]["httpGet"]
            assert fetch(address_of(spec, probe["port"]), probe["path"])[0] == 200
            assert fetch(address_of(spec, "http"), "/metrics", token="for metrics")[0] == 200
        assert python(readiness, agent).returncode == 0
        ran = python(workload["command"], workload)
        assert ran.stdout == "gpu-7.example [7. 7. 7. 7.]\n", ran.stderr

        status = ("status", "--coordinator", environment(agent)["TENSORWAY_COORDINATOR"])
        assert tensorway(*status).status == 2
        assert tensorway(*status, "--token-file", token).status == 0
        daemons[0].stop(30)
        with pytest.raises(InputError, match=r"'gpu-7\.example' has no GPU: .*runtimeClassName"):
            start(agent).wait_ready(90)
        daemons[1].stop(30)
        assert [daemon.returncode for daemon in daemons] == [0, 0]
