"""Runs small verified copies on a temporary local cluster, for `tensorway doctor`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorway.cli.checks.libraries import CheckState, Finding
from tensorway.core.errors import TensorwayError
from tensorway.core.units import format_size
from tensorway.launch.local import LocalCluster
from tensorway.nodeagent.hardware.gpus import find_gpus, find_peer_access

_TIMEOUT = 120.0
_NCCL_ADVICE = "check the NCCL_* variables, and that /dev/shm has room"
_WARNINGS_SHOWN = 3


class _CopyCheck(NamedTuple):
    name: str
    source: str
    destination: str
    advice: str


def check_copies(gpus: Sequence[str]) -> Iterator[Finding]:
    """Copies between the host and the first two of these GPUs, or else within the host."""
    nodes = {"one": [*gpus[:2], "cpu:0"], "two": [*gpus[:1]] or ["cpu:0"]}
    with tempfile.TemporaryDirectory() as folder:
        described = {"nodes": {name: {"devices": devices} for name, devices in nodes.items()}}
        Path(folder, "cluster.yaml").write_text(json.dumps(described))
        # NCCL returns only an error code, and gives the reason in its log. The workers' logs are
        # removed with the cluster, so NCCL is told to log here.
        env = {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": str(Path(folder, "nccl.%p"))}
        try:
            with LocalCluster(Path(folder, "cluster.yaml"), data_dir=folder, env=env) as cluster:
                for check in _copy_checks(gpus):
                    finding = _run_copy(check, cluster.coordinator, Path(folder, "job.yaml"))
                    if finding.state is CheckState.FAILED:
                        yield _with_nccl_warnings(finding, Path(folder))
                        # Each later check depends on what this one tested, so it would fail too.
                        break
                    yield finding
        except TensorwayError as error:
            yield Finding("agents", CheckState.FAILED, str(error))


def _with_nccl_warnings(finding: Finding, folder: Path) -> Finding:
    logs = (path.read_text(errors="replace") for path in sorted(folder.glob("nccl.*")))
    messages = (line.partition("NCCL WARN")[2].strip() for log in logs for line in log.splitlines())
    if warnings := list(dict.fromkeys(filter(None, messages)))[:_WARNINGS_SHOWN]:
        return finding._replace(detail=f"{finding.detail}. NCCL says: {'; '.join(warnings)}")
    return finding


def _copy_checks(gpus: Sequence[str]) -> Iterator[_CopyCheck]:
    if not gpus:
        yield _CopyCheck("host copy", "one/cpu:0", "two/cpu:0", "allow connections on loopback")
        return
    first = f"one/{gpus[0]}"
    advice = "run clients and the agent in one PID and one IPC namespace (--pid=host --ipc=host)"
    yield _CopyCheck("CUDA IPC", first, first, advice)
    yield _CopyCheck("host to GPU", "one/cpu:0", first, advice)
    yield _CopyCheck("NCCL between agents", first, f"two/{gpus[0]}", _NCCL_ADVICE)
    if find_peer_access([gpu for gpu in find_gpus() if gpu.name in gpus[:2]]):
        advice = "see nvidia-smi topo -p2p r, and whether an IOMMU or PCIe ACS blocks peer access"
        yield _CopyCheck("peer read", first, f"one/{gpus[1]}", advice)
    elif len(gpus) > 1:
        yield _CopyCheck("NCCL between GPUs", first, f"one/{gpus[1]}", _NCCL_ADVICE)


def _run_copy(check: _CopyCheck, coordinator: str, path: Path) -> Finding:
    tensors = {"w": {"shape": [512, 1024], "dtype": "float32"}}
    job = {
        "source": {"name": "from", "devices": [check.source], "tensors": tensors},
        "destinations": [{"name": "to", "devices": [check.destination], "dtype": "bfloat16"}],
    }
    path.write_text(json.dumps(job))
    words = ["submit", str(path), "--coordinator", coordinator, "--verify", "--json"]
    try:
        ran = subprocess.run(
            [sys.executable, "-m", "tensorway", *words], capture_output=True, timeout=_TIMEOUT
        )
        report = json.loads(ran.stdout)
    except subprocess.TimeoutExpired:
        report = {"error": f"it did not end in {_TIMEOUT:g} s"}
    except ValueError:
        report = {"error": ran.stderr.decode(errors="replace").strip()[-500:]}
    if not report.get("verified"):
        return Finding(check.name, CheckState.FAILED, str(report["error"]), check.advice)
    return Finding(
        check.name, CheckState.OK, f"{format_size(report['bytes'])} copied, cast and verified"
    )
