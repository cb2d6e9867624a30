"""Whoever serves a pull, the reader gets what the set that it named would have given it."""

import ml_dtypes
import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, waits_for

SQUARE = np.arange(16, dtype=np.float32).reshape(4, 4)


@pytest.fixture
def attach(connect, unique):
    clients = {node: connect(node) for node in ("trainer", "serve")}

    def attach(name, tensors, node="serve", **options):
        return clients[node].attach(unique(name), tensors, **options)

    attach.zeros = lambda shape=SQUARE.shape, dtype="float32": clients["serve"].empty(shape, dtype)
    attach.client = clients["serve"]
    return attach


def trainer(attach, tensors, **options):
    policy = attach("policy", tensors, "trainer", **options)
    with policy.write(1):
        pass
    return policy


def pull(replica, source, *args, **options):
    return replica.pull(source.name, *args, **options).wait(WAIT)


def tied(array):
    return {"embed": array, "head": array}


def untied(embed, head, shape=SQUARE.shape):
    return {"embed": np.full(shape, embed, np.float32), "head": np.full(shape, head, np.float32)}


def test_a_tied_replica_fails_alone_and_spoils_nothing_in_a_broadcast(attach):
    shape = (1024, 1024)
    policy = trainer(attach, untied(1, 2, shape))
    tensors = {name: attach.zeros(shape) for name in ("embed", "head")}
    first, second = attach("a-tied", tied(attach.zeros(shape))), attach("b-untied", tensors)
    copy = attach.client.copy(policy.name, [first.name, second.name])
    with pytest.raises(tw.TensorwayError, match="ties the tensors 'embed', 'head', but in policy"):
        copy.wait(WAIT)
    with second.read():
        assert (tensors["embed"] == 1).all() and (tensors["head"] == 2).all()
    with pytest.raises(tw.TensorwayError, match="holds no version"), first.read():
        pass


def test_equal_tensors_fill_a_tie_once_and_it_then_serves_both(attach):
    policy = trainer(attach, untied(3, 3))
    result = pull(attach("tied", tied(attach.zeros())), policy)
    assert (result.bytes, result.verified) == (SQUARE.nbytes, None)
    policy.close()
    tensors = untied(0, 0)
    pull(attach("late", tensors), policy)
    assert (tensors["embed"] == 3).all() and (tensors["head"] == 3).all()


def test_a_name_that_only_a_tie_filled_is_served_only_to_the_same_tie(attach):
    policy = trainer(attach, {"head": SQUARE.copy()})
    early = attach("early", tied(attach.zeros()))
    pull(early, policy)
    assert pull(early, policy).bytes == 0
    policy.close()
    pull(attach("tied", tied(array := attach.zeros())), policy, 1)
    np.testing.assert_array_equal(array, SQUARE)
    with pytest.raises(tw.TensorwayError, match="gone"):
        pull(attach("untied", untied(0, 0)), policy, 1)


def test_a_replica_without_the_head_cannot_hide_that_it_differs(attach):
    policy = trainer(attach, untied(1, 2))
    pull(attach("partial", {"embed": attach.zeros()}), policy)
    policy.suspend()
    waiting = attach("tied", tied(attach.zeros())).pull(policy.name)
    waits_for(waiting, "is suspended")
    policy.resume()
    with pytest.raises(tw.TensorwayError, match="ties the tensors"):
        waiting.wait(WAIT)


def test_pulling_one_name_of_a_tie_takes_the_other_out_of_service(attach):
    policy = trainer(attach, untied(1, 2))
    replica = attach("tied", tied(attach.zeros()))
    pull(replica, policy, tensors=["head"])
    pull(replica, policy, tensors=["embed"])
    policy.close()
    with pytest.raises(tw.TensorwayError, match="gone"):
        pull(attach("late", untied(0, 0)), policy, 1)


@pytest.mark.parametrize("agree", [True, False])
def test_tensors_that_overlap_are_compared(attach, agree):
    policy = trainer(attach, {"all": SQUARE.copy(), "top": SQUARE[:2] + (not agree)})
    array = attach.zeros()
    replica = attach("overlapping", {"all": array, "top": array[:2]})
    if agree:
        pull(replica, policy)
        np.testing.assert_array_equal(array, SQUARE)
    else:
        with pytest.raises(tw.TensorwayError, match=r"'all', 'top' of .* share memory"):
            pull(replica, policy)


