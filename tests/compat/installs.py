"""Starts processes from one install of Tensorway, and proves that they ran its code."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil

TOKEN = "shared by both releases"
WAIT = 120

# Python runs this as each process starts, so it also covers the workers that daemons start.
_SITECUSTOMIZE = """
import importlib.util, os
with open(os.path.join(os.path.dirname(__file__), "origins"), "a") as file:
    print(os.getpid(), importlib.util.find_spec("tensorway").origin, file=file)
"""


class Install:
    """`python` must find the package inside `home`. Every process runs in `folder`."""

    def __init__(self, release, python, home, folder):
        self.release, self._python, self._home, self._folder = release, python, home, folder
        self._site = folder / f"site-{release}"
        self._site.mkdir()
        (self._site / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TENSORWAY_")}
        self._env = inherited | {"PYTHONPATH": str(self._site), "OPENBLAS_NUM_THREADS": "1"}

    @contextlib.contextmanager
    def python(self, *words, token=TOKEN, **pipes):
        # -P keeps the current folder and the script's folder off the module path.
        command = [self._python, "-P", *map(str, words)]
        env = self._env | {"TENSORWAY_TOKEN": token}
        with subprocess.Popen(command, cwd=self._folder, env=env, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(15)
                process.kill()

    def daemon(self, *words):
        """Its log goes to stderr, which pytest shows when a test fails."""
        return self.python("-m", "tensorway", *words, stdin=subprocess.DEVNULL)

    def command(self, *words, status=0, token=TOKEN):
        """Gives what it printed."""
        with self.python("-m", "tensorway", *words, token=token, stdout=subprocess.PIPE) as process:
            output, _ = process.communicate(timeout=WAIT)
        assert process.returncode == status, output
        self.check_runs(process.pid)
        return output

    @contextlib.contextmanager
    def client(self):
        """Gives a function that calls a method of a set in `client_process.py`."""
        program = Path(__file__).with_name("client_process.py")
        with self.python(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

            def call(name, method, **arguments):
                line = json.dumps([name, method, arguments], default=str)
                print(line, file=process.stdin, flush=True)
                answer = json.loads(process.stdout.readline())
                assert "error" not in answer, f"the client of {self.release}: {answer['error']}"
                self.check_runs(process.pid)
                return answer.get("value")

            yield call

    def check_runs(self, *pids):
        lines = (self._site / "origins").read_text().splitlines()
        origins = dict(line.split(" ", 1) for line in lines)
        assert {str(pid) for pid in pids} <= origins.keys(), "a process did not say what it runs"
        strays = {each for each in origins.values() if not Path(each).is_relative_to(self._home)}
        assert not strays, f"a process of release {self.release} ran {strays}"

    def check_runs_with_children(self, process):
        children = psutil.Process(process.pid).children(recursive=True)
        assert children
        self.check_runs(process.pid, *(child.pid for child in children))
