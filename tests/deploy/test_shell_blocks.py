"""The manual's command lines. All are parsed, and a shell runs those that need only one machine."""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from rigs.manual import PAGES, ROOT, block, blocks
from tensorway.cli.dispatch import _parser
from tensorway.core.errors import InputError
from tensorway.launch.scratch import make_scratch, reserve_port

PLACEHOLDERS = {"HOST:PORT": "host:1", "ADDRESS": "host:1", "N": "2", "SECONDS": "2"}


def spellings(line):
    """Yields a synopsis once for each choice of (this | that), with all of its [options]."""
    parts = re.split(r"\((.* \| .*?)\)", re.sub(r"[][]|\.\.\.", "", line))
    choices = [part.split(" | ") if n % 2 else [part] for n, part in enumerate(parts)]
    for chosen in itertools.product(*choices):
        words = shlex.split("".join(chosen), comments=True)
        words = itertools.takewhile(lambda word: word not in ("&", "|", ">"), words)
        yield [PLACEHOLDERS.get(word, word) for word in words]


def command_lines(page):
    """Yields each line, and whether it is complete. Prose may leave out required arguments."""
    code = "".join(blocks(page, "sh", "")).replace("\\\n", "")
    for line in re.findall(r"(?:^ *|^\w+=\S* |-- )tensorway (.*)", code, re.MULTILINE):
        yield line, True
    for line in re.findall(r"`tensorway ([^`]*)`", page.read_text()):
        yield line, False


def test_every_command_line_parses():
    refused, seen = [], set()
    for page in PAGES:
        for line, is_whole in command_lines(page):
            for words in spellings(line):
                seen.add(words[0])
                try:
                    _parser(words[0]).parse_args(words)
                except InputError as error:
                    if is_whole or not re.search("required|expected one argument", str(error)):
                        refused.append(f"{page.name}: tensorway {line}: {error}")
    assert refused == []
    assert seen >= {"agent", "coordinator", "doctor", "plan", "probe", "release", "status", "trace"}


def test_no_page_installs_the_package_from_an_index():
    """It is not on PyPI, so anyone could put another package of that name there."""
    wanted = [x for page in PAGES for x in re.findall(r"pip install ([^#`\n]*)", page.read_text())]
    assert wanted and not [x for x in wanted if re.match(r"\W?tensorway[^@]*$", x)]


class Shell:
    """Runs a page's lines in a folder of its own, and swaps their ports for free loopback ones."""

    def __init__(self, stack):
        self.folder, self._stack = make_scratch(), stack
        stack.callback(shutil.rmtree, self.folder)
        self.ports = {
            port: str(stack.enter_context(reserve_port("127.0.0.1")).getsockname()[1])
            for port in ("7450", "9400", "9401", "9410", "9411")
        }
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("TENSORWAY_", "HF_"))}
        self.env |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TENSORWAY_AGENT": str(self.folder / "agent.sock"),
            "TENSORWAY_COORDINATOR": f"127.0.0.1:{self.ports['7450']}",
            "no_proxy": "127.0.0.1",
        }

    def run(self, script):
        """Returns the standard output. Daemons stay in the background until the test ends."""
        script = re.sub(r" +# .*", "", script).replace("HOST:PORT", "HOST:7450")
        script = re.sub(r"tensorway coordinator(?!.*--listen)", r"\g<0> --listen HOST:7450", script)
        script = re.sub(r"(?m)tensorway (coordinator|agent) .*[^&\n]$", r"\g<0> &", script)
        script = re.sub(r"(HOST|0\.0\.0\.0|10\.1\.0\.1):", "127.0.0.1:", script)
        script = re.sub("|".join(self.ports), lambda port: self.ports[port[0]], script)
        script = re.sub(r"(?<=[ =])/(tmp|data|etc/tensorway)\b", str(self.folder), script)
        with (self.folder / "out").open("w") as out:
            command = ["bash", "-e", "-o", "pipefail", "-c", script]
            options = {"cwd": self.folder, "env": self.env, "process_group": 0}
            shell = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, **options)
        self._stack.callback(_kill, shell)
        assert shell.wait(120) == 0, script
        return (self.folder / "out").read_text()

    def until(self, condition):
        self.run(f"for _ in $(seq 100); do {condition} && exit; sleep 0.2; done; false")