def test_interleaved_tensors_do_not_overlap(attach):
    policy = trainer(attach, untied(1, 2, (4, 2)))
    array = attach.zeros()
    result = pull(attach("fused", {"embed": array[:, ::2], "head": array[:, 1::2]}), policy)
    assert array.tolist() == [[1, 2, 1, 2]] * 4 and result.verify_seconds == 0


@pytest.mark.parametrize("page", [1, 2])
def test_a_tie_is_compared_in_the_pages_that_are_copied(attach, page):
    def cache(name, arrays):
        shards = {key: tw.Shard(array, dims=("page", "x")) for key, array in arrays.items()}
        return attach(name, shards, versioned=False)

    arrays = {"embed": attach.zeros(), "head": attach.zeros()}
    arrays["embed"][...] = arrays["head"][...] = SQUARE
    arrays["head"][2] = -1
    source, target = cache("prefill", arrays), cache("decode", tied(array := attach.zeros()))
    copy = attach.client.copy(source.select(page=[0, page]), target.select(page=[3, 0]))
    if page == 2:
        with pytest.raises(tw.TensorwayError, match="ties the tensors"):
            copy.wait(WAIT)
    else:
        copy.wait(WAIT)
        np.testing.assert_array_equal(array[[3, 0]], SQUARE[:2])


def test_what_came_through_a_narrower_replica_is_fetched_again_from_the_trainer(attach):
    values = np.array([1.2345678, 70000], np.float32)
    policy = trainer(attach, {"w": values})
    pull(half := attach("half", {"w": attach.zeros(2, "float16")}), policy)
    wide = attach("wide", {"w": (array := attach.zeros(2))})
    with pytest.warns(tw.TransferWarning, match=r"the tensors 'w' of wide.* were rounded"):
        pull(wide, half)
    assert array.tolist() == [1.234375, np.inf]
    pull(wide, policy)
    np.testing.assert_array_equal(array, values)
    assert pull(wide, policy).bytes == 0


def test_a_replica_serves_each_tensor_by_how_it_holds_that_one(attach):
    values = {"w": SQUARE / 7, "router": SQUARE / 3}
    policy = trainer(attach, values)
    mixed = {"w": attach.zeros(dtype=ml_dtypes.bfloat16), "router": attach.zeros()}
    pull(attach("mixed", mixed), policy)
    policy.close()
    pull(attach("late", {"router": (array := attach.zeros(dtype="float16"))}), policy, 1)
    np.testing.assert_array_equal(array, values["router"].astype(np.float16))


def test_a_transposed_replica_serves_only_those_that_name_their_dimensions(attach):
    policy = trainer(attach, {"w": tw.Shard(SQUARE.copy(), dims=("out", "in"))})
    pull(attach("transposed", {"w": tw.Shard(attach.zeros(), dims=("in", "out"))}), policy)
    plain = attach("plain", {"w": (by_position := attach.zeros())})
    with policy.write(2):
        waiting = plain.pull(policy.name)
        waits_for(waiting, "inside write")
        named = attach("named", {"w": tw.Shard(by_name := attach.zeros(), dims=("in", "out"))})
        assert pull(named, policy).version == 1
    assert waiting.wait(WAIT).version == 2
    assert by_name.tolist() == SQUARE.T.tolist() and by_position.tolist() == SQUARE.tolist()


@pytest.mark.parametrize("trainer_is", ["closed", "writing", "suspended"])
def test_after_runs_or_the_pull_fails(attach, trainer_is):
    policy, calls = trainer(attach, {"w": SQUARE.copy()}), []
    pull(replica := attach("replica", {"w": attach.zeros()}), policy)
    if trainer_is == "closed":
        policy.close()
        with pytest.raises(tw.TensorwayError, match=r"no other set holds it, and `after`"):
            pull(replica, policy, after=lambda: calls.append(1))
        return
    if trainer_is == "writing":
        with policy.write(2):
            waiting = replica.pull(policy.name, min_version=1, after=lambda: calls.append(1))
            waits_for(waiting, "inside write")
    else:
        policy.suspend()
        waits_for(waiting := replica.pull(policy.name, after=lambda: calls.append(1)), "suspended")
        policy.resume()
    waiting.wait(WAIT)
    assert calls == [1]


