"""What the client costs on a torch module of 30,000 parameters, against the release.

The parameters are tiny, so the time is nearly all bookkeeping: listing the module's tensors, and
checking that none has been replaced.
"""

import contextlib
import importlib.util
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import tensorway as tw
from benchmarks.support.against_release import compare_with_release
from benchmarks.support.report import Result
from benchmarks.support.timing import Timer, timed

BLOCKS, LAYERS = 150, 100  # each layer has a weight and a bias
WAIT = 120
ATTACH = "An attach"


@contextlib.contextmanager
def one_node() -> Iterator[tw.Client]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "cluster.yaml")).write_text("nodes: {node: {devices: [cpu:0]}}")
        with tw.LocalCluster(file) as cluster, tw.connect(cluster.socket("node")) as client:
            yield client


@contextlib.contextmanager
def cases(torch_folder: str) -> Iterator[dict[str, Timer]]:
    sys.path.append(torch_folder)  # The release's environment has no torch, so it borrows ours.
    from torch import nn

    def large_module() -> nn.Module:
        blocks = ([nn.Linear(4, 4) for _ in range(LAYERS)] for _ in range(BLOCKS))
        return nn.Sequential(*(nn.Sequential(*layers) for layers in blocks))

    def write() -> None:
        with policy.write(next(versions)):
            pass

    def pull() -> None:
        if replica.pull("policy").wait(WAIT).bytes:
            raise RuntimeError("the pull moved bytes")

    model, engine, versions = large_module(), large_module(), itertools.count(1)
    with one_node() as client:
        policy = client.attach("policy", model)
        started = time.perf_counter()
        replica = client.attach("replica", engine)
        attach_seconds = time.perf_counter() - started
        write()
        replica.pull("policy").wait(WAIT)
        yield {
            # This goes first, because after a write the pull would have something to move.
            "A pull with nothing to move": timed(pull),
            "A write": timed(write),
            # A module can be attached for the first time only once, so each start gives one time.
            ATTACH: lambda: attach_seconds,
        }
        if not engine[-1][-1].weight.equal(model[-1][-1].weight):
            raise RuntimeError("the replica does not have the trainer's weights")


def main() -> list[Result]:
    torch_folder = Path(importlib.util.find_spec("torch").origin).parents[1]
    return [
        replace(result, at_most=1 / 1.5 if result.measure.startswith(ATTACH) else 1 / 3)
        for result in compare_with_release(cases, str(torch_folder))
    ]
