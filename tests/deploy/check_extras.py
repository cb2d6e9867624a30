"""`make check-extras`: runs each extra's tests on its oldest and its newest versions.

Each case gets an environment of its own, which takes Tensorway from this checkout.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from tests.deploy.check_package import ENVIRONMENT, ROOT, oldest_of, run

NEEDS_TORCH = "tests/gpu/test_order.py::test_a_mapped_storage_outlives_its_tensors_hold_on_it"
GPU_TESTS = ["tests/gpu", "tests/deploy/nccl_wheel.py", f"--deselect={NEEDS_TORCH}"]
# Each extra's tests, and the other packages that those tests import.
EXTRAS = {
    "torch": (["tests/torch_side", "tests/deploy/test_torchrun.py"], ["transformers"]),
    "ray": (["tests/deploy/test_ray.py"], []),
    "cuda12": (GPU_TESTS, []),
    "cuda13": (GPU_TESTS, []),
}
TOOLS = ["hypothesis", "pytest", "pytest-timeout", "safetensors"]
CASES = [f"{extra}-{age}" for extra in EXTRAS for age in ("oldest", "newest")]


def install(folder, extra, age):
    """Installs the extra into a new environment, and returns the versions that it got."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"][extra]
    wanted = oldest_of(declared) if age == "oldest" else declared
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=ROOT)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    others = [*project["dependencies"], *TOOLS, *EXTRAS[extra][1]]
    run(*pip, "install", "--quiet", "--upgrade", "--no-compile", *wanted, *others, cwd=folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "tensorway.pth").write_text(str(ROOT))
    names = [re.split("[<>=]", each)[0] for each in declared]
    found = json.loads(run(*pip, "list", "--format=json", cwd=folder))
    return ", ".join(f"{x['name']} {x['version']}" for x in found if x["name"] in names)


def check(case, folder):
    extra, age = case.split("-")
    started, versions = time.monotonic(), install(folder, extra, age)
    print(f"{case}: {versions}", flush=True)
    command = [folder / "bin/python", "-m", "pytest", "-q", *EXTRAS[extra][0]]
    # Without bytecode, each of the tests' processes would compile torch or Ray again.
    env = ENVIRONMENT | {"PYTHONDONTWRITEBYTECODE": ""}
    passed = subprocess.run(command, cwd=ROOT, env=env, timeout=1800).returncode == 0
    print(f"{case}: {'ok' if passed else 'FAILED'}, {time.monotonic() - started:.0f} s", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"extras, or any of {', '.join(CASES)}")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the environments for reuse")
    args = parser.parse_args()
    if unknown := set(args.cases) - {*CASES, *EXTRAS}:
        parser.error(f"there is no case {min(unknown)}")
    failed = []
    for case in CASES:
        if not args.cases or {case, case.split("-")[0]} & {*args.cases}:
            with tempfile.TemporaryDirectory() as scratch:
                if not check(case, Path(args.keep or scratch).absolute() / case):
                    failed.append(case)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
