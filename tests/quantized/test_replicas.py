"""Quantised replicas through real daemons, compared with quantising each whole tensor in NumPy."""

import numpy as np
import psutil
import pytest

import tensorway as tw
from rigs.quantized import (
    BFLOAT16,
    BLOCKS,
    FP8,
    quantize,
    same_bits,
    varied,
)
from rigs.quantized_sets import QuantizedSet
from rigs.sets import WAIT, AttachedSet, waits_for
from tensorway.adapters import fused, fused_qkv, padded, split, stacked


def model(seed, dtype=BFLOAT16):
    matrices = {"up": (300, 260), "gate": (300, 260), "down": (130, 400)}
    wholes = {
        name: varied([seed, n], shape, dtype) for n, (name, shape) in enumerate(matrices.items())
    }
    return wholes | {"norm": varied(seed, (3, 4), dtype).reshape(3, 2, 2)}


@pytest.fixture
def sets(connect, unique):
    class Sets:
        near, far = connect("trainer"), connect("serve")

        def trainer(self, wholes, ranks=3, dim=0, **options):
            policy = AttachedSet(self.near, unique("policy"), wholes, ranks, dim, **options)
            policy.write(1, wholes)
            return policy

        def replica(self, name, wholes, format="fp8-block", ranks=2, dim=1, **options):
            return QuantizedSet(self.far, unique(name), wholes, format, ranks, dim, **options)

        def plain(self, name, wholes, dtype):
            return AttachedSet(self.far, unique(name), wholes, dtype=dtype)

        def attach(self, tensors, name="replica", **options):
            return self.far.attach(unique(name), tensors, **options)

    return Sets()


def zeros(shape=(256, 256), scales=(2, 2), format="fp8-block"):
    return tw.Quantized(np.zeros(shape, FP8), np.zeros(scales, np.float32), format)


def holds(quantized, whole):
    codes, scales = quantize(whole, quantized.format)
    return same_bits(quantized.codes, codes) and same_bits(quantized.scales, scales)


@pytest.mark.parametrize("dim", [0, 1])
def test_every_format_and_a_plain_replica_share_a_trainer(sets, dim):
    policy = sets.trainer(wholes := model(1), dim=dim)
    replicas = [sets.replica(name, wholes, name, dim=1 - dim, shared=dim) for name in BLOCKS]
    replicas += [sets.replica("twin", wholes, ranks=3), sets.plain("plain", wholes, None)]
    for version in (2, 3):
        policy.write(version, wholes := model(version))
        names = [each.name for each in replicas]
        result = sets.near.copy(policy.name, names, version, verify=version == 3).wait(WAIT)
        assert result.destinations == dict.fromkeys(names)
        for replica in replicas:
            replica.check(version, wholes)


def test_only_codes_and_scales_cross_the_network(sets):
    wholes = {"w": varied(1, (256, 384), np.float32)}
    result = sets.replica("replica", wholes).pull(sets.trainer(wholes))
    assert result.bytes == 256 * 384 + 6 * 4
    assert [hop.bytes for hop in result.traffic] == [result.bytes] * 2


def test_inside_a_node_from_snapshots_and_without_versions(sets, unique):
    wholes = model(1, np.float32)
    policy = sets.trainer(wholes, snapshots=2, snapshot_dtype={"norm": None, "*": "bfloat16"})
    replica = QuantizedSet(sets.near, unique("near"), wholes, "mxfp8", 2, 1)
    for version in (2, 3, 4):
        policy.write(version, wholes := model(version, np.float32))
        assert replica.pull(policy, version=version, verify=True).warnings == []
        replica.check(version, wholes)
    bare = AttachedSet(sets.near, unique("bare"), {"w": wholes["up"]}, 2, versioned=False)
    for rank in range(2):
        bare.fill(rank, {"w": wholes["up"]})
    held = tw.Quantized(sets.far.empty((300, 260), FP8), sets.far.empty((3, 3), "f4"), "fp8-block")
    sets.far.copy(bare.name, sets.attach({"w": held}, versioned=False)).wait(WAIT)
    assert holds(held, wholes["up"])


def test_pulls_that_run_side_by_side_do_not_share_scales(sets):
    wholes = {"w": varied(1, (700, 1024))}
    policy, replicas = sets.trainer(wholes, 7), [sets.replica(f"r{n}", wholes) for n in range(4)]
    for version in range(2, 5):
        policy.write(version, wholes)
        # Different hints keep the pulls out of one broadcast.
        hints = [tw.Hints(chunk_size=4096 << n) for n in range(4)]
        for each, hint in zip(replicas, hints, strict=True):
            each.start_pull(policy, version=version, hints=hint)
        for replica in replicas:
            replica.check(version, wholes)


