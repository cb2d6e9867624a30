"""Real daemons and clients with GPU memory. Each test's body runs in the client's process."""

import contextlib
import functools
import os
import signal
import time
import warnings

import numpy as np
import pytest

import tensorway as tw
from rigs import doubles
from rigs.caches import await_grant, no_coordinator
from rigs.commands import eventually, tensorway
from rigs.gpu.arrays import GpuArray
from rigs.gpu.machines import BEST, best_machine, on_doubles
from rigs.gpu.site import Site
from tensorway.client.control import CoordinatorSession
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.memory.cuda import allocation_id
from tensorway.memory.cuda_driver import on_device

CLUSTER = """
registers: {count: 2, size: 1MiB}
nodes:
  trainer: {devices: [cuda:0, cpu:0], networks: {east: 25Gbit}}
  gateway: {devices: [cuda:0], networks: {east: 25Gbit, west: 10Gbit}}
  serve: {devices: [cuda:0], networks: {west: {bandwidth: 10Gbit, transport: tcp}}}
"""
JOB = """
source:
  name: checkpoint
  devices: [trainer/cuda:0, trainer/cpu:0]
  load: model.safetensors
  layout: {"*": 0}
destinations:
  - name: replica
    devices: [serve/cuda:0, gateway/cuda:0]
    layout: {"*": 1}
    dtype: float16
    save: out
"""
DEADLINE = 8.0
WHOLE = np.arange(600 * 1000, dtype=np.float32).reshape(600, 1000)


def on_gpu(values, **options):
    return GpuArray(values, ordinal=-1, **options)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def site_on(kind):
            machine = best_machine() if kind == "hardware" else on_doubles(gpus=2)
            return stack.enter_context(
                contextlib.closing(Site(tmp_path_factory.mktemp(kind), machine, CLUSTER, DEADLINE))
            )

        yield site_on


@pytest.fixture(scope="module", params=[BEST])
def site(request, sites):
    return sites(request.param)


@pytest.fixture(scope="module")
def doubled_site(sites):
    return sites("doubles")


def test_a_job_crosses_a_gateway_and_is_verified(site):
    from safetensors.numpy import load_file, save_file

    weights = WHOLE / 16
    save_file({"w": weights}, site.folder / "model.safetensors")
    (site.folder / "job.yaml").write_text(JOB)
    words = ("--coordinator", site.cluster.coordinator, "--verify", "--repeat", 2, "--json")
    report = tensorway("submit", site.folder / "job.yaml", *words).json
    assert (report["state"], report["verified"]) == ("done", True), report["error"]
    hops = {(row["from"], row["to"]): row["bytes"] for row in report["traffic"]}
    assert hops == {("trainer", "gateway"): 1_200_000, ("gateway", "serve"): 600_000}
    for rank, half in enumerate(np.hsplit(weights.astype(np.float16), 2)):
        np.testing.assert_array_equal(
            load_file(site.folder / f"out/rank-{rank}.safetensors")["w"], half
        )


def pull_columns(trainer, _, serve):
    local, right = on_gpu(WHOLE), on_gpu(np.zeros((600, 300), np.float32))
    with warnings.catch_warnings(action="error"):
        policy = trainer.attach("policy", {"w": local})
        replica = serve.attach("replica", {"w": tw.Shard(right, WHOLE.shape, (0, 700))})
    assert policy.device == replica.device == "cuda:0"
    for version in (1, 2):
        with policy.write(version):
            local.set(WHOLE + version)
        replica.pull("policy", verify=True).wait(60)
        with replica.read() as held:
            assert held == version
            np.testing.assert_array_equal(right.get(), WHOLE[:, 700:] + version)


def test_memory_is_mapped_by_uuid_base_and_offset(site):
    site.run(pull_columns)


def prefetch_beside_a_gpu(trainer, gateway, _):
    """Only `trainer` has a host device, so here it is the node of the replica."""
    trained, right = on_gpu(WHOLE), on_gpu(np.zeros((600, 300), np.float32))
    policy = gateway.attach("ahead", {"w": trained})
    replica = trainer.attach("behind", {"w": tw.Shard(right, WHOLE.shape, (0, 700))})
    with pytest.raises(tw.InputError, match="node 'gateway' has no host device: add cpu:0"):
        policy.prefetch("behind")
    with policy.write(1):
        pass
    replica.suspend()
    assert replica.prefetch("ahead").wait(60).traffic
    assert not right.get().any()
    replica.resume()
    assert not replica.pull("ahead", 1, verify=True).wait(60).traffic
    with replica.read():
        np.testing.assert_array_equal(right.get(), WHOLE[:, 700:])


