import numpy as np
import pytest
from safetensors.numpy import save_file

from rigs.commands import tensorway

CLUSTER = """\
nodes:
  a: {devices: [cpu:0], networks: {east: 8Gbit}}
  fast: {devices: [cpu:0], networks: {east: 8Gbit, west: 8Gbit}}
  slow: {devices: [cpu:0], networks: {east: 1Gbit, west: 1Gbit}}
  b: {networks: {west: 8Gbit}}
"""
JOB = """\
source: {name: s, devices: [a/cpu:0], tensors: {w: {shape: [1000, 1000000], dtype: uint8}}}
destinations: [{name: d, devices: [b/cpu:0]}]
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(*flags, job=JOB, cluster=CLUSTER):
        (tmp_path / "job.yaml").write_text(job)
        (tmp_path / "cluster.yaml").write_text(cluster)
        return tensorway("plan", "job.yaml", "--cluster", "cluster.yaml", *flags)

    return plan


def relays(ran):
    return {hop["to"] for hop in ran.json["traffic"]} - {"b"}


def test_a_gigabyte_over_eight_gigabits_takes_a_second(plan):
    report = plan("--json").json
    assert report["bytes"] == 10**9
    assert report["lower_bound_seconds"] == pytest.approx(1, rel=0.01)
    assert report["predicted_seconds"] == pytest.approx(1, rel=0.1)


def test_hints_in_the_file_and_flags_that_replace_them(plan):
    job = JOB + "hints: {forbid_relays: [fast]}"
    assert relays(plan("--json", job=job)) == {"slow"}
    assert relays(plan("--json", "--forbid-relay=slow", job=job)) == {"fast"}
    assert relays(plan("--json", "--force-relay=slow", "--max-paths=1")) == {"slow"}
    assert "did you mean 'slow'" in plan("--force-relay=slwo").err


def test_a_model_on_disk_is_planned_from_its_header(plan, tmp_path):
    save_file({"w": np.zeros((10, 10), np.float32)}, tmp_path / "m.safetensors")
    job = "source: {name: s, devices: a/cpu:0, load: .}\n" + JOB.splitlines()[1]
    assert plan("--json", job=job.replace("d,", "d, dtype: float16,")).json["bytes"] == 200


def test_text_and_page(plan, tmp_path):
    ran = plan("--html", "pages/plan.html")
    assert (ran.status, "fast" in ran.out) == (0, True)
    assert "fast" in (tmp_path / "pages/plan.html").read_text()
    assert plan("--html", "pages").status == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cluster": CLUSTER.replace("b: {networks: {west", "b: {networks: {north")}, "route"),
        ({"cluster": "registers: {count: 0}\n" + CLUSTER}, "registers"),
        ({"job": "source: {name: s}\n" + JOB.splitlines()[1]}, "only --coordinator"),
        ({"job": JOB.replace("b/cpu:0", '"\\e[2J/cpu:0"')}, "unknown node"),
    ],
)
def test_what_cannot_be_planned_is_status_2(plan, changes, message):
    ran = plan("--json", **changes)
    assert (ran.status, ran.json["state"]) == (2, "failed")
    assert message in ran.err
    assert "\x1b" not in ran.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: COMMAND"),
        (["submit", "job.yaml"], "--coordinator HOST:PORT or --local"),
        (["submit", "job.yaml", "--local=cluster.yaml", "--repeat=0"], "above zero"),
        (["submit", "job.yaml", "--coordinator=http://x:1"], "no scheme"),
        (["agent", "--coordinator=:1", "--cluster=cluster.yaml", "--name=z"], "unknown node 'z'"),
        (["agent", "--coordinator=:1", "--data-dir=absent"], "no such folder"),
        (["coordinator", "--deadline=0"], "a deadline is from"),
    ],
)
def test_bad_arguments_are_status_2(plan, words, message):
    assert plan("--json").status == 0
    ran = tensorway(*words)
    assert (ran.status, message in ran.err) == (2, True)
