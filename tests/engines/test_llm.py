"""Real `vllm.LLM` objects. Each test runs a function of this module in a process of its own."""

import os
import re

import pytest
import yaml

import tensorway as tw
from rigs.commands import JobRunner
from rigs.engines import models
from rigs.engines.models import PROMPT, mismatch
from rigs.manual import block
from tensorway.adapters.vllm import Updater
from tensorway.launch.scratch import reserve_port

BACKEND = {"weight_transfer_config": {"backend": "tensorway"}}


def new_llm(folder, **options):
    import vllm

    from rigs.engines.cpu import OPTIONS

    return vllm.LLM(str(folder), **OPTIONS | options)


def distance(llm, model):
    import vllm

    greedy = vllm.SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    (answer,) = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)[0].outputs
    chosen = zip(answer.token_ids, answer.logprobs, strict=True)
    logprobs = [each[token].logprob for token, each in chosen]
    return mismatch(model, PROMPT, (list(answer.token_ids), logprobs))


def experts_in_bfloat16(folder, socket):
    # bfloat16 moves a log-probability by some hundredths, and other weights move it by whole units.
    close, far = 0.15, 1
    model = models.experts()
    models.randomise(model, 0)
    start = {"source": "checkpoint", "socket": socket, "verify": True}
    options = {"dtype": "bfloat16", "tensor_parallel_size": 2, "load_format": "tensorway"}
    llm = new_llm(folder, model_loader_extra_config=start, **options, **BACKEND)
    assert (found := distance(llm, model)) < close, found
    with tw.connect(socket) as client:
        policy = client.attach("policy", model)
        for version, prefetch in enumerate((True, True, False, False), 1):
            with policy.write(version):
                models.randomise(model, version)
            assert (found := distance(llm, model)) > far, found
            results = Updater(client, "policy", llm, prefetch=prefetch).update(version)
            assert results["policy-vllm-0"].version == version, results
            assert (found := distance(llm, model)) < close, found
            # The ranks get their own parts in their own dtype, apart from the few that both hold.
            whole = sum(parameter.numel() for parameter in model.parameters()) * 2
            assert whole <= results["policy-vllm-0"].copy.bytes < 1.1 * whole
        assert llm.get_weight_version() == "4"


def test_experts_in_bfloat16_on_two_ranks_start_from_a_kept_checkpoint(start_program, tmp_path):
    """The checkpoint has a tensor for each expert. The float32 trainer has them fused."""
    model = models.experts()
    models.randomise(model, 0)
    model.save_pretrained(tmp_path / "checkpoint")
    folder = models.save_without_weights(model, tmp_path / "engine")
    (tmp_path / "cluster.yaml").write_text("nodes: {serve-0: {devices: [cpu:0]}}")
    with tw.LocalCluster(tmp_path / "cluster.yaml", data_dir=tmp_path) as cluster:
        job = yaml.safe_load(block("docs/vllm.md", "yaml", "keep: true"))
        job["source"]["load"] = "checkpoint"
        done = JobRunner(cluster, tmp_path).submit(job["source"], *job["destinations"])
        assert done.status == 0, done
        start_program(experts_in_bfloat16, folder, cluster.socket("serve-0")).wait()


def one_replica_under_an_external_launcher(folder):
    model = models.dense()
    models.randomise(model, 7)
    options = {"distributed_executor_backend": "external_launcher", "data_parallel_size": 2}
    llm = new_llm(folder, load_format="dummy", **options, **BACKEND)
    code = block("docs/vllm.md", "python", "init_weight_transfer_engine")
    exec(re.sub(r"(?m)^llm = .*", "", code), {"llm": llm})
    assert (found := distance(llm, model)) < 1e-4, found
    name = "rollout-0.1" if int(os.environ["RANK"]) else "rollout-0"
    assert tw.connect().describe(name).world_size == 1


def test_the_guides_own_calls_under_an_external_launcher_with_data_parallelism(
    start_program, relay_cluster, connect, tmp_path
):
    model = models.dense()
    with connect("trainer").attach("policy", model).write(7):
        models.randomise(model, 7)
    folder = models.save_without_weights(model, tmp_path)
    with reserve_port("127.0.0.1") as holder:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(holder.getsockname()[1])}
    env |= {"WORLD_SIZE": "2", "TENSORWAY_AGENT": relay_cluster.socket("serve")}
    ranks = [
        start_program(
            one_replica_under_an_external_launcher,
            folder,
            env=env | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    for rank in ranks:
        rank.wait()


def engine_without_the_backend(folder, socket):
    llm = new_llm(folder, load_format="dummy")
    with tw.connect(socket) as client, pytest.warns(UserWarning, match="has no tensorway backend"):
        (result,) = Updater(client, "policy", llm).update().values()
    assert isinstance(result.error, tw.InputError)


def test_an_engine_without_the_backend_is_named(start_program, relay_cluster, tmp_path):
    folder = models.save_without_weights(models.dense(), tmp_path)
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    start_program(engine_without_the_backend, folder, relay_cluster.socket("serve"), env=env).wait()