def test_a_prefetch_goes_to_the_host_and_the_pull_from_there_to_the_gpu(site):
    site.run(prefetch_beside_a_gpu)


def pull_deltas(trainer, _, serve, snapshots):
    values, name = WHOLE.copy(), f"tuned-{snapshots}"
    local, right = on_gpu(values), on_gpu(np.zeros((600, 300), np.float32))
    policy = trainer.attach(name, {"w": local}, snapshots=snapshots, deltas=True)
    replica = serve.attach(f"{name}-replica", {"w": tw.Shard(right, WHOLE.shape, (0, 700))})
    for version in (1, 2, 3):
        with policy.write(version):
            values[version::7, ::31] += 1
            local.set(values)
        result = replica.pull(name).wait(60)
        assert [hop.bytes < result.bytes / 50 for hop in result.traffic] == [version > 1] * 2
        np.testing.assert_array_equal(right.get(), values[:, 700:])


@pytest.mark.parametrize("snapshots", [1, 2])
def test_deltas_are_found_in_gpu_memory_and_cross_a_network_that_has_nccl(site, snapshots):
    site.run(pull_deltas, snapshots)


def copy_pages(trainer, gateway, _):
    pages = WHOLE.reshape(60, 10, 1000)
    prefill, decode, dims = (
        on_gpu(pages),
        on_gpu(np.zeros_like(pages[:, 5:])),
        ("page", "head", "x"),
    )
    trainer.attach("prefill", {"kv": tw.Shard(prefill, dims=dims)}, versioned=False)
    gateway.attach(
        "decode", {"kv": tw.Shard(decode, pages.shape, (0, 5, 0), dims)}, versioned=False
    )
    expected = np.zeros_like(pages)
    for reads, writes in (([3, 59, 9], [0, 1, 40]), ([7], [2])):
        source, destination = trainer.tensors("prefill"), trainer.tensors("decode")
        trainer.copy(source.select(page=reads), destination.select(page=writes)).wait(60)
        expected[writes] = pages[reads]
        np.testing.assert_array_equal(decode.get(), expected[:, 5:])


def test_pages_move_between_agents(site):
    site.run(copy_pages)


def copy_granted_layers(trainer, gateway, _, coordinator):
    """Prefill's pages hold 10 tokens, and decode's 20."""
    layers, dims = WHOLE.reshape(2, 30, 10, 1000), ("page", "token", "x")
    arrays = (
        [on_gpu(layer) for layer in layers],
        [on_gpu(np.zeros((4, 20, 1000), np.float32)) for _ in layers],
    )
    prefill, decode = (
        client.attach(
            name, {f"{n}": tw.Shard(a, dims=dims) for n, a in enumerate(own)}, versioned=False
        )
        for client, name, own in zip((trainer, gateway), ("short", "long"), arrays, strict=True)
    )

    def copy(client, reads, writes):
        sides = prefill.select(page=reads).span("token"), decode.select(page=writes)
        transfer = client.copy(*sides, tag="t", when_ready=True, layers=["0", "1"])
        for layer in range(2):
            prefill.ready("t", layer=layer)
        decode.arrival("t").wait(60)
        transfer.wait(60)
        for array, layer in zip(arrays[1], layers, strict=True):
            np.testing.assert_array_equal(array.get()[writes], layer[reads].reshape(-1, 20, 1000))

    with CoordinatorSession(Address.parse(coordinator), Credentials.load()) as control:
        await_grant(control, "long", lambda: copy(gateway, [0, 1], [0]))
        with no_coordinator(control, "long"):
            copy(gateway, [29, 4, 7, 3], [3, 1])
            copy(trainer, [5, 2], [2])


def test_layers_of_pages_move_under_a_grant(site):
    site.run(copy_granted_layers, site.cluster.coordinator)


