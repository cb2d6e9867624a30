"""Starts vLLM servers, and other programs that use vLLM, in processes of their own.

Importing vLLM takes most of an engine's start, so they are all forked from one process that has
done that already.
"""

import contextlib
import json
import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
import urllib.request
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["rigs.engines.preload"])
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Program:
    """Calls a function in a new process, with its output in `log`."""

    def __init__(self, log, function, *arguments, env=None):
        self.log = Path(log)
        self._process = _FORKS.Process(target=_main, args=(log, env or {}, function, arguments))
        self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def wait(self, seconds=240):
        """Waits for the function to return, and gives the output."""
        self._process.join(seconds)
        self.signal(signal.SIGKILL)
        assert self._process.exitcode == 0, self._complaints()
        return self.log.read_text()

    def _complaints(self):
        """The errors of all its processes, and the end of the output."""
        lines = re.findall(r"(?m)^(?!.* (?:INFO|WARNING) ).*\w.*", self.log.read_text())
        errors = dict.fromkeys(line for line in lines if re.search(r"\w(Error|Exception):", line))
        return "\n".join([*errors, "...", *lines[-20:]])

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.kill()  # in case it has yet to make its group
        self._process.join(30)


class Listener(Program):
    """A program that answers OpenAI's API on loopback. Its function is first given the port."""

    def __init__(self, log, function, *arguments, env=None, port=None):
        with socket.create_server(("127.0.0.1", port or 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(log, function, self.port, *arguments, env=env)

    def wait_ready(self, seconds=240):
        deadline = time.monotonic() + seconds
        while True:
            with contextlib.suppress(OSError):
                self.request("/health")
                return self
            alive = self._process.is_alive()
            assert alive and time.monotonic() < deadline, self._complaints()
            time.sleep(0.2)

    def request(self, endpoint, body=None, headers=None):
        return json.loads(self.text(endpoint, body, headers) or "null")

    def text(self, endpoint, body=None, headers=None):
        """Gives the answer to a GET, or to a POST if there is a `body`."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + endpoint, data, {"Content-Type": "application/json", **(headers or {})}
        )
        with _NO_PROXY.open(request, timeout=120) as response:
            return response.read().decode()

    def metric(self, name):
        lines = self.text("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    def generate(self, prompt, count=8, headers=None, **more):
        """Gives the greedy tokens that follow a list of tokens, and their log-probabilities."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "logprobs": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        (choice,) = self.request("/v1/completions", body | more, headers)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]


class Server(Listener):
    """`vllm serve`. `options` are its arguments, spelled as those of `vllm.LLM`."""

    def __init__(self, log, model, *, env=None, port=None, **options):
        env = {"VLLM_SERVER_DEV_MODE": "1", **(env or {})}
        super().__init__(log, _serve, str(model), options, env=env, port=port)


def _main(log, env, function, arguments):
    os.setsid()
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(env)
    # vLLM's sockets and shared files go beside the log, since a killed engine cannot remove them.
    os.environ["VLLM_RPC_BASE_PATH"] = os.environ["VLLM_CACHE_ROOT"] = str(Path(log).parent)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # An ordinary exit would wait for vLLM's processes. `kill` ends those.
    status = 1
    try:
        function(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _end_with_parent():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _serve(port, model, options):
    from vllm.entrypoints.cli.main import main

    from rigs.engines.cpu import OPTIONS

    sys.argv = ["vllm", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    for name, value in (OPTIONS | options).items():
        sys.argv.append(f"--{name.replace('_', '-')}")
        if value is not True:
            sys.argv.append(json.dumps(value) if isinstance(value, dict) else str(value))
    main()