def _kill(shell):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
    shell.wait()


@pytest.fixture
def shell():
    with contextlib.ExitStack() as stack:
        yield Shell(stack)


class Hub(BaseHTTPRequestHandler):
    """A fake of Hugging Face's hub, which serves one model under any name."""

    names = ("a.o_proj.weight", "a.down_proj.weight", "a.up_proj.weight", "norm.weight")
    model = safetensors.numpy.save({name: np.eye(8, dtype="f4") for name in names})

    def do_GET(self):
        status, body = 200, self.model
        if self.path.startswith("/api/models/"):
            body = json.dumps({"id": "a/b", "siblings": [{"rfilename": "model.safetensors"}]})
            body = body.encode()
        elif not self.path.endswith("/model.safetensors"):
            status, body = 404, b""
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"model"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub(shell):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        shell.env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        shell.env["HF_HOME"] = str(shell.folder / "hub")
        yield
        server.shutdown()


def test_the_daemons_of_the_cli_page_load_a_model_from_the_hub(shell, hub):
    shutil.copytree(ROOT / "examples", shell.folder / "examples")
    assert "every byte matches" in shell.run(block("docs/cli.md", "sh", "for node in"))
    (downloaded,) = shell.folder.glob("hub/**/model.safetensors")
    assert downloaded.read_bytes() == Hub.model


def test_the_planner_page_plans_from_the_hubs_headers_alone(shell, hub):
    shutil.copytree(ROOT / "examples", shell.folder, dirs_exist_ok=True)
    assert "gateway" in shell.run(block("docs/planner.md", "sh", "--html"))
    assert "<svg" in (shell.folder / "plan.html").read_text()
    assert not [*shell.folder.glob("hub/**/model.safetensors")]


def test_the_trl_guides_daemons_need_no_setting(shell):
    """The guide's other lines need vLLM. tests/engines runs its server and its script."""
    address = shell.env.pop("TENSORWAY_COORDINATOR")
    lines = block("docs/trl.md", "sh", "vllm serve").splitlines(keepends=True)
    shell.run("".join(line for line in lines if line.startswith("tensorway ")))
    shell.until(f"tensorway status --coordinator {address} | grep ready")


def test_daemons_started_by_hand_want_their_token(shell):
    (shell.folder / "token").write_text("a-secret-of-this-test")
    (shell.folder / "cluster.yaml").write_text("nodes: {other: {devices: [cpu:0]}}")
    shell.run(block("docs/deployment.md", "sh", "TENSORWAY_TOKEN_FILE"))
    shell.until("tensorway status --token-file token | grep ready")
    assert "token" in shell.run("! tensorway status 2>&1")


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_operations_page_watches_an_agent_with_its_own_sampler(shell):
    page = "docs/operations.md"
    (shell.folder / "mine.py").write_text(*blocks(page, "python"))
    (samplers,) = re.findall(r"`TENSORWAY_SAMPLERS=(.*?)`", (ROOT / page).read_text())
    shell.env |= {"TENSORWAY_SAMPLERS": samplers, "PYTHONPATH": str(shell.folder)}
    start, watch = blocks(page, "sh")
    shell.run(start)
    shell.until("tensorway status | grep ready")
    for sample in ('tensorway_load_average{minutes="1"}', "net_received"):
        shell.until(f"curl -s 127.0.0.1:9410/metrics | grep -F '{sample}'")
    said = shell.run(watch)
    assert "active_count" in said and "tensorway_net_received_bytes_per_second{" in said
    assert "load_average" in (shell.folder / "slow.json").read_text()