def test_a_subset_brings_its_scales_and_describe_hides_them(sets):
    policy, replica = sets.trainer(first := model(1)), sets.replica("replica", model(1))
    replica.pull(policy)
    policy.write(2, second := model(2))
    replica.pull(policy, tensors=["*p", "norm"])
    replica.check(2, first | {name: second[name] for name in ("up", "norm")})
    tensors = sets.far.describe(replica.name).tensors
    assert tensors.keys() == first.keys() and tensors["up"] == ((300, 260), "float8_e4m3fn")
    with pytest.raises(tw.InputError, match=r"has no tensor '\*scales\*'"):
        replica.pull(policy, tensors="*scales*")


def test_a_quantised_replica_serves_only_its_like(sets):
    policy, first = sets.trainer(wholes := model(1)), sets.replica("first", wholes)
    first.pull(policy)
    assert first.pull(policy).bytes == 0
    policy.close()
    late = sets.replica("late", wholes, ranks=3, dim=0)
    late.pull(policy, verify=True)
    late.check(1, wholes)
    for other in (
        sets.replica("other", wholes, "fp8-block-ue8m0"),
        sets.plain("plain", wholes, None),
    ):
        waits_for((pulls := other.start_pull(policy))[0], "policy")
        for pull in pulls:
            pull.cancel()
        with pytest.raises(tw.InputError, match=r"tensor '\w+' has the format fp8-block in source"):
            other.pull(first)


@pytest.mark.parametrize(
    ("trained", "held", "serves"),
    [
        (np.float32, BFLOAT16, True),
        (BFLOAT16, np.float32, True),
        (np.float16, np.float16, True),
        (np.float32, np.float16, False),
        (np.float16, np.float32, False),
        (np.float16, BFLOAT16, False),
    ],
)
def test_a_plain_replica_stands_in_only_if_it_gives_the_same_codes(sets, trained, held, serves):
    wholes = {"w": varied(1, (128, 256), trained)}
    through = quantize(wholes["w"].astype(held), "fp8-block")[0]
    assert same_bits(through, quantize(wholes["w"], "fp8-block")[0]) == serves
    sets.plain("plain", wholes, held).pull(policy := sets.trainer(wholes))
    policy.close()
    pulls = (replica := sets.replica("replica", wholes)).start_pull(policy)
    replica.check(1, wholes) if serves else waits_for(pulls[0], "policy")


@pytest.mark.parametrize("format", BLOCKS)
def test_shards_that_overlap_agree_on_the_scales_of_the_blocks_that_one_cuts(sets, unique, format):
    whole, name = varied(1, (256, 256), BFLOAT16), unique("policy")
    whole[:, :8] = 1000
    # The part is next to the replica, so it is the one that is read.
    for rank, (client, left) in enumerate([(sets.near, 0), (sets.far, 8)]):
        shard = tw.Shard(whole[:, left:].copy(), whole.shape, (0, left))
        with client.attach(name, {"w": shard}, rank=rank, world_size=2).write(1):
            pass
    (replica := sets.replica("replica", {"w": whole}, format)).pull(name)
    replica.check(1, {"w": whole})


def test_a_replica_that_holds_part_of_a_block_does_not_quantise_it(sets):
    wholes = {"w": varied(1, (128, 128), BFLOAT16)}
    wholes["w"][64:, 0] = 1000
    policy, half = sets.trainer(wholes), tw.Shard(np.zeros((64, 128), BFLOAT16), (128, 128), (0, 0))
    sets.attach({"w": half}, "half").pull(policy.name).wait(WAIT)
    QuantizedSet(sets.near, f"{policy.name}-like", wholes, "fp8-block").pull(policy)
    policy.close()
    (late := sets.replica("late", wholes, ranks=1)).pull(policy)
    late.check(1, wholes)


def test_tied_tensors_are_quantised_once_and_compared(sets):
    whole, held = varied(1, (256, 256)), zeros()
    replica = sets.attach({"embed": held, "head": held})
    assert replica.pull(sets.trainer({"embed": whole}).name).wait(WAIT).bytes == 256 * 256 + 16
    assert holds(held, whole)
    with sets.attach({"embed": whole, "head": varied(2, (256, 256))}, "untied").write(1):
        pass
    with pytest.raises(tw.TensorwayError, match="ties the tensors"):
        replica.pull(replica.name.replace("replica", "untied")).wait(WAIT)