def stage_pooled_memory(trainer, gateway, _):
    local = {name: on_gpu(WHOLE + n, pooled=True) for n, name in enumerate("ab")}
    remote = {name: on_gpu(np.zeros_like(WHOLE), pooled=name == "a") for name in "ab"}
    with warnings.catch_warnings(record=True, action="always") as caught:
        policy, replica = trainer.attach("policy", local), gateway.attach("replica", remote)
        for version in (1, 2):
            with policy.write(version):
                local["a"].set(WHOLE * version)
            replica.pull("policy").wait(60)
            np.testing.assert_array_equal(remote["a"].get(), WHOLE * version)
            np.testing.assert_array_equal(remote["b"].get(), WHOLE + 1)
    assert ["cudaMallocAsync" in str(each.message) for each in caught] == [True, True]
    with pytest.raises(tw.TensorwayError, match="cudaMallocAsync"):
        trainer.attach("cache", local, versioned=False)


def test_memory_with_no_handle_is_staged_with_one_warning_for_each_set(site):
    site.run(stage_pooled_memory)


def pull_vmm_memory(trainer, gateway, serve):
    local, *remotes = (on_gpu(np.zeros_like(WHOLE), vmm=True) for _ in range(3))
    with warnings.catch_warnings(action="error"):
        policy = trainer.attach("policy", {"w": local})
        replicas = [
            client.attach(f"replica-{n}", {"w": remotes[n]})
            for n, client in enumerate((gateway, serve))
        ]
    for version in (1, 2):
        with policy.write(version):
            local.set(WHOLE + version)
        for replica, remote in zip(replicas, remotes, strict=True):
            replica.pull("policy", verify=True).wait(60)
            np.testing.assert_array_equal(remote.get(), WHOLE + version)
        for array in (local, *remotes):
            array.buffer.sleep()
            array.buffer.wake()


def test_vmm_memory_is_mapped_and_is_mapped_again_after_a_sleep(site):
    site.run(pull_vmm_memory)


def pull_a_snapshot(trainer, gateway, _):
    local, remote = on_gpu(WHOLE), on_gpu(np.zeros_like(WHOLE))
    policy = trainer.attach("policy", {"w": local}, snapshots=1)
    with policy.write(1):
        local.set(WHOLE + 1)
    local.set(WHOLE + 2)
    gateway.attach("replica", {"w": remote}).pull("policy").wait(60)
    np.testing.assert_array_equal(remote.get(), WHOLE + 1)


def test_a_snapshot_is_taken_on_the_gpu(site):
    site.run(pull_a_snapshot)


def reallocate(trainer, gateway, _):
    held, remote = {"w": on_gpu(WHOLE)}, on_gpu(np.zeros_like(WHOLE))
    policy, replica = (
        trainer.attach("policy", lambda: held),
        gateway.attach("replica", {"w": remote}),
    )
    with policy.write(1):
        local, before = held["w"], allocation_id(held["w"].address)
        address, local.buffer = local.address, None
        local.__init__(WHOLE + 5, ordinal=-1)
        assert allocation_id(local.address) != before
    replica.pull("policy").wait(60)
    np.testing.assert_array_equal(remote.get(), WHOLE + 5)
    return local.address == address


def test_memory_that_comes_back_at_the_same_address_is_mapped_again(doubled_site):
    assert any(doubled_site.run(reallocate) for _ in range(5))


def attach_where_a_mapped_tensor_was(trainer, *_):
    for number in range(5):
        old = on_gpu(WHOLE)
        with trainer.attach(f"old-{number}", {"w": old}, versioned=False):
            old.buffer = None
            new = on_gpu(WHOLE)
            if new.address != old.address:
                continue
            with pytest.raises(tw.TensorwayError, match=r"suspend\(\)"):
                trainer.attach("new", {"w": new})
        return trainer.attach("new", {"w": new}).device
    return None


def test_freeing_an_attached_tensor_is_named_when_its_address_comes_back(doubled_site):
    assert doubled_site.run(attach_where_a_mapped_tensor_was) == "cuda:0"


