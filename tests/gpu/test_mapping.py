"""Peer reads and VMM memory, through a real agent with two GPUs. Bodies run in the client."""

import contextlib
import os
import resource
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorway as tw
from rigs import doubles
from rigs.commands import eventually, running
from rigs.gpu.arrays import GpuArray
from rigs.gpu.machines import on_doubles
from rigs.gpu.site import Site
from tensorway.client.memory import vmm_handles
from tensorway.core.deadlines import Deadlines
from tensorway.core.limits import MAX_DESCRIPTORS
from tensorway.memory.cuda import export_descriptor
from tensorway.protos import local_pb2 as pb

CLUSTER = """
registers: {count: 2, size: 1MiB}
nodes: {one: {devices: [cuda:0, cuda:1]}}
"""
DEADLINES = Deadlines(4.0)
WHOLE = np.arange(100 * 1000, dtype=np.float32).reshape(100, 1000)  # seven VMM allocations
GRANULE = 1 << 16


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    made = Site(tmp_path_factory.mktemp("peers"), on_doubles(gpus=2), CLUSTER, DEADLINES.total)
    with contextlib.closing(made):
        yield made


@pytest.fixture
def agent(site):
    return site.cluster.process("one").pid


def on_gpu(gpu, values, **options):
    return GpuArray(values, ordinal=1 - gpu, **options)


def worker_of(agent, gpu):
    for worker in psutil.Process(agent).children():
        with contextlib.suppress(psutil.Error):
            if worker.environ().get("CUDA_VISIBLE_DEVICES", "").startswith(doubles.uuid_of(gpu)):
                return worker
    return None


def shared_with(process):
    """Counts the mappings of this process's GPU memory in another. On the doubles it is memfds."""

    def files(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return [line.split()[4] for line in lines if "gpu-double" in line]

    ours = set(files(os.getpid()))
    return sum(inode in ours for inode in files(process.pid))


def open_handles(pid):
    names = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(path))
    return sum("gpu-double-vmm" in name for name in names)


@contextlib.contextmanager
def fault(path):
    path.touch()
    try:
        yield
    finally:
        path.unlink()


class Pair:
    """A source on the first GPU, and on the second a destination that takes some of its columns."""

    def __init__(self, client, **options):
        self.held = {"w": on_gpu(0, WHOLE, **options)}
        self.columns = on_gpu(1, np.zeros((100, 300), np.float64), **options)
        shard = tw.Shard(self.columns, WHOLE.shape, (0, 700))
        self.policy = client.attach("policy", lambda: self.held)
        self.replica = client.attach("replica", {"w": shard})
        self.version = 0

    def publish(self):
        self.version += 1
        with self.policy.write(self.version):
            self.held["w"].set(WHOLE + self.version)

    def check(self):
        np.testing.assert_array_equal(self.columns.get(), WHOLE[:, 700:] + self.version)

    def sync(self):
        self.publish()
        self.replica.pull("policy", verify=True).wait(60)
        self.check()

    def close(self):
        self.policy.close()
        self.replica.close()


def map_and_unmap_a_peer(client, agent, vmm):
    reader, each = worker_of(agent, 1), 7 if vmm else 1
    with warnings.catch_warnings(action="error"), contextlib.closing(Pair(client, vmm=vmm)) as pair:
        own = shared_with(reader)
        assert own
        for _ in range(2):
            pair.sync()
            assert shared_with(reader) > own
        pair.policy.suspend()
        assert (shared_with(reader), shared_with(worker_of(agent, 0))) == (own, 0)
        pair.policy.resume()
        pair.sync()
        former, pair.held["w"] = pair.held["w"], on_gpu(0, WHOLE, vmm=vmm)
        pair.publish()
        assert shared_with(reader) == own
        pair.sync()
        assert open_handles(agent) == (each + 4 if vmm else 0)
        assert open_handles(reader.pid) == 0
    assert (shared_with(reader), open_handles(agent)) == (0, 0)
    del former


@pytest.mark.parametrize("vmm", [False, True], ids=["cudaMalloc", "VMM"])
def test_a_peer_maps_a_source_until_it_is_suspended_remapped_or_closed(site, agent, vmm):
    site.run(map_and_unmap_a_peer, agent, vmm)


def pull_snapshots(client):
    local, remote = on_gpu(0, WHOLE, vmm=True), on_gpu(1, np.zeros_like(WHOLE))
    policy = client.attach("policy", {"w": local}, snapshots=2)
    with policy, client.attach("replica", {"w": remote}) as replica:
        for version in (1, 2, 3):
            with policy.write(version):
                local.set(WHOLE + version)
            local.set(-WHOLE)
            replica.pull("policy").wait(60)
            np.testing.assert_array_equal(remote.get(), WHOLE + version)