def test_the_helpers_cut_scales_along_with_codes(sets):
    shapes = {
        "q": (512, 128),
        "k": (128, 128),
        "v": (128, 128),
        "o": (128, 512),
        "embed": (200, 128),
    }
    shapes |= {f"{part}.{expert}": (256, 128) for part in ("gate", "up") for expert in range(2)}
    wholes = {name: varied(n, shape) for n, (name, shape) in enumerate(shapes.items())}
    policy, ranks = sets.trainer(wholes), []
    for rank in range(2):
        qkv, o, embed = (
            zeros((512, 128), (4, 1)),
            zeros((128, 256), (1, 2)),
            zeros((128, 128), (1, 1)),
        )
        experts, place = zeros((2, 256, 128), (2, 2, 1)), {"rank": rank, "world_size": 2}
        tensors = fused_qkv(qkv, ["q", "k", "v"], heads=4, kv_heads=1, **place)
        tensors |= {"o": split(o, dim=1, **place), "embed": padded(embed, 200, rank=rank)}
        for expert, shards in stacked(experts, ["0", "1"]).items():
            tensors |= fused(shards, {f"gate.{expert}": 256, f"up.{expert}": 256}, **place)
        ranks.append((sets.attach(tensors, **place).pull(policy.name), qkv, o, embed, experts))
    for rank, (pull, qkv, o, embed, experts) in enumerate(ranks):
        pull.wait(WAIT)
        half, quarter = slice(rank * 256, rank * 256 + 256), slice(rank * 128, rank * 128 + 128)
        assert holds(qkv, np.concatenate([wholes["q"][half], wholes["k"], wholes["v"]]))
        assert holds(o, wholes["o"][:, half])
        assert holds(embed, np.pad(wholes["embed"], [(0, 56), (0, 0)])[quarter])
        expert = tw.Quantized(experts.codes[1], experts.scales[1], "fp8-block")
        assert holds(expert, np.concatenate([wholes["gate.1"][quarter], wholes["up.1"][quarter]]))
    with pytest.raises(tw.InputError, match=r"'up' begins at 100 .* not aligned to the blocks"):
        fused(zeros(), {"gate": 100, "up": 156})


def test_replaced_scales_are_found_at_the_next_pull(sets):
    import torch

    whole, codes = varied(1, (256, 256)), torch.zeros(256, 256, dtype=torch.float8_e4m3fn)
    held, policy = tw.Quantized(codes, torch.zeros(2, 2), "fp8-block"), sets.trainer({"w": whole})
    replica = sets.attach({"w": held})
    held.scales.data = torch.zeros(2, 2)
    replica.pull(policy.name).wait(WAIT)
    arrays = codes.view(torch.uint8).numpy().view(FP8), held.scales.numpy()
    assert holds(tw.Quantized(*arrays, "fp8-block"), whole)


def rows(start, stop):
    codes = tw.Shard(np.zeros((stop - start, 128), FP8), (300, 128), (start, 0))
    return tw.Quantized(codes, np.zeros((1, 1), np.float32), "fp8-block")


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (rows(0, 100), r"\[0:100, 0:128\] of \(300, 128\) is not aligned to the blocks"),
        (rows(64, 128), "is not aligned"),
        (zeros(scales=(2, 1)), r"need scales of shape \(2, 2\), not \(2, 1\)"),
        (zeros(scales=(256,), format="fp8-channel"), r"its scales \(256,\)"),
        (zeros(scales=(256, 8), format="mxfp8"), "are uint8 or float8_e8m0fnu, not float32"),
        (zeros(scales=(256, 1), format="int8-channel"), "are int8, not float8_e4m3fn"),
        (zeros(format="fp4"), "unknown format 'fp4'; the formats are fp8-block, "),
        (zeros((256,), (2,)), "is for matrices"),
        (zeros((2, 128, 128), (2, 1, 1)), "is for matrices.*`stacked`"),
        (tw.Quantized(rows(0, 128).codes, [], "fp8-block"), "its scales in 0"),
        (tw.Quantized(rows(0, 128).codes, None, "fp8-block"), "must be an array"),
        (
            tw.Quantized(
                rows(0, 128).codes, tw.Shard(rows(0, 128).scales, (3, 1), (1, 0)), "fp8-block"
            ),
            r"need the scales at \(0, 0\)",
        ),
        ([rows(0, 128), rows(128, 256).codes], "disagree on the format"),
    ],
)
def test_attach_names_a_tensor_that_does_not_fit_its_format(sets, tensor, words):
    with pytest.raises(tw.InputError, match=f"tensor 'w' of .*{words}"):
        sets.attach({"w": tensor})


