"""The time to the first token through a prefill and a decode server, beside `NixlConnector`."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import tensorway as tw
from benchmarks.support.report import Result
from rigs.engines import models
from rigs.engines.processes import Server
from rigs.engines.routing import prefill
from tensorway.launch.scratch import reserve_port

TOKENS, REQUESTS, WARM_UP = 224, 60, 5
# Both connectors cross loopback by TCP.
NIXL_SETTINGS = {
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
}


def medians(connector: str, cluster: tw.LocalCluster, folder: Path) -> tuple[float, float]:
    """Gives the milliseconds of whole requests, and of decode's part in them."""
    config = {"kv_connector": connector, "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    with contextlib.ExitStack() as stack:
        servers = []
        for node in cluster.nodes:
            port = stack.enter_context(reserve_port("127.0.0.1")).getsockname()[1]
            env = {
                "TENSORWAY_AGENT": cluster.socket(node),
                "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port),
            }
            server = Server(
                folder / f"{node}.log", folder, env=env | NIXL_SETTINGS, kv_transfer_config=config
            )
            servers.append(stack.enter_context(server))
        first, second = (server.wait_ready() for server in servers)
        times = []
        for number in range(WARM_UP + REQUESTS):
            prompt, started = [number, *range(1, TOKENS)], time.perf_counter()
            params, prefilled = prefill(first, prompt), time.perf_counter()
            second.generate(prompt, 1, kv_transfer_params=params)
            ended = time.perf_counter()
            times.append((ended - started, ended - prefilled))
        assert second.metric("vllm:external_prefix_cache_hits_total") >= REQUESTS * TOKENS
    whole, decode = (statistics.median(each) * 1e3 for each in zip(*times[WARM_UP:], strict=True))
    return whole, decode


def beside_nixl() -> list[Result]:
    """One pair runs at a time, so that neither's idle threads slow the other."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
        model = models.dense(num_hidden_layers=4, **heads)
        model.save_pretrained(models.save_without_weights(model, folder))
        (file := folder / "cluster.yaml").write_text(
            "nodes: {prefill: {devices: [cpu:0]}, decode: {devices: [cpu:0]}}"
        )
        with tw.LocalCluster(file) as cluster:
            ours, nixl = (
                medians(each, cluster, folder) for each in ("TensorwayConnector", "NixlConnector")
            )
    detail = "{:.1f} ms, {:.1f} of it in decode; NIXL {:.1f} ms, {:.1f}".format(*ours, *nixl)
    measure = "The time to the first token, to that with NixlConnector"
    return [Result(measure, ours[0] / nixl[0], at_most=1, detail=detail)]