def test_a_peer_reads_whichever_snapshot_holds_the_version(site):
    site.run(pull_snapshots)


def copy_pages(client):
    pages, dims = WHOLE.reshape(20, 5, 1000), ("page", "head", "x")
    prefill, decode = on_gpu(0, pages, vmm=True), on_gpu(1, np.zeros_like(pages))
    source = client.attach("prefill", {"kv": tw.Shard(prefill, dims=dims)}, versioned=False)
    target = client.attach("decode", {"kv": tw.Shard(decode, dims=dims)}, versioned=False)
    expected = np.zeros_like(pages)
    with source, target:
        for reads, writes in (([3, 19, 9], [0, 1, 14]), ([7], [2]), ([0, 1], [19, 0])):
            client.copy(source.select(page=reads), target.select(page=writes)).wait(60)
            expected[writes] = prefill.get()[reads]
            prefill.set(prefill.get() + 1)
            np.testing.assert_array_equal(decode.get(), expected)
        source.ready("old")
        prefill.buffer.sleep()
        source.withdraw("old")
        prefill.buffer.wake()
        for call in (source.ready, source.arrival):
            with pytest.raises(tw.TensorwayError, match=r"suspend\(\) before the engine sleeps"):
                call("tag")
        source.suspend()
        source.resume()
        prefill.set(-pages)
        client.copy(source.select(page=[5]), target.select(page=[5])).wait(60)
        np.testing.assert_array_equal(decode.get()[5], -pages[5])


def test_pages_are_read_from_a_peers_vmm_cache(site):
    site.run(copy_pages)


def sleep_and_wake(client):
    with contextlib.closing(Pair(client, vmm=True)) as pair:
        pair.sync()
        for array in (pair.held["w"], pair.columns):
            before = doubles.counters()["device_bytes"]
            array.buffer.sleep()
            assert before - doubles.counters()["device_bytes"] == array.buffer.size
            array.buffer.wake()
            pair.sync()
        pair.columns.buffer.sleep()
        pair.columns.buffer.wake()
        pair.publish()
        client.copy("policy", "replica").wait(60)
        with pytest.raises(tw.TensorwayError, match="were replaced"), pair.replica.read():
            pass


def test_new_physical_memory_at_the_same_address_is_noticed(site):
    site.run(sleep_and_wake)


def stage(client, reason, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        pair = Pair(client, vmm=True, **options)
    with contextlib.closing(pair):
        pair.sync()
    assert [reason in str(each.message) for each in caught] == [True, True]


def stage_what_is_not_exportable(client):
    stage(client, "exportable", exportable=False)


def stage_for_an_old_agent(client):
    client._connection.features = frozenset()
    stage(client, "the agent's release")


@pytest.mark.parametrize("body", [stage_what_is_not_exportable, stage_for_an_old_agent])
def test_vmm_memory_that_cannot_be_mapped_is_staged(site, body):
    site.run(body)


@contextlib.contextmanager
def open_files_limited(pid, limit):
    process = psutil.Process(pid)
    before = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, before)


def stage_for_an_agent_with_few_files(client, agent):
    array = on_gpu(0, np.zeros(500 * GRANULE, np.uint8), vmm=True)
    with open_files_limited(agent, 600), pytest.warns(match="ulimit -Hn"):
        staged = client.attach("staged", {"w": array})
    with staged:
        assert open_handles(agent) == 0


def test_an_agent_that_is_short_of_descriptors_has_the_memory_staged(site, agent):
    site.run(stage_for_an_agent_with_few_files, agent)


def map_thousands(client, agent):
    count, dims = MAX_DESCRIPTORS + 100, ("page", "x")
    cache, pages = on_gpu(0, np.zeros((count, GRANULE), np.uint8), vmm=True), [0, 2000, count - 1]
    for page in pages:
        cache.buffer.write(cache.address - cache.buffer.address + page * GRANULE, WHOLE[:16] + page)
    found = on_gpu(1, np.zeros((3, GRANULE), np.uint8))
    with open_files_limited(os.getpid(), 256):
        source = client.attach("large", {"kv": tw.Shard(cache, dims=dims)}, versioned=False)
    with source, client.attach("small", {"kv": tw.Shard(found, dims=dims)}, versioned=False) as to:
        assert (open_handles(os.getpid()), open_handles(agent)) == (1, count + 1)
        client.copy(source.select(page=pages), to.select(page=[0, 1, 2])).wait(60)
    for row, page in zip(found.get(), pages, strict=True):
        np.testing.assert_array_equal(row.view(np.float32)[:16000], WHOLE[:16].ravel() + page)


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2 * MAX_DESCRIPTORS,
    reason="the hard limit on open files is too low",
)
def test_a_client_with_few_descriptors_passes_thousands_of_handles(site, agent):
    site.run(map_thousands, agent)


