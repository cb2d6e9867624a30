"""Today's code runs the programs of release 0.1.0, and opens its files."""

import shutil

import numpy as np
import pytest
import yaml
from safetensors import deserialize

import tensorway as tw
from rigs.commands import tensorway
from tests.compat.saved import AS_BFLOAT16, RELEASED, TENSORS, check_rank_files

ROWS = {name: 0 for name, tensor in TENSORS.items() if tensor.ndim}
WEIGHTS = [name for name in TENSORS if name.endswith(".weight")]
# What the layouts of the frozen jobs say about these tensors.
EXAMPLE_DIMS = ROWS | {
    "attn.o_proj.weight": 1,
    "mlp.down_proj.weight": 1,
    "final_norm.weight": None,
}
MANUAL_DIMS = dict.fromkeys(WEIGHTS, 1) | {"attn.c_proj.weight": 0}


@pytest.fixture
def run_program(tmp_path, monkeypatch):
    """Gives the program's variables. The programs make assertions of their own, too."""
    monkeypatch.chdir(tmp_path)
    variables = {}

    def run(name):
        path = RELEASED / "programs" / name
        exec(compile(path.read_text(), path, "exec"), variables)
        return variables

    yield run
    if "cluster" in variables:
        variables["cluster"].close()


def test_the_weight_sync_guide(run_program):
    left = run_program("weight_sync.py")
    q, k, v = (left["trained"][f"model.{name}"].numpy() for name in "qkv")
    np.testing.assert_array_equal(left["qkv"].numpy(), np.concatenate([q[4:], k, v]))
    # These attributes are public too, but only an instance has them.
    policy, (hop,) = left["policy"], left["result"].traffic
    assert (hop.sender, hop.receiver, hop.network) == ("trainer", "serve", "default")
    assert hop.bytes == sum(each.nbytes for each in left["model"].parameters())
    assert (policy.name, policy.rank, policy.world_size, policy.device) == ("policy", 0, 1, "cpu:0")


def test_the_kv_guide(run_program):
    left = run_program("kv_transfer.py")
    computed = left["computed"]  # layer, page, head, dim
    for head, pool in enumerate(left["pools"]):
        expected = np.zeros((2, 8, 64), np.float16)
        expected[:, [0, 1]] = computed[:, [3, 9], head]
        expected[1, 7] = computed[1, 5, head]
        np.testing.assert_array_equal(pool[:, 0], expected)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for name in ("saved_ranks", "saved_model"):
        shutil.copytree(RELEASED / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def cluster(folder):
    """The example's, and one more node, which the job with one replica per node looks for."""
    more = "  serve-0: {devices: [cpu:0, cpu:1], networks: {west: 10Gbit}}\n"
    (folder / "cluster.yaml").write_text((RELEASED / "clusters/example.yaml").read_text() + more)
    with tw.LocalCluster(folder / "cluster.yaml", data_dir=folder) as cluster:
        yield cluster


def job_file(folder, load, *names, **destination):
    """The frozen files as one job. It loads a frozen folder in place of a model from the hub."""
    job = {}
    for name in names:
        job |= yaml.safe_load((RELEASED / "jobs" / name).read_text())
    job["source"]["load"] = load
    job["destinations"][0] |= destination
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def submit(cluster, job):
    ran = tensorway("submit", job, "--coordinator", cluster.coordinator, "--verify", "--json")
    assert (ran.status, ran.json["verified"]) == (0, True), ran.err


def test_the_example_job_loads_saved_ranks(cluster, folder):
    submit(cluster, job_file(folder, "saved_ranks", "example.yaml", save="example"))
    check_rank_files(folder / "example", TENSORS, EXAMPLE_DIMS)


def test_the_manuals_job_casts_saved_ranks(cluster, folder):
    submit(cluster, job_file(folder, "saved_ranks", "manual.yaml", "manual_hints.yaml"))
    check_rank_files(folder / "out/replica-0", AS_BFLOAT16, MANUAL_DIMS)


def test_the_job_with_one_replica_per_node_loads_the_saved_model(cluster, folder):
    submit(cluster, job_file(folder, "saved_model", "manual.yaml", "manual_per_node.yaml"))
    model = folder / "models/serve-0"
    stored = deserialize((model / "model.safetensors").read_bytes())
    assert {name: (tuple(each["shape"]), bytes(each["data"])) for name, each in stored} == {
        name: (tensor.shape, tensor.tobytes()) for name, tensor in AS_BFLOAT16.items()
    }
    assert (model / "vocab.txt").read_text() == "a\nb\n"


@pytest.mark.parametrize("name", ["example.yaml", "compose.yaml", "manual.yaml"])
def test_a_cluster_file_routes_through_its_gateway(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    job = job_file(folder, "saved_ranks", "manual.yaml")
    ran = tensorway("plan", job, "--cluster", RELEASED / "clusters" / name, "--json")
    size = sum(tensor.nbytes for tensor in AS_BFLOAT16.values())
    assert sorted(ran.json["traffic"], key=lambda hop: hop["network"]) == [
        {"from": "trainer", "to": "gateway", "network": "east", "bytes": size},
        {"from": "gateway", "to": "serve", "network": "west", "bytes": size},
    ]
