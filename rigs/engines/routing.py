"""Sends requests to a prefill server and then to a decode server."""

import runpy
import sys

from rigs.engines.processes import Listener
from rigs.manual import ROOT


def prefill(server, prompt):
    """Has the server compute a prompt, and gives the `kv_transfer_params` for decode."""
    asked = {"do_remote_decode": True, "do_remote_prefill": False}
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "kv_transfer_params": asked}
    return server.request("/v1/completions", body)["kv_transfer_params"]


class Router(Listener):
    """`examples/vllm_router.py`, in front of two servers."""

    def __init__(self, log, first, second):
        super().__init__(log, _route, first.url, second.url)


def _route(port, first, second):
    sys.argv[1:] = ["--prefill", first, "--decode", second, "--port", str(port)]
    runpy.run_path(str(ROOT / "examples/vllm_router.py"), run_name="__main__")
