"""The public receiver, and what of the vLLM adapter runs without vLLM. See also tests/engines."""

import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
import torch

import tensorway as tw
from rigs.manual import blocks
from tensorway.adapters import Receiver, fused
from tensorway.adapters.releases import importing
from tensorway.adapters.vllm import Updater
from tensorway.launch.scratch import reserve_port


@pytest.fixture
def source():
    return {name: torch.zeros(4, 6) for name in ("gate", "up", "a", "b", "c", "d")}


@pytest.fixture
def write(connect, unique, source):
    policy = connect("trainer").attach(unique("policy"), source)

    def write(version):
        with policy.write(version):
            for tensor in source.values():
                tensor.copy_(torch.randint(1, 100, tensor.shape))

    write.policy = policy
    return write


@pytest.fixture
def receiver(connect, unique):
    def make(targets, name="engine", **options):
        names = unique(name), unique("policy")
        return Receiver(connect("serve"), *names, targets, **{"timeout": 30} | options)

    return make


def test_ranks_get_their_slices_and_different_whole_tensors(source, write, receiver):
    weights = [torch.zeros(4, 6, dtype=torch.bfloat16) for _ in range(2)]
    loaded, ranks = [{}, {}], []
    for rank, whole in enumerate(("ab", "c")):
        place = {"rank": rank, "world_size": 2}
        targets = fused(weights[rank], {"gate": 4, "up": 4}, **place) | dict.fromkeys(whole)
        ranks.append(receiver(targets, load=loaded[rank].update, buffer_bytes=96, **place))
    for version in (1, 2):
        write(version)
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(Receiver.receive, ranks)) == [version] * 2
        for rank, rows in enumerate((slice(0, 2), slice(2, 4))):
            assert torch.equal(weights[rank], torch.cat([source["gate"][rows], source["up"][rows]]))
        expected = [{name: source[name] for name in whole} for whole in ("ab", "c")]
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("buffer_bytes", "batches"),
    [(1 << 20, ["dcba"]), (200, ["dc", "ba"]), (95, ["d", "c", "b", "a"])],
)
def test_whole_tensors_come_in_order_and_in_bounded_batches(
    source, write, receiver, buffer_bytes, batches
):
    seen, buffers = [], []

    def load(tensors):
        assert all(torch.equal(tensor, source[name]) for name, tensor in tensors)
        seen.append("".join(name for name, _ in tensors))
        buffers.extend(weakref.ref(tensor) for _, tensor in tensors)
        # The first batch stays allocated, beside the one that is being loaded.
        assert sum(each().nbytes for each in buffers if each() is not None) <= 2 * buffer_bytes

    write(1)
    receiver(dict.fromkeys("dcba"), load=load, buffer_bytes=buffer_bytes).receive(1)
    assert seen == batches


def test_what_the_engine_does_to_its_weights_reaches_no_peer_and_is_undone(source, write, receiver):
    weight, peers = torch.zeros(4, 6), torch.zeros(4, 6)
    engine = receiver({"a": weight})
    write(1)
    for _ in range(2):
        assert engine.receive() == 1 and torch.equal(weight, source["a"])
        weight.neg_()
    write.policy.close()
    with pytest.raises(tw.TensorwayError):
        receiver({"a": peers}, "peer", timeout=0.2).receive()
    assert not peers.any()


def test_a_peer_starts_from_what_a_sleeping_engine_prefetched(source, write, receiver, connect):
    weight, loaded = torch.zeros(4, 6), {}
    engine = receiver({"a": weight, "b": None}, load=len)
    engine.suspend()
    write(1)
    assert engine.prefetch().wait(30).version == 1 and not weight.any()
    write.policy.close()
    assert engine.receive(1) == 1 and torch.equal(weight, source["a"])
    offered = connect("gateway").source_tensors(engine.source, timeout=30)
    assert offered == dict.fromkeys("ab", ((4, 6), "float32"))
    assert receiver(dict.fromkeys(offered), "peer", load=loaded.update).receive() == 1
    torch.testing.assert_close(loaded, {name: source[name] for name in "ab"}, rtol=0, atol=0)


def test_an_update_can_follow_one_that_failed(source, write, receiver):
    engine = receiver({"a": (weight := torch.zeros(4, 6))})
    write(2)
    with pytest.raises(tw.TensorwayError, match="gone"):
        engine.receive(1)
    with pytest.raises(tw.TensorwayError, match="cannot be read"):
        engine.accept()
    assert engine.receive(2) == 2 and torch.equal(weight, source["a"])


def test_bad_targets_are_named(write, receiver, connect):
    with pytest.raises(tw.InputError, match="'a' have no target"):
        receiver({"a": None})
    with pytest.raises(tw.InputError, match="has no tensors named 'z'"):
        receiver({"z": None}, load=len)
    with pytest.raises(tw.WaitTimeoutError, match=r"after 0\.1 s, no set named 'absent'"):
        connect("serve").source_tensors("absent", timeout=0.1)


def test_the_guide_adds_an_engine(tmp_path, monkeypatch):
    code, names = "\n".join(blocks("docs/engines.md", "python")), {}
    assert "assert " in code
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: names["cluster"].close())
        exec(compile(code, "docs/engines.md", "exec"), names)


@pytest.mark.parametrize(
    ("engines", "options", "message"),
    [
        (["serve-0:8000"], {}, "looks like 'http://HOST:8000'"),
        (["http://127.0.0.1:port"], {}, "is not a URL"),
        (["http://127.0.0.1:1"] * 2, {}, "listed twice"),
        ([7], {}, "or a vllm.LLM, not 7"),
        ({"": "http://127.0.0.1:1"}, {}, "an engine's name"),
        ([], {"pause": "stop"}, "'keep', 'wait', 'abort'"),
    ],
)
def test_the_updater_refuses_bad_input(engines, options, message):
    with pytest.raises(tw.InputError, match=message):
        Updater(None, "policy", engines, **options)


def test_a_server_that_refuses_or_never_answers_is_a_result(connect, monkeypatch):
    monkeypatch.setattr("tensorway.adapters.vllm.updater._ANSWER_MARGIN_SECONDS", 0)
    with reserve_port("127.0.0.1") as refusing, reserve_port("127.0.0.1") as silent:
        silent.listen()
        urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in (refusing, silent)]
        with pytest.warns(UserWarning, match="was not updated"):
            first, second = Updater(connect("trainer"), "p", urls, timeout=0.2).update(1).values()
    assert first.version is None and "Refused" in str(first.error)
    assert second.version is None and isinstance(second.error, tw.WaitTimeoutError)


@pytest.mark.parametrize(("package", "tested"), [("vllm", "0.35.x"), ("trl", "1.20.x")])
def test_another_release_is_told_the_tested_range(monkeypatch, package, tested):
    monkeypatch.setattr(metadata, "version", lambda _: "0.9.2")
    with pytest.warns(UserWarning, match=f"{tested}, and 0.9.2 is"), importing(package):
        pass
    with pytest.raises(tw.InputError, match=f"{tested}, and cannot work"), importing(package):
        raise ImportError("plan_loads")
