"""Weight updates of a `vllm serve`: a whole update, the pause on a slow link, and TRL's GRPO."""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

import tensorway as tw
from benchmarks.support import shaped_links
from benchmarks.support.report import Result
from benchmarks.support.timing import Timer, timed
from rigs import netns
from rigs.engines import grpo, models
from rigs.engines.processes import Program, Server
from tensorway.adapters.vllm import Updater
from tensorway.core.cluster.topology import Topology

OPTIONS = {"weight_transfer_config": {"backend": "tensorway"}, "dtype": "bfloat16"}


class Trainer:
    """A model of 30 MB a layer. Each version makes the engine answer with another token."""

    def __init__(self, client: tw.Client, layers: int) -> None:
        sizes = {"hidden_size": 1024, "intermediate_size": 3840, "num_hidden_layers": layers}
        with torch.device("meta"):
            model = models.dense(**sizes, num_attention_heads=8, num_key_value_heads=4)
        self.model = model.to(torch.bfloat16).to_empty(device="cpu").requires_grad_(False)
        for parameter in self.model.parameters():
            parameter.fill_(0.01)
        self.nbytes = sum(parameter.nbytes for parameter in self.model.parameters())
        self._client, self._policy = client, client.attach("policy", self.model)
        self._versions = itertools.count(3)

    def timer(self, server: Server, update: Callable[[int], float]) -> Timer:
        """`update` is given each new version, and returns the seconds that count."""

        def run() -> float:
            with self._policy.write(version := next(self._versions)):
                self.model.lm_head.weight.zero_()[version] = 1
            seconds = update(version)
            assert server.generate([1], 1)[0] == [version]
            return seconds

        return run

    def updater(self, server: Server, prefetch: bool) -> Updater:
        return Updater(self._client, "policy", {"engine": server.url}, prefetch=prefetch)


def medians(timers: dict[str, Timer], rounds: int) -> dict[str, float]:
    """The timers take turns, so that noise affects them all alike. The first round is left out."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in timers}


@contextlib.contextmanager
def one_node() -> Iterator[tuple[Path, dict[str, str]]]:
    """Gives a folder on a RAM disk, and the environment in which a process finds the agent."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        (file := Path(name, "cluster.yaml")).write_text("nodes: {only: {devices: [cpu:0]}}")
        with tw.LocalCluster(file) as cluster:
            yield Path(name), {"TENSORWAY_AGENT": cluster.socket("only")}


def whole_update() -> list[Result]:
    with one_node() as (folder, env), tw.connect(env["TENSORWAY_AGENT"]) as client:
        trainer = Trainer(client, layers=34)
        model = models.save_without_weights(trainer.model, folder / "model")
        save_file(trainer.model.state_dict(), file := model / "model.safetensors")

        def by_file(_: int) -> None:
            save_file(trainer.model.state_dict(), file)
            server.request("/pause", {})
            server.request("/collective_rpc", {"method": "reload_weights"})
            server.request("/resume", {})

        with Server(folder / "log", model, env=env, **OPTIONS) as server:
            server.wait_ready()
            ways: dict[str, Callable[[int], object]] = {
                "files": by_file,
                "direct": trainer.updater(server, False).update,
                "prefetch": trainer.updater(server, True).update,
            }
            timers = {
                name: trainer.timer(server, lambda version, way=way: timed(way, version)())
                for name, way in ways.items()
            }
            seconds = medians(timers, 5)

    def result(measure: str, way: str, **target: Any) -> Result:
        detail = f"{seconds[way] * 1e3:.0f} ms; by files, {seconds['files'] * 1e3:.0f} ms"
        return Result(measure, seconds["files"] / seconds[way], detail=detail, **target)

    size = f"{trainer.nbytes / 1e9:.1f} GB"
    return [
        result(f"An update of {size}, to safetensors on a RAM disk", "direct", at_least=4),
        result("The same with prefetch, which copies twice", "prefetch"),
    ]


def pause() -> list[Result]:
    if reason := netns.unavailable():
        print(f"The pause on a slow link was skipped: {reason}", file=sys.stderr)
        return []
    topology = Topology(tuple(shaped_links.node(name, link=200) for name in ("trainer", "serve")))
    with shaped_links.running(topology) as cluster, tw.connect(cluster.socket("trainer")) as client:
        trainer = Trainer(client, layers=8)
        model = models.save_without_weights(trainer.model, cluster.folder / "model")
        env = {"TENSORWAY_AGENT": str(cluster.socket("serve"))}
        source, copy = np.ones((2, trainer.nbytes), np.uint8)

        def own_calls() -> None:
            server.request("/pause?mode=keep", {})
            server.request("/collective_rpc", {"method": "has_incomplete_weight_update"})
            server.request("/update_weight_version", {"new_version": "0"})
            server.request("/resume", {})

        def paused(version: int) -> float:
            started, result = time.monotonic(), updater.update(version)["engine"]
            whole.append(time.monotonic() - started)
            return result.paused_seconds

        with Server(
            cluster.folder / "log", model, env=env, load_format="dummy", **OPTIONS
        ) as server:
            updater, whole = trainer.updater(server.wait_ready(), True), list[float]()
            timers = {
                "pause": trainer.timer(server, paused),
                "vLLM": timed(own_calls),
                "memcpy": timed(np.copyto, copy, source),
            }
            ms = {name: seconds * 1e3 for name, seconds in medians(timers, 3).items()}
    detail = ", ".join(f"{name} {value:.0f} ms" for name, value in ms.items())
    measure = (
        f"The pause for {trainer.nbytes / 1e6:.0f} MB at 200 Mbit, less vLLM's calls, to memcpy"
    )
    ratio = (ms["pause"] - ms["vLLM"]) / ms["memcpy"]
    return [Result(measure, ratio, at_most=2, detail=f"{detail}, update {min(whole):.1f} s")]


def grpo_steps() -> list[Result]:
    with one_node() as (folder, env):
        models.randomise(model := models.dense(), 0)
        model.save_pretrained(path := models.save_without_weights(model, folder / "model"))
        with Server(folder / "server.log", path, env=env, **grpo.SERVER_OPTIONS) as server:
            call = grpo.run_example, path, server.url, folder / "out"
            with Program(folder / "trainer.log", *call, env=env) as trainer:
                trainer.wait()
        gaps = grpo.differences(folder / "out")
    measure = f"GRPO for {len(gaps)} steps: the engine's log-probabilities from the trainer's"
    return [
        Result(measure, max(gaps), "", at_most=1e-4, detail=", ".join(f"{x:.1e}" for x in gaps))
    ]
