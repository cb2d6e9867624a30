"""Uses an installed Tensorway as a newcomer would, touching each of its dependencies.

Its argument is the examples folder. With --hub the `hf` extra is installed; otherwise none is.
"""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import ml_dtypes
import numpy as np

import tensorway as tw
from tensorway.launch.scratch import reserve_port

EXAMPLES = Path(sys.argv[1])
CLUSTER = EXAMPLES / "cluster.yaml"
JOB = """
source:
  name: made-up
  devices: [trainer/cpu:0, trainer/cpu:1, trainer/cpu:2]
  tensors: {w: {shape: [1000, 1001], dtype: float32}}
  layout: {"*": 0}
destinations:
  - {name: copy, devices: [serve/cpu:0, serve/cpu:1], layout: {"*": 1}, dtype: bfloat16, save: out}
"""


def tensorway(*words, status=0):
    command = [Path(sys.executable).with_name("tensorway"), *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr if status else done.stdout


def run_job(job, coordinator):
    report = json.loads(tensorway("submit", job, coordinator, "--verify", "--json"))
    assert report["state"] == "done" and report["verified"], report
    assert {hop["to"] for hop in report["traffic"]} == {"gateway", "serve"}, report


def copy_arrays(cluster):
    whole = np.random.default_rng(0).standard_normal((64, 48), np.float32)
    with tw.connect(cluster.socket("trainer")) as near, tw.connect(cluster.socket("serve")) as far:
        with near.attach("policy", {"w": whole}).write(version=1):
            whole *= 2
        columns = far.empty((64, 8), "bfloat16")
        rollout = far.attach("rollout", {"w": tw.Shard(columns, shape=(64, 48), offset=(0, 5))})
        rollout.pull("policy").wait(timeout=60)
        assert columns.tobytes() == whole[:, 5:13].astype(ml_dtypes.bfloat16).tobytes()


def check_extras_are_named(coordinator):
    from tensorway.memory.cuda import DeviceBuffer

    assert "tensorway[hf]" in tensorway("submit", EXAMPLES / "job.yaml", coordinator, status=2)
    users = {
        "ray": tw.RayCluster,
        "torch": tw.TorchrunCluster,
        "cuda13": lambda: DeviceBuffer.allocate("GPU-0", 1),
    }
    for extra, use in users.items():
        try:
            use()
        except tw.TensorwayError as error:
            assert f"tensorway[{extra}]" in str(error), error
        else:
            raise AssertionError(f"it ran without the extra {extra}")


def main():
    assert Path(tw.__file__).is_relative_to(sys.prefix), tw.__file__
    Path("job.yaml").write_text(JOB)
    http = f"127.0.0.1:{(port := reserve_port('127.0.0.1')).getsockname()[1]}"
    with port, tw.LocalCluster(CLUSTER, coordinator_args=[f"--http={http}"]) as cluster:
        coordinator = f"--coordinator={cluster.coordinator}"
        run_job("job.yaml", coordinator)
        assert Path("out/rank-1.safetensors").stat().st_size > 1000 * 500 * 2
        copy_arrays(cluster)
        assert "gateway" in tensorway("status", coordinator)
        assert "gateway" in tensorway("plan", "job.yaml", coordinator, "--html=plan.html")
        assert "<svg" in Path("plan.html").read_text()
        with urllib.request.urlopen(f"http://{http}/metrics", timeout=30) as metrics:
            assert b"tensorway_" in metrics.read()
        if "--hub" in sys.argv:
            run_job(EXAMPLES / "job.yaml", coordinator)
        else:
            check_extras_are_named(coordinator)


if __name__ == "__main__":
    main()