def test_a_pull_undoes_what_after_did_and_never_with_an_older_version(attach):
    policy = trainer(attach, {"w": SQUARE.copy()})
    pull(attach("stale", {"w": attach.zeros()}), policy)
    with policy.write(2):
        pass
    replica = attach("replica", {"w": (array := attach.zeros())})
    pull(replica, policy, after=lambda: array.fill(9))
    policy.suspend()
    waits_for(waiting := replica.pull(policy.name), "is suspended")
    policy.resume()
    assert waiting.wait(WAIT).version == 2
    np.testing.assert_array_equal(array, SQUARE)


@pytest.mark.parametrize("second", ["equal", "different", "overlapping"])
def test_verify_compares_ranks_that_hold_the_same_box(attach, second):
    other = {
        "equal": SQUARE.copy(),
        "different": SQUARE + 1,
        "overlapping": tw.Shard(SQUARE[1:3] + 1, SQUARE.shape, (1, 0)),
    }[second]
    for rank, tensor in enumerate((SQUARE.copy(), other)):
        policy = trainer(attach, {"w": tensor}, rank=rank, world_size=2)
    replica = attach("replica", {"w": attach.zeros()})
    if second == "equal":
        assert pull(replica, policy, verify=True).verified
    else:
        with pytest.raises(tw.TensorwayError, match=r"tensor 'w', so they were taken for replicas"):
            pull(replica, policy, verify=True)


@pytest.mark.parametrize("lacks", ["a tensor", "some rows"])
def test_a_pull_waits_for_the_trainer_if_the_only_replica_lacks_something(attach, lacks):
    policy = trainer(attach, untied(1, 2))
    partial = {"embed": attach.zeros()}
    if lacks == "some rows":
        partial["head"] = tw.Shard(attach.zeros((2, 4)), SQUARE.shape)
    pull(attach("partial", partial), policy)
    tensors = untied(0, 0)
    with policy.write(2):
        waits_for(waiting := attach("whole", tensors).pull(policy.name), "inside write")
    assert waiting.wait(WAIT).version == 2 and (tensors["head"] == 2).all()


def test_a_replica_that_waits_is_told_that_the_trainer_went_back(attach):
    policy, replica = (
        attach("policy", {"w": SQUARE.copy()}),
        attach("replica", {"w": attach.zeros()}),
    )
    with policy.write(9):
        pass
    pull(replica, policy)
    waiting = replica.pull(policy.name, min_version=10)
    policy.close()
    with attach("policy", {"w": SQUARE.copy()}).write(5):
        pass
    waits_for(waiting, f"it is at version 5. {policy.name} has been restarted since")


def test_a_trainer_that_restored_itself_from_a_replica_serves_that_version(attach):
    policy = trainer(attach, {"w": SQUARE.copy()})
    pull(replica := attach("replica", {"w": attach.zeros()}), policy)
    policy.close()
    pull(restarted := attach("policy", {"w": attach.zeros()}), replica)
    array = attach.zeros()
    assert pull(attach("late", {"w": array}), restarted).version == 1
    np.testing.assert_array_equal(array, SQUARE)


def test_a_copy_of_rows_waits_for_the_trainer_if_the_only_replica_lacks_the_tensor(attach):
    policy = trainer(attach, {name: tw.Shard(SQUARE.copy(), dims=("row", "x")) for name in "wv"})
    pull(attach("partial", {"v": tw.Shard(attach.zeros(), dims=("row", "x"))}), policy)
    array = attach.zeros()
    rows = attach("rows", {"w": tw.Shard(array, dims=("row", "x"))}, versioned=False)
    with policy.write(2):
        copy = attach.client.copy(policy.select(row=[3]), rows.select(row=[0]))
        waits_for(copy, "inside write")
    copy.wait(WAIT)
    np.testing.assert_array_equal(array[0], SQUARE[3])
