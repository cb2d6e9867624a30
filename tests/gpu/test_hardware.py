"""torch and CuPy arrays, which only a real GPU can hold. Each body runs in a client's process."""

import warnings

import numpy as np
import pytest

import tensorway as tw
from rigs.gpu.machines import best_machine, needs_real_gpu
from rigs.gpu.remote import Remote

pytestmark = needs_real_gpu

SPIN_CYCLES = 10**9  # about half a second


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "cluster.yaml"
    path.write_text("nodes: {one: {devices: [cuda:0]}, two: {devices: [cuda:0]}}")
    plain = {"PYTORCH_CUDA_ALLOC_CONF": "", "PYTORCH_ALLOC_CONF": ""}
    visible = {"CUDA_VISIBLE_DEVICES": best_machine().uuids[0]}
    with tw.LocalCluster(path, deadline=30) as cluster, Remote(visible | plain) as usual:
        sockets = [cluster.socket(node) for node in cluster.nodes]

        def call(body, allocator=None):
            if allocator is None:
                return usual.call(_connected, body, sockets)
            with Remote(visible | dict.fromkeys(plain, allocator)) as special:
                return special.call(_connected, body, sockets)

        yield call


def _connected(body, sockets):
    with tw.connect(sockets[0]) as one, tw.connect(sockets[1]) as two:
        body(one, two)


@pytest.fixture(scope="module")
def cuda_torch():
    import torch

    if not torch.backends.cuda.is_built():
        pytest.skip("this torch was built without CUDA")


def pull_torch(one, two):
    import torch

    filler = torch.empty(1000, device="cuda")  # so that the next is not at an allocation's base
    weight = torch.randn(300, 500, device="cuda")
    columns = torch.zeros(200, 300, dtype=torch.bfloat16, device="cuda").t()
    policy = one.attach("policy", {"w": weight, "filler": filler})
    replica = two.attach("replica", {"w": tw.Shard(columns, (300, 500), (0, 300))})
    for version in (1, 2):
        with torch.cuda.stream(torch.cuda.Stream()), policy.write(version):
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
            torch.cuda._sleep(SPIN_CYCLES)
            weight += 1
        replica.pull("policy", verify=True).wait(60)
        with replica.read():
            assert torch.equal(columns, weight[:, 300:].bfloat16())


def map_torch(one, two):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*staged")
        pull_torch(one, two)


def test_torch_tensors_are_mapped_and_their_stream_is_waited_for(cuda_torch, run):
    run(map_torch)


def stage_torch(one, two):
    with warnings.catch_warnings(record=True, action="always") as caught:
        pull_torch(one, two)
    assert sum("staged" in str(each.message) for each in caught) == 2


def test_expandable_segments_are_mapped(cuda_torch, run):
    run(map_torch, "expandable_segments:True")


def test_a_cuda_malloc_async_pool_is_staged(cuda_torch, run):
    run(stage_torch, "backend:cudaMallocAsync")


def pull_cupy(one, two):
    import cupy

    values = np.random.default_rng(0).standard_normal((300, 500)).astype(np.float32)
    weight, rows = cupy.asarray(values), two.empty((100, 250), np.float16, device="cuda:0")
    policy = one.attach("policy", {"w": weight[:, ::2]})
    replica = two.attach("replica", {"w": tw.Shard(rows, (300, 250), (200, 0))})
    with policy.write(1):
        pass
    replica.pull("policy").wait(60)
    assert isinstance(rows, cupy.ndarray)
    np.testing.assert_array_equal(rows.get(), values[200:, ::2].astype(np.float16))
    staged = cupy.empty_like(weight)
    saved = one.attach("saved", {"w": weight}, snapshots=1)
    with cupy.cuda.Stream(non_blocking=True), saved.write(1):
        pass
    two.attach("staged", {"w": staged}, share=False).pull("saved").wait(60)
    np.testing.assert_array_equal(staged.get(), values)


def test_cupy_arrays(run):
    run(pull_cupy)


def offload(one, two):
    import torch

    size = 256 << 20
    held = {"w": torch.ones(size, dtype=torch.uint8, device="cuda")}
    remote = torch.zeros_like(held["w"])
    policy, replica = one.attach("policy", lambda: held), two.attach("replica", {"w": remote})
    with policy.write(1):
        pass
    replica.pull("policy").wait(60)
    before = torch.cuda.mem_get_info()[0]
    policy.suspend()
    held.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] - before >= size // 2
    held["w"] = torch.full_like(remote, 2)
    policy.resume(keep_version=False)
    with policy.write(2):
        pass
    replica.pull("policy").wait(60)
    assert bool((remote == 2).all())


def test_suspend_gives_the_memory_back_to_the_gpu(cuda_torch, run):
    run(offload)


def snapshot(one, two):
    import torch

    weight = torch.randn(300, 500, device="cuda")
    remote, expected = torch.zeros_like(weight, dtype=torch.bfloat16), weight.bfloat16()
    policy = one.attach("policy", {"w": weight}, snapshots=1, snapshot_dtype=torch.bfloat16)
    replica = two.attach("replica", {"w": remote})
    with policy.write(1):
        pass
    weight += 1
    replica.pull("policy").wait(60)
    assert torch.equal(remote, expected)


def test_snapshots(cuda_torch, run):
    run(snapshot)


def replace_data(one, two):
    import torch

    weight = torch.nn.Parameter(torch.ones(300, 500, device="cuda"))
    remote = torch.zeros_like(weight)
    policy, replica = one.attach("policy", {"w": weight}), two.attach("replica", {"w": remote})
    with policy.write(1):
        pass
    weight.data = torch.full_like(remote, 2)
    _others = [torch.full_like(remote, 3) for _ in range(8)]  # one would get the freed block
    torch.cuda.synchronize()
    replica.pull("policy").wait(60)
    assert bool((remote == 1).all())


def test_a_version_survives_when_its_tensor_gets_other_memory(cuda_torch, run):
    run(replace_data)


def send_when_ready(one, two):
    import torch

    cache, remote = (torch.zeros(64, 1000, device="cuda") for _ in range(2))
    prefill = one.attach("prefill", {"kv": cache}, versioned=False)
    two.attach("decode", {"kv": remote}, versioned=False)
    for number in (1, 2):  # the second finds its communicator made, and its kernels loaded
        transfer = one.copy("prefill", "decode", tag=f"step-{number}", when_ready=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(SPIN_CYCLES)
            cache.fill_(number)
            event = torch.cuda.current_stream().record_event()
        prefill.ready(f"step-{number}", event)
        transfer.wait(60)
        assert bool((remote == number).all())


def test_a_copy_waits_for_a_torch_event(cuda_torch, run):
    run(send_when_ready)