def pass_bad_handles(client, agent):
    array, connection = on_gpu(0, WHOLE, vmm=True), client._connection
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vmm_handles, "export_descriptor", lambda _: os.open(__file__, os.O_RDONLY))
        with pytest.raises(tw.TensorwayError, match="cannot map the client's GPU memory"):
            client.attach("forged", {"w": array})
    fd = export_descriptor(array.address)

    def pass_batch(already_passed):
        batch = pb.Handles(attachment=1, already_passed=already_passed)
        connection.call(pb.ToAgent(handles=batch), [fd]).reply(60, "a batch")

    pass_batch(0)
    with pytest.raises(tw.TensorwayError, match="does not follow"):
        pass_batch(2)
    os.close(fd)
    # The agent answers first, and then closes what it refused.
    eventually(lambda: open_handles(agent) == 1)
    client.close()
    eventually(lambda: open_handles(agent) == 0)


def test_bad_handles_are_refused_and_a_client_that_leaves_takes_its_own_away(site, agent):
    site.run(pass_bad_handles, agent)


def copy_onto_itself(client):
    whole = on_gpu(0, WHOLE, vmm=True)

    def rows(start):
        part = object.__new__(GpuArray)
        vars(part).update(vars(whole), shape=(40, 1000), address=whole.address + start * 4000)
        return {"w": part}

    with contextlib.ExitStack() as stack:
        for name, start in (("top", 0), ("middle", 39), ("below", 40)):
            stack.enter_context(client.attach(name, rows(start), versioned=False))
        with pytest.raises(tw.TensorwayError, match="overlaps"):
            client.copy("top", "middle").wait(60)
        client.copy("top", "below").wait(60)
    np.testing.assert_array_equal(whole.get(), WHOLE[[*range(40), *range(40), *range(80, 100)]])


def test_sets_that_share_vmm_memory_are_told_apart_by_the_byte(site):
    site.run(copy_onto_itself)


def lose_peer_access(client, folder):
    with contextlib.closing(Pair(client)) as pair:
        pair.publish()
        message = "cuda:1 cannot read rank 0 of policy on its peer cuda:0.*PEER_ACCESS"
        with fault(folder / "no_peer_access"), pytest.raises(tw.TensorwayError, match=message):
            pair.replica.pull("policy").wait(60)
        pair.sync()


def test_a_peer_that_cannot_be_mapped_is_named(site):
    site.run(lose_peer_access, site.folder)


def map_slowly(client, folder):
    with contextlib.closing(Pair(client, vmm=True)) as pair, ThreadPoolExecutor() as pool:
        leaving = client.attach("leaving", {"w": on_gpu(0, WHOLE)})
        pair.publish()
        with fault(folder / "slow_mapping"):
            cancelled = pair.replica.pull("policy")
            time.sleep(0.2)
            cancelled.cancel()
            with pytest.raises(tw.TensorwayError, match="cancel"):
                cancelled.wait(DEADLINES.drain)
            pulled, closed = pair.replica.pull("policy"), pool.submit(leaving.close)
            time.sleep(DEADLINES.stall + 2 * DEADLINES.heartbeat)
            assert not pulled.done() and not closed.done()
            with pytest.raises(TimeoutError), pair.policy.write(2, timeout=0.1):
                pass
        pulled.wait(60)
        closed.result(60)
        pair.check()


def test_slow_mapping_is_neither_silence_nor_a_stall_and_the_source_stays_locked(site):
    before = site.workers("one")
    site.run(map_slowly, site.folder)
    assert site.workers("one") == before


def suspend_beside_a_frozen_peer(client, agent):
    with contextlib.closing(Pair(client, vmm=True)) as pair:
        pair.sync()
        reader, owner = worker_of(agent, 1), worker_of(agent, 0)
        reader.send_signal(signal.SIGSTOP)
        pair.policy.suspend()
        assert running([reader, owner]) == [owner]
        pair.policy.resume()
        eventually(lambda: (worker := worker_of(agent, 1)) and shared_with(worker))
        pair.sync()


def test_suspend_waits_until_a_frozen_peer_is_killed_and_its_successor_maps_again(site, agent):
    site.run(suspend_beside_a_frozen_peer, agent)
