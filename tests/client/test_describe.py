"""`Client.describe` and `TensorSet.withdraw`, which only newer agents offer."""

import threading

import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, AttachedSet, waits_for, weights
from tensorway.client import describe
from tensorway.core.release import FIRST_RELEASE

ONE = weights(1)


def test_a_replica_can_tell_that_its_trainer_went_back(connect, unique, monkeypatch):
    decoded, decode = [], describe.decode_rank_layout
    monkeypatch.setattr(describe, "decode_rank_layout", lambda m: decoded.append(m) or decode(m))
    client, name = connect("serve"), unique("policy")
    with pytest.raises(tw.InputError, match=f"no set named '{name}'"):
        client.describe(name)
    policy = AttachedSet(connect("trainer"), name, ONE, ranks=2, snapshots=2)
    assert client.describe(name).versions == []
    for version in (7, 8, 9):
        policy.write(version, ONE)
    before = client.describe(name)
    assert before.tensors == {"w0": ((8, 6), "float32"), "w1": ((5, 7), "float32")}
    assert (before.tensors["w1"].shape, before.tensors["w1"].dtype) == ((5, 7), "float32")
    assert (before.world_size, before.versions) == (2, [8, 9])
    assert len(decoded) == 1  # the tensors were sent only once
    replica = AttachedSet(client, unique("replica"), ONE)
    replica.pull(policy)
    assert client.describe(replica.name).epoch == before.epoch

    policy.close()
    AttachedSet(connect("trainer"), name, ONE, dtype="float16").write(5, ONE)
    after = client.describe(name)
    assert (after.world_size, after.versions, after.tensors["w0"].dtype) == (1, [5], "float16")
    assert after.epoch != before.epoch == client.describe(replica.name).epoch


@pytest.fixture
def caches(connect, unique):
    client = connect("trainer")
    pages = [client.empty(4, "uint8") for _ in range(2)]
    pages[0][...] = 7
    source, destination = (
        client.attach(unique(name), {"kv": each}, versioned=False)
        for name, each in zip("ab", pages, strict=True)
    )
    return client, source, destination, pages[1]


class Event:
    """Stands in for a torch event."""

    def __init__(self, is_complete):
        self.is_complete, self.queried = is_complete, threading.Event()

    def query(self):
        self.queried.set()
        return self.is_complete


@pytest.mark.parametrize("event", ["none", "completes later", "never completes"])
def test_a_withdrawn_tag_starts_no_copy_and_can_be_used_again(caches, event):
    client, source, destination, received = caches
    pending = None if event == "none" else Event(False)
    source.ready("req-7", pending)
    assert pending is None or pending.queried.wait(WAIT)
    source.withdraw("req-7")
    if event == "completes later":
        pending.is_complete = True
    # Events are awaited in turn, so once this copy is done, the first wait has ended too.
    source.ready("other", Event(True))
    client.copy(source, destination, tag="other", when_ready=True).wait(WAIT)
    received[...] = 0

    copy = client.copy(source, destination, tag="req-7", when_ready=True)
    waits_for(copy, "has not said 'req-7' is ready")
    assert not received.any()
    source.ready("req-7", Event(True))
    copy.wait(WAIT)
    np.testing.assert_array_equal(received, [7] * 4)


def test_a_withdrawn_arrival_does_not_pass_for_the_next(caches):
    client, source, destination, _ = caches
    client.copy(source, destination, tag="req-7").wait(WAIT)
    destination.withdraw("req-7")
    waits_for(destination.arrival("req-7"), "nobody has asked for a copy tagged 'req-7'")


def test_an_agent_without_the_feature_is_named_with_its_release(caches):
    client, source, _, _ = caches
    client._connection._release = FIRST_RELEASE
    for call in (lambda: client.describe(source.name), lambda: source.withdraw("tag")):
        with pytest.raises(tw.InputError, match=r"node trainer runs release 0\.1\.0, which lacks"):
            call()
