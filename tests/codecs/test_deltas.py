"""Deltas and compression as a user meets them. The links are only declared slow."""

import contextlib
import random
import warnings
from collections import Counter
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import tensorway as tw
from rigs.chaos.processes import workers_of
from rigs.quantized import BLOCKS
from rigs.quantized_sets import QuantizedSet
from rigs.sets import WAIT, AttachedSet, waits_for

BFLOAT16 = ml_dtypes.bfloat16
CLUSTER = """
nodes:
  trainer:
    devices: [cpu:0]
    networks: {east: 100Mbit, fast: 400Gbit, thin: {bandwidth: 100Mbit, compress: true}}
  gateway:
    devices: [cpu:0]
    networks: {east: 100Mbit, west: 100Mbit, fast: 400Gbit, thin: 100Mbit}
  serve: {devices: [cpu:0], networks: {west: 100Mbit}}
"""
SHAPES = {"up": (301, 517), "down": (256, 128)}
SIZE = 2 * sum(rows * columns for rows, columns in SHAPES.values())
SLOW = tw.Hints(only_networks=("east", "west"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    (path := tmp_path_factory.mktemp("deltas") / "cluster.yaml").write_text(CLUSTER)
    with tw.LocalCluster(path, deadline=60) as cluster:
        yield cluster


class Training:
    """Float32 masters, of which each step changes about one in a hundred once they are rounded."""

    def __init__(self, clients, unique, **options):
        self._clients, self._unique, self._rng = clients, unique, np.random.default_rng(0)
        self.masters = {
            n: self._rng.normal(0, 0.02, s).astype(np.float32) for n, s in SHAPES.items()
        }
        self.version = 0
        options = {"snapshots": 2, "snapshot_dtype": BFLOAT16, "deltas": True} | options
        self.policy = AttachedSet(clients["trainer"], unique("policy"), self.masters, 2, **options)
        self.step()

    @property
    def rounded(self):
        return {name: master.astype(BFLOAT16) for name, master in self.masters.items()}

    def step(self, count=1, rate=3e-7):
        for _ in range(count):
            for master in self.masters.values():
                master += rate * self._rng.standard_normal(master.shape, np.float32)
            self.version += 1
            self.policy.write(self.version, self.masters)

    def replica(self, name="replica", node="serve", dtype=BFLOAT16, **options):
        client = self._clients[node]
        return AttachedSet(client, self._unique(name), self.masters, 3, 1, dtype, **options)

    def pull(self, replica, hints=SLOW, **options):
        """Checks every byte, and returns the share of the weights' size that left the trainer."""
        result = replica.pull(self.policy, hints=hints, **options)
        replica.check(self.version, self.rounded)
        return share_sent(result)


def share_sent(result, sender="trainer"):
    return sum(hop.bytes for hop in result.traffic if hop.sender == sender) / SIZE


@pytest.fixture
def clients(cluster):
    with contextlib.ExitStack() as stack:
        yield {
            node: stack.enter_context(tw.connect(cluster.socket(node))) for node in cluster.nodes
        }


@pytest.fixture
def training(clients, unique):
    return Training(clients, unique)


@pytest.mark.parametrize("options", [{}, {"snapshots": 1}, {"snapshots": 3, "shared": False}])
def test_after_one_whole_copy_each_step_sends_only_its_changes(clients, unique, options):
    training = Training(clients, unique, **options)
    replica = training.replica(shared=not options)
    assert training.pull(replica) == 1
    for _ in range(4):
        before = training.rounded
        training.step()
        changes = sum(np.count_nonzero(before[n] != now) for n, now in training.rounded.items())
        assert changes / 2 < training.pull(replica, verify=True) * SIZE < changes * 1.5


def test_a_result_counts_the_shards_bytes_and_the_wires(training):
    training.pull(replica := training.replica())
    training.step()
    result = replica.pull(training.policy, hints=SLOW)
    assert result.bytes == SIZE
    assert 0 < share_sent(result) == share_sent(result, "gateway") < 0.01


def test_a_replica_32_versions_behind_gets_one_delta_and_one_past_the_history_everything(training):
    near, far = training.replica("near"), training.replica("far")
    training.pull(near), training.pull(far)
    training.step(32)
    assert training.pull(near) < 0.05
    near.close()
    training.step(30)
    assert training.pull(far) == 1
    training.step()
    assert training.pull(far) < 0.01


def test_a_first_copy_that_outlasts_the_history_still_settles_on_deltas(cluster, training):
    slow, first = training.replica(), training.rounded
    (worker,) = workers_of(cluster.process("serve").pid)
    worker.suspend()
    try:
        waits_for(slow.start_pull(training.policy, hints=SLOW)[0], "waits for")
        training.step(62)
    finally:
        worker.resume()
    slow.check(1, first)
    assert training.pull(slow) < 0.08


def test_the_history_goes_round_its_ring(training):
    training.pull(replica := training.replica())
    for _ in range(12):
        training.step(2, rate=5e-6)
        assert training.pull(replica) < 0.2


def test_a_delta_leads_to_an_older_snapshot_too(training):
    training.pull(replica := training.replica())
    training.step()
    wanted = training.rounded
    training.step()
    assert share_sent(replica.pull(training.policy, version=2, hints=SLOW)) < 0.01
    replica.check(2, wanted)


def test_a_broadcast_is_divided_by_base_and_sends_each_delta_once(clients, training):
    replicas = [training.replica(f"r{n}", node) for n, node in enumerate(["serve", "gateway"] * 2)]
    names = [each.name for each in replicas]

    def broadcast(some):
        copy = clients["trainer"].copy(training.policy.name, some, training.version, hints=SLOW)
        return copy.wait(WAIT)

    broadcast(names)
    training.step()
    one_step = share_sent(result := broadcast(names[:2]))
    assert share_sent(result, "gateway") == one_step < 0.01
    training.step()
    assert 2 * one_step < share_sent(broadcast(names)) < 3 * one_step
    training.step()
    replicas.append(training.replica("new"))
    assert 1 < share_sent(broadcast([*names, replicas[-1].name])) < 1.01
    for replica in replicas:
        replica.check(training.version, training.rounded)


def test_a_base_that_was_changed_behind_our_back_is_noticed_and_copied_whole(training):
    training.pull(replica := training.replica())
    replica.arrays[1]["up"][200, 3] = 7
    training.step()
    assert training.pull(replica) == 1
    training.step()
    assert training.pull(replica) < 0.01


def test_a_prefetched_copy_is_the_base_of_an_engine_that_repacks(training):
    engine = training.replica()
    for is_first in (True, False, False):
        training.step()
        fetches = [each.prefetch(training.policy.name, hints=SLOW) for each in engine.handles]
        share = max(share_sent(fetch.wait(WAIT)) for fetch in fetches)
        assert share == 1 if is_first else 0 < share < 0.01
        assert training.pull(engine, version=training.version, after=lambda: None) == 0


def test_a_version_that_came_with_after_is_no_base(training):
    training.pull(replica := training.replica())
    training.step()
    assert training.pull(replica, after=lambda: None) < 0.01
    training.step()
    assert training.pull(replica) == 1


def test_tensors_that_a_subset_left_behind_are_no_base(training):
    training.pull(replica := training.replica())
    for _ in range(2):
        training.step()
        assert share_sent(replica.pull(training.policy, tensors="up", hints=SLOW)) < 0.01
    training.step()
    assert training.pull(replica) == 1


def test_a_restarted_trainers_numbers_are_no_base(clients, unique, training):
    training.pull(replica := training.replica())
    training.policy.close()
    again = Training(clients, unique)
    again.step()
    assert again.pull(replica) == 1


def test_a_write_that_raises_leaves_the_history_whole(training):
    training.pull(replica := training.replica())
    with pytest.raises(KeyError), training.policy.handles[0].write(2):
        training.policy.arrays[0]["up"][...] = 0
        raise KeyError
    training.step()
    assert training.pull(replica) < 0.01


@pytest.mark.parametrize(("snapshots", "whole"), [(1, 0.5), (2, 0)])
def test_a_snapshot_that_an_interrupt_left_half_written_is_never_compared_with(
    clients, unique, snapshots, whole, monkeypatch
):
    training = Training(clients, unique, snapshots=snapshots)
    training.pull(replica := training.replica())

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tensorway.memory.recorder.Recorder._append", interrupt)
        training.step()
    training.step()
    assert whole < training.pull(replica) < whole + 0.02  # The other rank sends its delta.
    training.step()
    assert training.pull(replica) < 0.01


def test_a_number_that_is_used_again_after_a_failed_write_names_only_the_new_values(
    training, monkeypatch
):
    training.pull(replica := training.replica())

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tensorway.client.locks.BlockLock.unlock", interrupt)
        training.step()
    training.version -= 1
    training.step()
    assert 0.5 < training.pull(replica) < 0.52


def test_the_history_survives_suspend_and_memory_that_is_replaced(training):
    training.pull(replica := training.replica())
    for handle in (*training.policy.handles, *replica.handles):
        handle.suspend()
        handle.resume(keep_version=True)
    training.step()
    assert training.pull(replica) < 0.01


def test_no_delta_is_used_on_a_fast_link_or_when_everything_has_changed(training):
    training.pull(replica := training.replica(node="gateway"))
    training.step()
    assert training.pull(replica, tw.Hints(only_networks="fast")) == 1
    training.step(rate=1.0)
    assert training.pull(replica) == 1
    training.step(rate=1e-5)
    assert training.pull(replica) < 0.01


def test_a_wider_replica_gets_deltas(training):
    replica = training.replica(dtype=np.float32)
    with pytest.warns(tw.TransferWarning, match="rounded"):
        training.pull(replica)
        training.step()
        assert training.pull(replica) < 0.01


def test_a_cast_on_the_way_makes_the_copy_whole_and_the_user_is_told(clients, unique):
    training = Training(clients, unique, snapshot_dtype=None)
    with warnings.catch_warnings(action="error"):
        training.pull(replica := training.replica())
    training.step()
    with pytest.warns(tw.TransferWarning, match="'down', 'up' .* not as a delta.* snapshot_dtype"):
        assert training.pull(replica) == 1


def test_deltas_need_snapshots(clients):
    with pytest.raises(tw.InputError, match="deltas=True needs snapshots"):
        clients["trainer"].attach("refused", {"w": np.zeros(4)}, deltas=True)


@pytest.mark.parametrize("snapshots", [1, 2])
def test_tied_strided_and_odd_tensors_with_named_dims(clients, unique, snapshots):
    rng = np.random.default_rng(0)
    embed = rng.normal(0, 1, (2100, 1031)).astype(BFLOAT16)  # more than one batch
    held = {
        "embed": embed,
        "flags": rng.integers(0, 255, (33, 77), np.uint8),
        "head": embed,
        "strided": rng.normal(0, 1, (90, 140))[::-1, ::2],
        "void": np.zeros((0, 3), np.float32),
    }
    wanted = {name: np.zeros(array.shape[::-1], array.dtype) for name, array in held.items()}
    wanted["head"] = wanted["embed"]

    def attach(node, arrays, dims, **options):
        shards = {name: tw.Shard(array, dims=dims) for name, array in arrays.items()}
        return clients[node].attach(unique(node), shards, **options)

    policy = attach("trainer", held, ("row", "column"), snapshots=snapshots, deltas=True)
    replica = attach("serve", wanted, ("column", "row"))
    for version in range(1, 4):
        with policy.write(version):
            for array in (embed, held["flags"], held["strided"]):
                array[rng.integers(len(array), size=50), rng.integers(array.shape[1], size=50)] += 1
                array[-1, -1] += 1
        result = replica.pull(policy.name, hints=SLOW).wait(WAIT)
        assert (result.traffic[0].bytes < 4000) == (version > 1)
        assert all(wanted[name].T.tobytes() == held[name].tobytes() for name in held)


def test_a_hop_that_asks_for_it_is_compressed_in_either_direction(clients, unique):
    training = Training(clients, unique, deltas=False)
    hints = tw.Hints(only_networks=("thin", "west"))
    replica = training.replica()
    assert 0.6 < training.pull(replica, hints) < 0.7
    back = training.replica("back", "trainer")
    result = back.pull(replica, hints=hints)
    back.check(1, training.rounded)
    assert share_sent(result, "serve") >= 1 and 0.6 < share_sent(result, "gateway") < 0.7


def test_deltas_follow_a_compressed_first_copy(training):
    hints = tw.Hints(only_networks=("thin", "west"))
    replica = training.replica()
    assert 0.6 < training.pull(replica, hints) < 0.7
    training.step()
    assert training.pull(replica, hints) < 0.01


@pytest.mark.parametrize("seed", [0, 3])
def test_engines_that_prefetch_at_random_always_get_the_trainers_bytes(clients, unique, seed):
    """Plain, repacking and quantised engines serve each other, while bases come and go."""
    rng = random.Random(seed)
    training = Training(clients, unique, snapshots=rng.choice([2, 3]))
    policy, history, fetched = training.policy, {1: training.rounded}, {}
    format = rng.choice(sorted(BLOCKS))
    engines = [
        training.replica("plain"),
        training.replica("repacking", "gateway", shared=False),
        QuantizedSet(clients["serve"], unique("codes"), training.masters, format, 2, seed % 2),
    ]
    counts = Counter()

    def spoil(engine):
        for arrays in engine.arrays:
            arrays["up"][...] = 7

    for _ in range(40):
        engine, draw = rng.choice(engines), rng.random()
        options = {"hints": SLOW, "verify": rng.random() < 0.3}
        if draw < 0.3:
            training.step(rate=rng.choice([0, 3e-7, 3e-7, 1e-2]))
            history[training.version] = training.rounded
        elif draw < 0.65:
            tensors = rng.choice([None, None, None, "up"])
            calls = [h.prefetch(policy.name, tensors=tensors, **options) for h in engine.handles]
            if rng.random() < 0.15:
                calls[0].cancel()
            with contextlib.suppress(tw.CancelledError):
                fetched.pop(engine, None)
                result = [call.wait(WAIT) for call in calls].pop()
                fetched[engine] = result.version, tensors
                counts["deltas"] += 0 < share_sent(result) < 0.1
        elif engine in fetched and draw < 0.9:
            version, tensors = fetched[engine]
            assert not engine.pull(policy, version=version, tensors=tensors, **options).traffic
            if tensors is None:
                engine.check(version, history[version])
            if engine is engines[1]:
                engine.pull(policy, version=version, tensors="up", after=partial(spoil, engine))
            counts["local pulls"] += 1
        else:
            assert engine.pull(policy, **options).version == training.version
            engine.check(training.version, training.rounded)
    assert counts["deltas"] and counts["local pulls"]
