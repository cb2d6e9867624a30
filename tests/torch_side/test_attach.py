"""torch tensors and modules in one process, through real daemons."""

import copy
import gc
import os
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensorway as tw
from tensorway.client.pytorch import sharing as torch_sharing

MOVES = torch.__version__ >= "2.12"
needs_moving = pytest.mark.skipif(not MOVES, reason="torch before 2.12 stages host tensors")


class Tied(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 4)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("cache", torch.rand(3), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))


@pytest.fixture
def attach(connect, unique):
    client = connect("trainer")
    return lambda name, tensors, **options: client.attach(unique(name), tensors, **options)


def send(source, destination, version=1, **options):
    with source.write(version):
        pass
    return destination.pull(source.name, version, **options).wait(30)


def shared_memory_of(tensor):
    """The inode of the memfd under a tensor, as the kernel has it; None for other memory."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, _, _, _, inode, *path = line.split()
            start, stop = (int(bound, 16) for bound in span.split("-"))
            if start <= tensor.data_ptr() < stop and path[:1] == ["/memfd:tensorway"]:
                return int(inode)
    return None


def resident_bytes(inode):
    for fd in os.listdir("/proc/self/fd"):
        if os.path.exists(path := f"/proc/self/fd/{fd}") and os.stat(path).st_ino == inode:
            return os.stat(path).st_blocks * 512
    return 0


def train(model, step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    tokens, losses = torch.arange(8), []
    for version in range(4):
        losses.append(nn.functional.cross_entropy(model(tokens), tokens + 1))
        losses[-1].backward()
        with step(version):
            optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("share", [True, False])
def test_a_module_keeps_its_parameters_ties_and_losses(attach, share):
    model, replica = Tied(0), Tied(1)
    parameters, cache = list(model.parameters()), replica.cache.clone()
    source, destination = attach("a", model, share=share), attach("b", replica, share=share)

    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight
    inodes = {shared_memory_of(tensor) for tensor in model.state_dict().values()}
    assert len(inodes) == 1 and (inodes != {None}) == (share and MOVES)
    losses = train(model, source.write)
    assert losses == train(Tied(0), lambda _: torch.enable_grad())
    assert losses[-1] < losses[0]

    destination.pull(source.name).wait(30)
    torch.testing.assert_close(replica.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert replica.norm.num_batches_tracked == 4
    assert torch.equal(replica.cache, cache)


def test_wrappers_leave_no_trace_in_names(attach):
    model, replica = Tied(0), Tied(1)
    expected = copy.deepcopy(model.state_dict())
    model.norm = checkpoint_wrapper(model.norm)
    model.head = torch.compile(model.head, backend="eager")
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    send(attach("a", wrapped), attach("b", replica))
    torch.testing.assert_close(replica.state_dict(), expected, rtol=0, atol=0)


def test_a_tied_source_fills_an_untied_destination(attach):
    model, copies = Tied(0), {name: torch.zeros(11, 4) for name in ("embed.weight", "head.weight")}
    send(attach("a", model, snapshots=1), attach("b", copies))
    assert all(torch.equal(each, model.embed.weight) for each in copies.values())


@pytest.mark.parametrize("threads", [1, 4])
def test_a_snapshot_of_neighbours_and_strangers(attach, threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    tensors = {
        name: torch.rand(size) for name, size in zip("abcef", (3, 16, 33, 5, 1), strict=True)
    }
    tensors |= {"d": torch.rand(4, 3).T, "g": torch.rand(40)[7:20], "h": torch.rand(2)}
    expected, results = copy.deepcopy(tensors), {n: t * 0 for n, t in tensors.items()}
    source = attach("a", tensors, snapshots=2)
    with source.write(1):
        pass
    for tensor in tensors.values():
        tensor.zero_()
    attach("b", results).pull(source.name).wait(30)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_broken_tie_is_refused(attach):
    model = Tied(0)
    source = attach("a", model)
    with pytest.raises(tw.InputError, match=r"'embed.weight', 'head.weight' of .* tie them again"):  # noqa: SIM117
        with source.write(1):
            model.head.weight = nn.Parameter(torch.zeros(11, 4))


def test_views_of_one_storage_stay_views(attach):
    whole = torch.zeros(6, 4)
    values = {"top": torch.rand(2, 4), "side": torch.rand(2, 4)}
    send(attach("a", values), attach("b", {"top": whole[:2], "side": whole[2:, ::2].T}))
    assert bool(shared_memory_of(whole)) == MOVES
    assert torch.equal(whole[:2], values["top"])
    assert torch.equal(whole[2:, ::2], values["side"].T)
    assert not whole[2:, 1::2].any()


@pytest.mark.parametrize("owner", ["torch", "numpy", "memmap"])
def test_memory_that_numpy_views_stays_where_it_is(attach, owner, tmp_path):
    if owner == "torch":
        array = (tensor := torch.zeros(4096)).numpy()
    else:
        np.save(tmp_path / "a.npy", np.zeros(4096, np.float32))
        array = np.load(tmp_path / "a.npy", mmap_mode="c" if owner == "memmap" else None)
        tensor = torch.from_numpy(array)
    send(attach("a", {"w": torch.arange(4096.0)}), attach("b", {"w": tensor}))
    assert tensor.data_ptr() == array.ctypes.data
    assert array.tolist() == list(range(4096))


def test_a_torch_that_cannot_move_tensors_says_how_to_share_pages(connect, attach, monkeypatch):
    monkeypatch.setattr(torch_sharing, "_CAN_MOVE", False)
    with pytest.raises(tw.InputError, match=r"cannot move .* torch\.from_numpy\(client\.empty"):
        attach("refused", {"w": torch.ones(8)}, versioned=False)
    client = connect("trainer")
    here, there = (torch.from_numpy(client.empty(8, "float32")).fill_(n) for n in (3, 0))
    sets = attach("a", {"w": here}, versioned=False), attach("b", {"w": there}, versioned=False)
    client.copy(*sets).wait(30)
    assert there.tolist() == [3] * 8


@needs_moving
def test_an_unversioned_set_warns_that_numpy_is_left_behind(attach):
    array = (tensor := torch.ones(1 << 20)).numpy()
    with pytest.warns(UserWarning, match="arrays will not follow"):
        attach("a", {"w": tensor}, versioned=False)
    assert shared_memory_of(tensor)
    assert tensor.sum() == array.sum() == 1 << 20


def test_memory_shared_with_other_processes_stays_shared(attach):
    tensor = torch.zeros(8).share_memory_()
    send(attach("a", {"w": torch.ones(8)}), attach("b", {"w": tensor}))
    assert tensor.is_shared() and tensor.sum() == 8


@needs_moving
def test_weights_mapped_from_a_checkpoint_move(attach, tmp_path):
    save_file({"w": torch.ones(2048)}, tmp_path / "blob")
    torch.save({"v": torch.ones(2048)}, tmp_path / "pickle")
    loaded = load_file(tmp_path / "blob") | torch.load(tmp_path / "pickle", mmap=True)
    attach("a", loaded)
    assert all(shared_memory_of(each) and each.sum() == 2048 for each in loaded.values())


def test_inference_tensors_under_another_default_device(attach):
    with torch.inference_mode():
        tensor = torch.zeros(8)
    source = attach("a", {"w": torch.ones(8)})
    with torch.device("meta"):
        destination = attach("b", {"w": tensor}, share=False)
    send(source, destination)
    assert tensor.sum() == 8


def by_resizing(model):
    saved = model.weight.detach().clone()
    model.weight.untyped_storage().resize_(0)
    yield
    model.weight.untyped_storage().resize_(saved.nbytes)
    model.weight.detach().copy_(saved)


def by_swapping(model):
    saved, model.weight.data = model.weight.detach().clone(), torch.empty(0)
    yield
    model.weight.data = saved


def by_converting(model):
    model.to(torch.float64)
    yield
    model.to(torch.float32)


@pytest.mark.parametrize("offload", [by_resizing, by_swapping, by_converting])
@pytest.mark.parametrize("snapshots", [0, 1])
def test_offloading_frees_the_memory(attach, offload, snapshots):
    model, replica = nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False)
    source, destination = attach("a", model, snapshots=snapshots), attach("b", replica)
    for version in range(2):
        with source.write(version), torch.no_grad():
            model.weight.fill_(version + 1)
        inode = shared_memory_of(model.weight)
        assert resident_bytes(inode) == (model.weight.nbytes if MOVES else 0)
        source.suspend()
        for _ in offload(model):
            assert resident_bytes(inode) == 0
        source.resume()
        destination.pull(source.name, version).wait(30)
        assert replica.weight.unique().tolist() == [version + 1]


def test_suspend_spares_memory_that_numpy_or_another_set_still_uses(attach):
    viewed, twice, result = torch.ones(4096), torch.ones(4096), torch.zeros(4096)
    first, second = attach("a", {"v": viewed, "w": twice}), attach("b", {"w": twice})
    array = viewed.numpy()
    first.suspend()
    viewed += 1
    assert array.sum() == 2 * 4096
    with second.write(1):
        twice += 2
    attach("c", {"w": result}).pull(second.name).wait(30)
    assert result.sum() == 3 * 4096


def test_replaced_storage_is_followed_and_freed(attach):
    model, replica = nn.Linear(512, 512), nn.Linear(512, 512)
    source, destination = attach("a", model), attach("b", replica)
    send(source, destination, 1)
    inode = shared_memory_of(model.weight)
    with source.write(2):
        model.weight.data = torch.ones(512, 512)
    replica.load_state_dict(nn.Linear(512, 512).state_dict(), assign=True)
    destination.pull(source.name, 2).wait(30)
    assert replica.weight.all() and torch.equal(replica.bias, model.bias)
    gc.collect()
    assert resident_bytes(inode) <= 8192  # the pages under the bias


def test_a_forked_child_cannot_free_its_parents_tensors(attach):
    tensors = {"w": torch.ones(1 << 14)}
    attach("a", tensors).close()
    # Python warns about forking a process that has threads.
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        tensors.clear()
        os._exit(0)
    os.waitpid(child, 0)
    assert tensors["w"].sum() == 1 << 14


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, dtype=torch.complex128), "complex128"),
        (lambda: nn.LazyLinear(2).weight, "not initialized"),
        (lambda: tw.Shard(torch.ones(2), (3,), (2,)), "outside"),
        (freed, "storage has been freed"),
    ],
)
def test_a_tensor_that_cannot_be_copied_is_refused_by_name(attach, make, cause):
    with pytest.raises(tw.InputError, match=f"tensor 'odd' of rank 0 of a-.*{cause}"):
        attach("a", {"fine": torch.ones(2), "odd": make()})


def test_a_destination_that_overlaps_its_source_is_refused(attach):
    whole = torch.arange(8.0)
    source, destination = attach("a", {"w": whole[:5]}), attach("b", {"w": whole[3:]})
    with pytest.raises(tw.TensorwayError, match=r"'w' of rank 0 of b-.* overlaps"):
        send(source, destination)
    assert whole.tolist() == list(range(8))


def awkward_values(dtype):
    """Every 16-bit value. For float32, also the values at and next to each rounding tie."""
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    if dtype.itemsize == 2:
        return every.to(torch.int16).view(dtype)
    halves = every.to(torch.int16).view(torch.float16).float()
    ties = torch.cat([every << 16 | 0x8000, ((halves[1:] + halves[:-1]) / 2).view(torch.int32)])
    bits = [every << 16, ties - 1, ties, ties + 1, torch.tensor([65520.0]).view(torch.int32)]
    return torch.cat(bits).view(torch.float32)


@pytest.mark.parametrize("way", ["one node", "relayed", "snapshot"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_casts_equal_torchs_own(connect, unique, narrow, way):
    values = {"down": awkward_values(torch.float32), "up": awkward_values(narrow)}
    expected = {"down": values["down"].to(narrow), "up": values["up"].float()}
    results = {name: torch.zeros_like(each) for name, each in expected.items()}
    options = {"snapshots": 1, "snapshot_dtype": narrow} if way == "snapshot" else {}
    source = connect("trainer").attach(unique("a"), values, **options)
    destination = connect("trainer" if way == "one node" else "serve").attach(unique("b"), results)
    traffic = send(source, destination).traffic
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
    for name, wanted in expected.items():
        assert torch.equal(results[name].signbit()[wanted == 0], wanted.signbit()[wanted == 0])
    if way != "one node":
        on_the_wire = 2 * sum(each.numel() for each in values.values())
        assert [hop.bytes for hop in traffic] == [on_the_wire] * 2
