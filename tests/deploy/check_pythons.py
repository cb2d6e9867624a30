"""`make check-pythons`: runs `make demo` and the client's tests on conda-forge's Pythons.

Each Python gets its own copy of the working tree, so it builds the kernel with its own compiler
flags. The interpreters and the packages stay in `.venv-pythons` for the next run.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time

from tests.deploy.check_package import ENVIRONMENT, ROOT, run

KEPT = ROOT / ".venv-pythons"
CHANNEL = ("--override-channels", "--channel=conda-forge")
TESTS = ["tests/client", "tests/deploy/test_interpreter.py"]
# torch is several GB for each Python, so these two are left to `make test`.
NEED_TORCH = [
    "tests/client/test_arena.py::test_a_version_outlives_the_storage_that_a_tensor_drops",
    "tests/client/test_prefill_decode.py",
]


def newest_version():
    """Such as "3.15". A release candidate does not count."""
    found = json.loads(run("micromamba", "search", "--json", *CHANNEL, "python", cwd=ROOT))
    versions = [each["version"] for each in found["result"]["pkgs"]]
    stable = [each.split(".") for each in versions if re.fullmatch(r"\d+\.\d+\.\d+", each)]
    return "{}.{}".format(*max((int(major), int(minor)) for major, minor, _ in stable))


def install_python(version, prefix):
    python = prefix / "bin/python"
    if not python.exists():
        create = ("micromamba", "create", "--yes", "--quiet", *CHANNEL, "--prefix", prefix)
        run(*create, f"python={version}", cwd=ROOT)
    if run(python, "-c", "import sys; print(sys.abiflags)", cwd=prefix).strip():
        sys.exit(f"{python} is a free-threaded or a debug build, and we check the usual one")
    return python


def copy_working_tree(checkout):
    """Replaces everything in `checkout` but the packages in its `.venv`."""
    for old in checkout.glob("*"):
        if old.is_symlink() or old.is_file():
            old.unlink()
        elif old.name != ".venv":
            shutil.rmtree(old)
    (checkout / ".venv/.base").unlink(missing_ok=True)  # so that make builds the kernel again
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in run(*listing, cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():  # git still lists a file whose removal is not staged
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, checkout / name, follow_symlinks=False)


def check(version):
    started, checkout = time.monotonic(), KEPT / version / "checkout"
    python = install_python(version, KEPT / version / "conda")
    title = f"conda-forge's {run(python, '--version', cwd=ROOT).strip()}"
    print(title, flush=True)
    copy_working_tree(checkout)
    commands = [
        ["make", "--silent", "demo", f"PYTHON={python}"],
        [".venv/bin/pip", "install", "--quiet", "pytest", "pytest-timeout"],
        [".venv/bin/pytest", "-q", *TESTS, *(f"--deselect={test}" for test in NEED_TORCH)],
    ]
    # If a dependency has no wheel for this Python yet, pip names it at once and compiles nothing.
    environment = ENVIRONMENT | {"PIP_ONLY_BINARY": ":all:", "PYTHONDONTWRITEBYTECODE": ""}
    passed = all(
        subprocess.run(command, cwd=checkout, env=environment, timeout=900).returncode == 0
        for command in commands
    )
    print(
        f"{title}: {'ok' if passed else 'FAILED'}, {time.monotonic() - started:.0f} s", flush=True
    )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", help="by default, 3.12 and the newest")
    versions = parser.parse_args().versions
    if not shutil.which("micromamba"):
        print("SKIPPED: the check on conda-forge's Pythons needs micromamba on the PATH")
        return
    if failed := [each for each in versions or ("3.12", newest_version()) if not check(each)]:
        sys.exit(f"failed on Python {', '.join(failed)}")


if __name__ == "__main__":
    main()
