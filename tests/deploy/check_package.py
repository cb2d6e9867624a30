"""`make check-package`: builds the last commit, installs it three ways, and runs each install.

The wheel gets the oldest versions that pyproject.toml declares, and the other two the newest.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
LINKED = ("backends", "coordinator", "nodeagent", "planner", "protos")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    words = list(map(str, command))
    done = subprocess.run(
        words, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, timeout=900
    )
    if done.returncode:
        sys.exit(f"failed: {' '.join(words)}\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def oldest(clone, extra):
    project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
    return oldest_of(project["dependencies"] + project["optional-dependencies"][extra])


def oldest_of(declared):
    if unbounded := [each for each in declared if ">=" not in each]:
        sys.exit(f"declare the oldest version of {unbounded}")
    return [each.replace(">=", "==") for each in declared]


def check_contents(clone, sdist, wheel):
    tracked = set(run("git", "ls-files", "tensorway", *LINKED, cwd=clone).split())
    sources = {name for name in tracked if not (clone / name).is_symlink()}
    wanted = {"tensorway/" + name.removeprefix("tensorway/") for name in sources}
    wanted = {name for name in wanted if not name.endswith(".c")}
    wanted |= {"tensorway/py.typed", "tensorway/backends/kernel/_native.abi3.so"}
    wanted.add("tensorway/memory/_record.abi3.so")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    if missing := wanted - shipped:
        sys.exit(f"the wheel lacks {sorted(missing)}")
    if strays := [name for name in shipped if not name.startswith("tensorway/")]:
        sys.exit(f"the wheel installs outside its package: {strays}")
    with tarfile.open(sdist) as archive:
        if links := [each.name for each in archive if each.issym()]:
            sys.exit(f"the sdist holds symbolic links: {links}")


def check_install(folder, clone, requirements, *options):
    started = time.monotonic()
    folder.mkdir()
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--quiet", "--no-compile", *requirements, cwd=folder)
    user = Path(__file__).with_name("installed_user.py")
    run(python, "-I", user, clone / "examples", *options, cwd=folder)
    print(f"{folder.name}: ok, {time.monotonic() - started:.0f} s", flush=True)


def main():
    if run("git", "status", "--porcelain", cwd=ROOT):
        print("note: this checks the last commit, without your uncommitted changes", flush=True)
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as pool:
        top = Path(name)
        run("git", "clone", "--quiet", ROOT, clone := top / "clone", cwd=top)
        checks = [pool.submit(check_install, top / "git", clone, [f"git+{clone.as_uri()}"])]
        run(sys.executable, "-m", "build", "--outdir", top, clone, cwd=top)
        (sdist,), (wheel,) = top.glob("*.tar.gz"), top.glob("*.whl")
        check_contents(clone, sdist, wheel)
        requirements = [wheel, *oldest(clone, "hf")]
        checks.append(pool.submit(check_install, top / "wheel", clone, requirements, "--hub"))
        checks.append(pool.submit(check_install, top / "sdist", clone, [sdist]))
        for check in checks:
            check.result()


if __name__ == "__main__":
    main()