LEFT = tw.Shard(np.zeros((256, 128), FP8), (256, 256))


@pytest.mark.parametrize(
    ("given", "wanted", "words"),
    [
        (np.zeros((256, 256), BFLOAT16), np.zeros((256, 256), FP8), "'w' has dtype.*tw.Quantized"),
        (np.zeros((256, 256), FP8), zeros(), "'w' is float8_e4m3fn in the source, which cannot"),
        (np.zeros((256, 200), BFLOAT16), zeros(), r"'w' has shape \(256, 200\)"),
        (np.zeros(256, BFLOAT16), zeros(), r"'w' is \(256,\) in the source"),
        (
            tw.Shard(np.zeros((256, 128), BFLOAT16), (256, 256)),
            tw.Quantized(LEFT, np.zeros((256, 1), np.float32), "fp8-channel"),
            r"\[0:256, 128:256\] of tensor 'w', on which the scales",
        ),
    ],
)
def test_a_pull_names_a_tensor_that_cannot_be_quantised(sets, given, wanted, words):
    with (source := sets.attach({"w": given}, "source")).write(1):
        pass
    with pytest.raises(tw.InputError, match=words):
        sets.attach({"w": wanted}).pull(source.name).wait(WAIT)


def test_pages_of_a_quantised_tensor_cannot_be_selected(sets):
    def paged(dtype):
        return tw.Shard(sets.far.empty((4, 32), dtype), dims=("page", "value"))

    source = sets.attach({"w": paged(BFLOAT16)}, "source", versioned=False)
    held = tw.Quantized(paged(FP8), sets.far.empty((4, 1), np.uint8), "mxfp8")
    destination = sets.attach({"w": held}, versioned=False)
    with pytest.raises(tw.InputError, match=r"'w' of .* is quantised, so it is copied whole"):
        sets.far.copy(source.select(page=[0]), destination.select(page=[1])).wait(WAIT)


def test_a_prefetched_copy_holds_codes_and_scales(sets):
    policy, replica = sets.trainer(wholes := model(1)), sets.replica("replica", model(1))
    for fetched in [handle.prefetch(policy.name, verify=True) for handle in replica.handles]:
        fetched.wait(WAIT)
    policy.close()
    assert replica.pull(policy, version=1).traffic == []
    replica.check(1, wholes)


def test_a_trainer_with_deltas_sends_quantised_replicas_everything(sets):
    policy = sets.trainer(wholes := model(1), snapshots=2, deltas=True)
    replica = sets.replica("replica", wholes)
    first = replica.pull(policy)
    wholes["up"][0, 0] = 1000  # One change rescales a whole block.
    policy.write(2, wholes)
    second = replica.pull(policy, version=2)
    assert (second.traffic, second.warnings) == (first.traffic, [])
    replica.check(2, wholes)


def test_a_pull_that_is_cancelled_while_it_measures_frees_the_trainer(sets, relay_cluster):
    policy, replica = sets.trainer(model(1)), sets.replica("replica", model(1), ranks=1)
    children = psutil.Process(relay_cluster.process("trainer").pid).children()
    (worker,) = (each for each in children if "workers.main" in " ".join(each.cmdline()))
    worker.suspend()
    try:
        waits_for(pull := replica.start_pull(policy)[0], "measuring on trainer")
        pull.cancel()
        policy.write(2, wholes := model(2))
        replica.start_pull(policy)
    finally:
        worker.resume()
    replica.check(2, wholes)


def test_dtensors_give_the_rank_and_its_shards(sets, request):
    import torch
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    request.addfinalizer(torch.distributed.destroy_process_group)
    mesh, whole = DeviceMesh("cpu", [0, 1]), varied(1, (128, 512))
    parts = torch.zeros(128, 256, dtype=torch.float8_e4m3fn), torch.zeros(1, 2)
    held = tw.Quantized(
        *(DTensor.from_local(part, mesh, [Shard(1)]) for part in parts), "fp8-block"
    )
    ranks = sets.attach({}, rank=0, world_size=2), sets.attach({"w": held})
    policy = sets.trainer({"w": whole})
    for pull in [rank.pull(policy.name) for rank in ranks]:
        pull.wait(WAIT)
    arrays = parts[0].view(torch.uint8).numpy().view(FP8), parts[1].numpy()
    assert holds(tw.Quantized(*arrays, "fp8-block"), whole[:, 256:])
