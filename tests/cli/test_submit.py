import json
import os
import re
import signal

import numpy as np
import psutil
import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tensorway as tw
from rigs.commands import eventually, running, spawn
from tensorway.core.tensors.dtypes import DType

TRAINER = [f"trainer/cpu:{n}" for n in range(4)]
NEAR = ["serve-0/cpu:0", "serve-0/cpu:1"]
FAR = ["serve-1/cpu:0", "serve-1/cpu:1"]
W = {"w": {"shape": [64, 48], "dtype": "float32"}}
SOURCE = {"name": "src", "devices": TRAINER, "tensors": W, "layout": {"*": 0}}
DESTINATION = {"name": "dst", "devices": FAR, "layout": {"*": 1}}


def bits(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.flatten().view(torch.uint8).tolist()


def every_dtype():
    generator = torch.Generator().manual_seed(0)
    tensors = {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "one": torch.ones(1, 1)}
    for dtype in DType:
        top = 2 if dtype is DType.bool else 256
        raw = torch.randint(top, (5, 3 * dtype.itemsize), dtype=torch.uint8, generator=generator)
        tensors[dtype.name] = raw.view(getattr(torch, dtype.name))
    return tensors


def test_every_dtype_is_resharded_saved_and_loaded_back(runner):
    tensors = every_dtype()
    save_file(tensors, runner.data / "all.safetensors")
    source = {"name": "src", "devices": TRAINER, "load": "all.safetensors", "layout": {"*": 0}}
    ran = runner.submit(source, DESTINATION | {"save": "all"}, flags=["--verify", "--repeat=2"])
    assert ran.status == 0, ran.err
    report, size = ran.json, sum(t.nbytes for t in tensors.values())
    assert (report["state"], report["error"], report["verified"]) == ("done", None, True)
    assert report["destinations"] == [{"name": "dst", "state": "done"}]
    assert len(report["runs"]) == 2
    assert report["bytes"] == size + tensors["scalar"].nbytes
    assert 0 < report["lower_bound_seconds"] <= report["predicted_seconds"]
    assert sorted((hop["from"], hop["to"], hop["network"]) for hop in report["traffic"]) == [
        ("serve-0", "serve-1", "west"),
        ("trainer", "serve-0", "east"),
    ]
    assert all(hop["bytes"] >= size for hop in report["traffic"])
    assert runner.sets() == []

    for rank, columns in enumerate((slice(0, 2), slice(2, 3))):
        saved = load_file(runner.data / f"all/rank-{rank}.safetensors")
        expected = {name: t[:, columns] if t.dim() else t for name, t in tensors.items()}
        expected["one"] = tensors["one"][:, rank:]
        assert {n: bits(t) for n, t in saved.items()} == {
            n: bits(t.clone(memory_format=torch.contiguous_format)) for n, t in expected.items()
        }
    with safe_open(runner.data / "all/rank-1.safetensors", "pt") as file:
        shards = json.loads(file.metadata()["tensorway.shards"])
    assert shards["int8"] == {"shape": [5, 3], "offset": [0, 2]}

    mesh = {"devices": [TRAINER[:2], TRAINER[2:]], "layout": {"*": [0, 1]}, "load": "all"}
    ran = runner.submit(source | mesh, {"name": "dst", "devices": NEAR[:1], "save": "all"})
    assert ran.status == 0, ran.err
    assert os.listdir(runner.data / "all") == ["rank-0.safetensors"]
    whole = load_file(runner.data / "all/rank-0.safetensors")
    assert {n: bits(t) for n, t in whole.items()} == {n: bits(t) for n, t in tensors.items()}


def test_a_blanket_dtype_warns_of_scales_and_its_advice_keeps_them(runner):
    scales = torch.tensor([[7.013, 7.014], [7.002, 1e-3]])
    tensors = {"l.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "l.weight_scale_inv": scales}
    save_file(tensors | {"norm.weight": scales[0].clone()}, runner.data / "fp8.safetensors")
    source = {"name": "src", "devices": TRAINER[:1], "load": "fp8.safetensors"}
    destination = {"name": "dst", "devices": NEAR[:1], "dtype": "bfloat16", "save": "fp8"}
    ran = runner.submit(source, destination)
    (warning,) = ran.json["warnings"]
    assert "rounds 'l.weight_scale_inv', which" in warning
    assert (ran.status, ran.err) == (0, f"tensorway: warning: {warning}\n")
    job = runner.job(source, destination)
    assert runner.run("plan", job, "--json").json["warnings"] == [warning]
    assert warning in runner.run("plan", job).err

    advice = yaml.safe_load(re.search(r"write (dtype: {.*})", warning)[1])
    ran = runner.run("submit", runner.job(source, destination | advice), "--verify")
    assert (ran.status, ran.err) == (0, "")
    assert "every byte matches the source, after the cast of 1 tensor to bfloat16" in ran.out
    saved = load_file(runner.data / "fp8/rank-0.safetensors")
    expected = tensors | {"norm.weight": scales[0].bfloat16()}
    assert {n: bits(t) for n, t in saved.items()} == {n: bits(t) for n, t in expected.items()}


@pytest.mark.filterwarnings("error::tensorway.TransferWarning")
def test_a_copys_warning_is_shown_once(runner):
    with tw.connect(runner.cluster.socket("trainer")) as client:
        weights = {"router": np.array([7.013, 7.014], np.float32)}
        with client.attach("live", weights, snapshots=1, snapshot_dtype="bfloat16") as live:
            with live.write(version=1):
                pass
            wide = {"name": "dst", "devices": NEAR[:1], "dtype": "float32"}
            ran = runner.submit({"name": "live"}, wide, flags=["--repeat=2"])
    (warning,) = ran.json["warnings"]
    assert "'router' of dst were rounded" in warning
    assert (ran.status, ran.err) == (0, f"tensorway: warning: {warning}\n")


def test_a_kept_set_serves_later_jobs_and_live_clients(runner):
    spread = {"name": "copy", "nodes": "serve-*", "layout": {"*": 1}, "keep": True}
    source = SOURCE | {"devices": TRAINER[:1], "save": "pattern", "keep": True}
    assert runner.submit(source, spread).status == 0
    assert runner.sets() == ["copy-serve-0", "copy-serve-1", "src"]
    expected = load_file(runner.data / "pattern/rank-0.safetensors")["w"]

    again = runner.submit(SOURCE, DESTINATION)
    assert (again.status, "already attached" in again.err) == (2, True)

    with tw.connect(runner.cluster.socket("serve-1")) as client:
        live = np.zeros((64, 48), np.float32)
        with client.attach("live", {"w": live}) as handle:
            cast = {"name": "half", "devices": NEAR[:1], "dtype": "bfloat16", "save": "half"}
            ran = runner.submit(
                {"name": "copy-serve-0"}, {"name": "live"}, cast, flags=["--verify"]
            )
            assert ran.status == 0, ran.err
            with handle.read(timeout=10):
                assert np.array_equal(live, expected.numpy())
            assert runner.run("release", "live").status == 2
    assert torch.equal(load_file(runner.data / "half/rank-0.safetensors")["w"], expected.bfloat16())

    assert runner.run("release", "copy-*", "--json").json == {
        "released": ["copy-serve-0", "copy-serve-1"]
    }
    assert runner.sets() == ["src"]
    assert runner.run("release", "src").status == 0
    assert runner.run("release", "src").status == 2


def test_a_saved_model_opens_in_transformers(runner):
    from tokenizers import Tokenizer, models
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        LlamaConfig,
        PreTrainedTokenizerFast,
    )

    config = LlamaConfig(
        vocab_size=33,
        hidden_size=16,
        intermediate_size=21,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(runner.data / "llama", max_shard_size="8KB")
    assert (runner.data / "llama/model.safetensors.index.json").exists()
    words = Tokenizer(models.WordLevel({"?": 0, "hello": 1}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(runner.data / "llama")

    source = {"name": "src", "devices": TRAINER, "load": "llama", "layout": {"*": 0}}
    ran = runner.submit(source, DESTINATION | {"dtype": "float16", "save_model": "served"})
    assert ran.status == 0, ran.err
    served = AutoModelForCausalLM.from_pretrained(runner.data / "served", dtype="auto")
    assert served.dtype == torch.float16
    torch.testing.assert_close(served.state_dict(), model.half().state_dict(), rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(runner.data / "served").encode("hello") == [1]


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [
        (
            {"tensors": None, "load": "absent"},
            {},
            "source.load: node 'trainer': cannot open absent",
        ),
        ({"tensors": None, "load": "../x.safetensors"}, {}, "outside the agent's --data-dir"),
        ({}, {"save": "../out"}, "outside the agent's --data-dir"),
        ({}, {"save": "cluster.yaml/out"}, "not a folder"),
        ({}, {"devices": ["nowhere/cpu:0"]}, "unknown node 'nowhere'"),
        ({}, {"devices": None, "layout": None}, "dst"),
        ({"tensors": {"w": {"shape": [1 << 22] * 2, "dtype": "int8"}}}, {}, "of memory"),
    ],
)
def test_refusals_come_before_any_byte(runner, source, destination, message):
    before = runner.run("status", "--json").json["transfers"]
    ran = runner.submit(SOURCE | source, DESTINATION | destination)
    assert ran.status == 2
    assert message in ran.err
    assert message in ran.json["error"]
    assert (ran.json["state"], ran.json["runs"], ran.json["traffic"]) == ("failed", [], [])
    assert ran.json["destinations"] == [{"name": "dst", "state": "failed"}]
    after = runner.run("status", "--json").json
    assert (after["sets"], len(after["transfers"])) == ([], len(before))


def test_incomplete_and_mixed_rank_folders_are_refused(runner):
    first, second = (DESTINATION | {"name": name, "save": name} for name in ("first", "second"))
    assert runner.submit(SOURCE, first, second).status == 0
    source = SOURCE | {"tensors": None, "load": "first"}
    os.replace(runner.data / "second/rank-1.safetensors", runner.data / "first/rank-1.safetensors")
    assert "different saves" in runner.submit(source, DESTINATION).err
    ran = runner.submit(source | {"load": "second"}, DESTINATION)
    assert (ran.status, "[0:16, 24:48] of tensor 'w'" in ran.err) == (2, True)


def test_one_failed_save_leaves_its_files_and_the_other_replica(runner):
    replicas = {"name": "r", "nodes": "serve-*", "devices": ["cpu:0"], "save": "r/{node}"}
    assert runner.submit(SOURCE, replicas).status == 0
    earlier = (runner.data / "r/serve-1/rank-0.safetensors").read_bytes()
    agent = psutil.Process(runner.cluster.process("serve-1").pid)
    job = runner.job({"name": "live"}, replicas)
    with tw.connect(runner.cluster.socket("trainer")) as client:
        live = client.attach("live", {"w": np.ones((64, 48), np.float32)})
        submit = spawn("submit", job, "--json", "--coordinator", runner.cluster.coordinator)
        # While the copy waits for a version, this node's disk comes to have room for 4 KiB.
        eventually(lambda: "r-serve-1" in runner.sets())
        (loader,) = (child for child in agent.children() if "loader" in " ".join(child.cmdline()))
        loader.rlimit(psutil.RLIMIT_FSIZE, (4096, 4096))
        with live.write(version=1):
            pass
        report = json.loads(submit.communicate(timeout=120)[0])
    assert load_file(runner.data / "r/serve-0/rank-0.safetensors")["w"].eq(1).all()
    assert submit.returncode == 1
    assert [each["state"] for each in report["destinations"]] == ["done", "failed"]
    assert "r/serve-1/rank-0.safetensors" in report["error"]
    assert os.listdir(runner.data / "r/serve-1") == ["rank-0.safetensors"]
    assert (runner.data / "r/serve-1/rank-0.safetensors").read_bytes() == earlier


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_job_leaves_no_set_or_loader(runner, number):
    agents = [psutil.Process(runner.cluster.process(node).pid) for node in runner.cluster.nodes]
    before = {child for agent in agents for child in agent.children()}
    job = runner.job(SOURCE | {"keep": True}, DESTINATION | {"save": "never"})
    submit = spawn(
        "submit", job, "--json", "--repeat=999999", "--coordinator", runner.cluster.coordinator
    )
    eventually(lambda: runner.sets() == ["dst", "src"])
    loaders = {child for agent in agents for child in agent.children()} - before
    assert len(loaders) == 2
    submit.send_signal(number)
    out, err = submit.communicate(timeout=60)
    if number == signal.SIGINT:
        assert (submit.returncode, json.loads(out)["state"]) == (130, "failed")
        assert "Traceback" not in err
    eventually(lambda: runner.sets() == [] and not running(loaders))
    assert not (runner.data / "never").exists()


def test_plan_asks_the_cluster_and_moves_nothing(runner):
    job = runner.job(SOURCE, DESTINATION)
    ran = runner.run("plan", job, "--json")
    assert [hop["bytes"] for hop in ran.json["traffic"]] == [64 * 48 * 4] * 2
    assert runner.sets() == []


def test_probe_measures_each_link(runner):
    ran = runner.run("probe", "--size=1MiB", "--json")
    assert ran.status == 0, ran.err
    links = ran.json["links"]
    assert [(x["from"], x["to"], x["networks"], x["declared"]) for x in links] == [
        ("serve-0", "trainer", ["east"], 3.125e9),
        ("trainer", "serve-0", ["east"], 3.125e9),
        ("serve-0", "serve-1", ["west"], None),
        ("serve-1", "serve-0", ["west"], None),
    ]
    assert all(1e5 < link["measured"] < 1e11 for link in links)
    assert runner.sets() == []


def test_two_sets_saved_to_one_shared_folder_do_not_both_pass(runner):
    near, far = ({"name": d[0][:7], "devices": d, "save": "shared"} for d in (NEAR, FAR))
    ran = runner.submit(SOURCE, near, far)
    assert (ran.status, "saved over shared/rank-" in ran.err) == (1, True)


def test_a_lost_node_fails_only_its_own_replica(runner):
    replicas = {"name": "r", "nodes": "serve-*", "save": "lost/{node}"}
    job = runner.job({"name": "live"}, replicas)
    try:
        with tw.connect(runner.cluster.socket("trainer")) as client:
            live = client.attach("live", {"w": np.ones(5, np.float32)})
            submit = spawn("submit", job, "--json", "--coordinator", runner.cluster.coordinator)
            eventually(lambda: waiting(runner))
            runner.cluster.process("serve-1").kill()
            with live.write(version=1):
                pass
            report = json.loads(submit.communicate(timeout=120)[0])
        assert [each["state"] for each in report["destinations"]] == ["done", "failed"]
        assert (submit.returncode, os.listdir(runner.data / "lost")) == (1, ["serve-0"])
        assert "'serve-1', whose agent is lost" in runner.submit(SOURCE, DESTINATION).err
        ran = runner.submit(SOURCE, replicas)
        assert (ran.status, "no replica on lost nodes 'serve-1'" in ran.err) == (0, True)
    finally:
        runner.cluster.restart("serve-1")


def waiting(runner):
    return any(x["state"] == "waiting" for x in runner.run("status", "--json").json["transfers"])
