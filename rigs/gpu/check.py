"""`make gpu-check`: runs every check that needs a GPU, and writes one report to send to us.

A stage that fails or runs out of time does not stop the others. The report leaves out secrets, and
whatever names the machine or its user.
"""

import argparse
import contextlib
import getpass
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
_MOST_CHARACTERS = 60_000  # of one stage's output
_PACKAGES = re.compile(r"tensorway|torch|cupy|cuda|nvidia|numpy|grpcio|protobuf", re.IGNORECASE)
_SETTINGS = re.compile(r"NCCL_|CUDA_|PYTORCH_|TENSORWAY_MAX_")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH|COOKIE", re.IGNORECASE)
_SHORTEST_SECRET = 6  # a shorter value is a flag or a number, and would match everywhere
_PATTERNS = {
    "credentials": r"(?<=://)[^/\s@]+(?=@)",
    "uuid": r"(?<=GPU-)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    # Only an address with a port, because a version such as 12.9.1.4 looks like one without.
    "address": r"(?<![\d.])(?!127\.)\d{1,3}(\.\d{1,3}){3}(?=[:<]\d)",
}


class Stage(NamedTuple):
    name: str
    command: list[str]
    seconds: float


def _python(*words):
    return [sys.executable, "-m", *words]


def _pytest(*words):
    return _python("pytest", "-q", "-rs", "--tb=short", "--timeout=90", "-k", "hardware", *words)


_KILLED_PEER = "tests/gpu/test_killed_peer.py"
STAGES = [
    Stage("nvidia-smi", ["sh", "-c", "nvidia-smi -L && nvidia-smi topo -m"], 30),
    Stage("doctor", _python("tensorway", "doctor", "--require-gpu"), 150),
    Stage("tests", _pytest("tests/gpu", f"--ignore={_KILLED_PEER}"), 300),
    Stage("killed peer", _pytest(_KILLED_PEER), 120),
    Stage("conformance", _pytest("--maxfail=10", "tests/conformance"), 600),
    Stage("benchmarks", _python("benchmarks", "gpu"), 300),
]


def run_stage(stage, folder):
    """Returns "passed" or why not, and what the stage printed and NCCL logged."""
    folder.mkdir()
    logging = {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": str(folder / "nccl.%p")}
    # A file, because a pipe would stay open for as long as any daemon that the stage left behind.
    with open(folder / "output", "wb") as output:
        process = subprocess.Popen(
            stage.command,
            cwd=ROOT,
            env=os.environ | logging | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = process.wait(stage.seconds)
        outcome = f"FAILED with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        outcome = f"FAILED to end in {stage.seconds:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    logs = (path.read_text(errors="replace") for path in sorted(folder.glob("nccl.*")))
    warnings = (line.partition("NCCL WARN")[2] for log in logs for line in log.splitlines())
    said = "".join(f"NCCL says:{each}\n" for each in dict.fromkeys(warnings) if each)
    return outcome, (folder / "output").read_text(errors="replace") + said


def describe_machine():
    packages = {f"{p.name} {p.version}" for p in distributions() if _PACKAGES.match(p.name or "")}
    settings = (f"{name}={value}" for name, value in os.environ.items() if _SETTINGS.match(name))
    driver = Path("/proc/driver/nvidia/version")
    lines = [f"Linux {os.uname().release} on {os.uname().machine}", f"Python {sys.version}"]
    lines += driver.read_text().splitlines()[:1] if driver.exists() else []
    return "\n".join([*lines, *sorted(packages), *sorted(settings)])


def redact(text):
    """Removes the values of secret variables, and the machine's and user's names and addresses."""
    for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    for kind, pattern in _PATTERNS.items():
        text = re.sub(pattern, f"<{kind}>", text)
    interfaces = psutil.net_if_addrs().values()
    own = (each.address.partition("%")[0] for addresses in interfaces for each in addresses)
    names = {str(ROOT): "checkout", str(Path.home()): "home"}
    names |= {address: "address" for address in own if address not in ("127.0.0.1", "::1")}
    names |= dict.fromkeys((socket.gethostname(), socket.gethostname().partition(".")[0]), "host")
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "user"
    for name, kind in names.items():
        if len(name) > 1:
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", f"<{kind}>", text)
    return text


def check(stages, report):
    """Returns whether every stage passed. The report is written anew after each of them."""
    summary, sections, all_passed = [], [f"## Machine\n{redact(describe_machine())}"], True
    with tempfile.TemporaryDirectory() as folder:
        for number, stage in enumerate(stages):
            print(f"Running {stage.name}, for up to {stage.seconds:g} s", flush=True)
            began = time.monotonic()
            outcome, output = run_stage(stage, Path(folder, str(number)))
            all_passed &= outcome == "passed"
            summary.append(f"{stage.name}: {outcome} ({time.monotonic() - began:.0f} s)")
            print(output[-4000:], summary[-1], sep="\n", end="\n\n", flush=True)
            sections.append(f"## {stage.name}\n{redact(output)[-_MOST_CHARACTERS:]}")
            report.write_text("\n\n".join(["# Tensorway GPU check", "\n".join(summary), *sections]))
    print(*summary, f"The report is in {report}. Read it before you send it.", sep="\n")
    return all_passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m rigs.gpu.check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), metavar="FILE")
    sys.exit(not check(STAGES, parser.parse_args().report))