def write_behind_a_slow_kernel(trainer, gateway, _):
    local, remote = (on_gpu(np.zeros(4096, np.uint8)) for _ in range(2))
    policy, replica = (
        trainer.attach("policy", {"w": local}),
        gateway.attach("replica", {"w": remote}),
    )
    for version in (1, 2):
        with policy.write(version), on_device(local.uuid):
            doubles.occupy(local.stream, 0.3)
            local.queue_fill(version)
        replica.pull("policy").wait(60)
        assert set(remote.get()) == {version}


def test_work_queued_on_the_users_stream_comes_first(doubled_site):
    doubled_site.run(write_behind_a_slow_kernel)


def mapped_allocations(pids):
    """Each of the doubles' allocations is a memfd."""
    lines = [line for pid in pids for line in open(f"/proc/{pid}/maps")]  # noqa: SIM115
    return {line.split()[4] for line in lines if "gpu-double" in line}


def suspend_and_resume(trainer, gateway, _, workers):
    def shared():
        return len(mapped_allocations(workers) & mapped_allocations([os.getpid()]))

    local, held = on_gpu(WHOLE), {"w": on_gpu(np.zeros_like(WHOLE))}
    policy, replica = (
        trainer.attach("policy", {"w": local}),
        gateway.attach("replica", lambda: held),
    )
    with policy.write(1):
        pass
    replica.pull("policy").wait(60)
    assert shared() == 1
    replica.suspend()
    assert shared() == 0
    before = doubles.counters()["device_bytes"]
    held.clear()
    assert before - doubles.counters()["device_bytes"] >= WHOLE.nbytes
    held["w"] = on_gpu(np.zeros_like(WHOLE))
    replica.resume()
    replica.pull("policy").wait(60)
    np.testing.assert_array_equal(held["w"].get(), WHOLE)


def test_suspend_lets_the_memory_go(doubled_site):
    doubled_site.run(suspend_and_resume, doubled_site.workers("gateway"))


def succeeds(start):
    try:
        start().wait(60)
    except tw.TensorwayError:
        return False
    return True


def pull_through_a_fault(trainer, gateway, _, flag, victims):
    local, remote = on_gpu(WHOLE), on_gpu(np.zeros_like(WHOLE))
    policy, replica = (
        trainer.attach("policy", {"w": local}),
        gateway.attach("replica", {"w": remote}),
    )
    with policy.write(1):
        pass
    replica.pull("policy").wait(60)
    with policy.write(2):
        local.set(WHOLE + 2)
    flag.touch()
    try:
        started, transfer = time.monotonic(), replica.pull("policy")
        for pid in victims:
            time.sleep(0.3)
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(tw.TensorwayError) as failure:
            transfer.wait(60)
        seconds = time.monotonic() - started
    finally:
        flag.unlink()
    assert not isinstance(failure.value, TimeoutError)
    with pytest.raises(tw.TensorwayError), replica.read(timeout=1):
        pass
    eventually(lambda: succeeds(lambda: replica.pull("policy")), 60)
    np.testing.assert_array_equal(remote.get(), WHOLE + 2)
    return seconds


def test_a_dead_peer_ends_in_an_error_and_the_agents_serve_again(doubled_site):
    site = doubled_site
    survivors = site.workers("trainer")
    seconds = site.run(pull_through_a_fault, site.folder / "stall", site.workers("gateway"))
    assert seconds < DEADLINE and site.workers("trainer") == survivors


def copy_from_freed_memory(trainer, gateway, _):
    arrays = {name: on_gpu(WHOLE * n) for n, name in enumerate(("to", "freed", "kept"))}
    for name, array in arrays.items():
        trainer.attach(name, {"w": array}, versioned=False)
    arrays["freed"].buffer = None
    with pytest.raises(tw.TensorwayError, match="died"):
        gateway.copy("freed", "to").wait(60)
    eventually(lambda: succeeds(lambda: trainer.copy("kept", "to")), 60)
    np.testing.assert_array_equal(arrays["to"].get(), WHOLE * 2)


def test_a_fault_on_the_gpu_ends_its_worker_and_another_takes_over(doubled_site):
    doubled_site.run(copy_from_freed_memory)


def test_a_hung_nccl_ends_in_an_error_and_the_agents_serve_again(doubled_site):
    site = doubled_site
    before = site.workers("gateway")
    seconds = site.run(pull_through_a_fault, site.folder / "hang", [])
    assert seconds < 2 * DEADLINE and site.workers("gateway") != before
