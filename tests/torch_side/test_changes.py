"""What happens to tensors after attach: no change is missed, and attach's checks are repeated."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensorway as tw
from rigs.sets import WAIT


@pytest.fixture
def attach(connect, unique):
    client = connect("trainer")
    return lambda name, tensors, **options: client.attach(unique(name), tensors, **options)


def publish(handle, version=1):
    with handle.write(version):
        pass
    return handle.name


def read(handle):
    with handle.read(WAIT) as version:
        return version


def small_model():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2, bias=False)))
    model.register_buffer("scale", torch.rand(2))
    model.register_buffer("cache", torch.rand(2), persistent=False)
    return model


def list_ones(module, destination, prefix, *_):
    destination[prefix + "weight"] = torch.ones(2, 2)


class ListsOnes(nn.Linear):
    _save_to_state_dict = list_ones


def on_instance(model):
    model[1][0]._save_to_state_dict = lambda *arguments: list_ones(None, *arguments)


def new_parameter():
    return nn.Parameter(torch.rand(2, 2))


REPLACEMENTS = {
    "parameter": lambda m: setattr(m[0], "weight", new_parameter()),
    "data": lambda m: setattr(m[0].weight, "data", torch.rand(2, 2)),
    "transposed": lambda m: setattr(m[0].weight, "data", m[0].weight.data.T),
    "swapped": lambda m: torch.utils.swap_tensors(m[0].weight, new_parameter()),
    "buffer": lambda m: setattr(m, "scale", torch.rand(2)),
    "child": lambda m: m[1].__setitem__(0, nn.Linear(2, 2, bias=False)),
    "table": lambda m: vars(m[1][0]).update(_parameters={"weight": new_parameter()}),
    "hook": lambda m: m[1][0].register_state_dict_post_hook(lambda *args: list_ones(*args)),
    "pre-hook": lambda m: m[0].register_state_dict_pre_hook(
        lambda layer, *_: setattr(layer.weight, "data", torch.ones(2, 2))
    ),
    "class": lambda m: setattr(m[1][0], "__class__", ListsOnes),
    "method": on_instance,
}


@pytest.mark.parametrize("options", [{}, {"share": False}, {"snapshots": 2}], ids=str)
@pytest.mark.parametrize("change", REPLACEMENTS)
def test_a_write_publishes_what_state_dict_gives(attach, change, options):
    model, replica = small_model(), small_model()
    source, destination = attach("a", model, **options), attach("b", replica)
    publish(source)
    with source.write(2):
        REPLACEMENTS[change](model)
    destination.pull(source.name).wait(WAIT)
    torch.testing.assert_close(replica.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("change", REPLACEMENTS)
def test_a_read_notices_any_replacement_since_the_pull(attach, change):
    replica = small_model()
    destination = attach("b", replica)
    destination.pull(publish(attach("a", small_model()))).wait(WAIT)
    REPLACEMENTS[change](replica)
    with pytest.raises(tw.TensorwayError, match="were replaced"):
        read(destination)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: setattr(m[1][0], "bias", nn.Parameter(torch.ones(2))), "'1.0.bias'.*absent"),
        (lambda m: m.append(nn.Linear(1, 1)), "'2.bias'.*from absent"),
        (lambda m: delattr(m, "scale"), "'scale'.*to absent"),
        (lambda m: m.register_buffer("cache", m.cache), "'cache'.*from absent"),
        (lambda m: setattr(m.scale, "data", m.scale.view(torch.int32)), "'scale'.*to int32"),
        (lambda m: m.scale.unsqueeze_(0), r"'scale'.*of \(1, 2\)"),
        (lambda m: m.to("meta"), "meta device"),
        (lambda m: m.scale.untyped_storage().resize_(0), "'scale'.*storage has been freed"),
        (lambda m: setattr(m, "_fsdp_wrapped_module", nn.Identity()), "use fully_shard"),
    ],
)
def test_a_module_that_attach_would_not_take_is_refused_later(attach, change, words):
    model = small_model()
    handle = attach("a", model, share=False)
    publish(handle)
    change(model)
    for use in (lambda: publish(handle, 2), lambda: handle.pull("other")):
        with pytest.raises(tw.InputError, match=words):
            use()


def test_arrays_that_change_in_place_or_change_library_are_followed(attach):
    tensors, result = {"w": np.arange(4.0)}, torch.zeros(4, dtype=torch.float32)
    source = attach("a", lambda: tensors, snapshots=2, snapshot_dtype="float32")
    destination = attach("b", {"w": result})
    publish(source)
    tensors["w"] = torch.full((4,), 3.0, dtype=torch.float64, requires_grad=True)
    destination.pull(publish(source, 2)).wait(WAIT)
    assert result.tolist() == [3] * 4
    tensors["w"] = np.arange(4.0)
    publish(source, 3)
    tensors["w"].resize((2, 2), refcheck=False)
    with pytest.raises(tw.InputError, match=r"'w' .* has changed since attach"):
        publish(source, 4)
    tensors["w"] = tw.Shard(np.arange(4.0), dims=["page"])
    with pytest.raises(tw.InputError, match=r"to float64 .* with dims \('page',\)"):
        publish(source, 4)


def test_shards_that_shared_a_snapshot_must_stay_one(attach):
    half = np.ones(2)
    tensors = {"w": [tw.Shard(half, (4,), (0,)), tw.Shard(half, (4,), (2,))]}
    source = attach("a", lambda: tensors, snapshots=1)
    tensors["w"][1] = tw.Shard(np.zeros(2), (4,), (2,))
    with pytest.raises(tw.InputError, match=r"'w'.* had the same memory at attach"):
        publish(source)


def test_an_array_that_became_read_only_is_no_longer_written(connect, unique, attach):
    client = connect("serve")
    array = client.empty(2, "float32")
    handle = client.attach(unique("b"), lambda: {"w": array})
    array.flags.writeable = False
    publish(handle)
    with pytest.raises(tw.TensorwayError, match=r"'w' of .* is read-only"):
        client.copy(publish(attach("a", {"w": torch.ones(2)})), handle).wait(WAIT)
    assert not array.any()


def test_a_tensor_that_moved_to_another_gpu_is_refused(attach, monkeypatch):
    """Only the GPUs are made up: the arrays say that they are on one, and are never touched."""

    class OnGpu:
        shape = (2,)

        def __init__(self, address):
            self.__cuda_array_interface__ = {"shape": (2,), "typestr": "<f4", "data": (address, 0)}

    monkeypatch.setattr("tensorway.client.memory.devices.device_uuid", "GPU-{}".format)
    tensors = {"v": torch.ones(2), "w": torch.ones(2)}
    source = attach("a", lambda: tensors, snapshots=1)
    tensors.update(v=OnGpu(1), w=OnGpu(2))
    with pytest.raises(tw.InputError, match=r"changed its device .* must be on one GPU"):
        publish(source)
    tensors.update(w=OnGpu(1))
    with pytest.raises(tw.InputError, match=r"'v': it is on a GPU, so it cannot be attached to"):
        publish(source)


def test_a_dtensor_must_keep_its_mesh_and_hold_values(attach, request):
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    request.addfinalizer(torch.distributed.destroy_process_group)
    alone, both, local = DeviceMesh("cpu", [0]), DeviceMesh("cpu", [0, 1]), torch.ones(2)
    tensors = {"w": DTensor.from_local(local, alone, [Replicate()])}
    source = attach("a", lambda: tensors)
    tensors["w"] = DTensor.from_local(local, both, [Replicate()])
    with pytest.raises(tw.InputError, match=r"mesh .* are \(0, 2\), and were \(0, 1\)"):
        publish(source)
    tensors["w"] = DTensor.from_local(local, alone, [Partial()])
    with pytest.raises(tw.InputError, match=r"'w' .* is Partial"):
        publish(source)


class Packed(nn.Module):
    """Like a 4-bit layer with an adapter: `state_dict` builds its base weight anew each time."""

    def __init__(self):
        super().__init__()
        self.lora, self.codes = nn.Linear(2, 2), torch.rand(3)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "base"] = self.codes.clone()


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("given", [lambda m: m, lambda m: m.state_dict], ids=["module", "function"])
def test_a_module_whose_state_dict_makes_copies(connect, attach, given, share):
    model, replica, plain = Packed(), Packed(), {"base": torch.zeros(3)}
    source, destination = attach("a", given(model)), attach("b", given(replica), share=share)
    whole, codes = attach("c", plain), replica.codes.clone()
    for version in (1, 2):
        with source.write(version), torch.no_grad():
            model.codes += 1
            model.lora.weight += 1
        whole.pull(source.name).wait(WAIT)
        assert torch.equal(plain["base"], model.codes)
        after = (lambda: None) if version == 2 else None
        destination.pull(source.name, tensors=["lora.*"], after=after).wait(WAIT)
        assert read(destination) == version
        assert torch.equal(replica.lora.weight, model.lora.weight)

    refusal = r"tensors 'base' of rank 0 of b-\w+ are new copies each time"
    with pytest.raises(tw.InputError, match=refusal):
        destination.pull(source.name)
    assert read(destination) == 2
    destination.pull(source.name, 2, tensors="lora.*").wait(WAIT)
    replica.lora.weight.data = torch.zeros(2, 2)
    with pytest.raises(tw.TensorwayError, match="were replaced"):
        read(destination)
    with pytest.raises(tw.TensorwayError, match=refusal):
        connect("serve").copy(source.name, destination.name).wait(WAIT)
    assert torch.equal(replica.codes, codes)


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("agree", [True, False])
def test_staged_tensors_that_overlap_are_compared(attach, library, agree):
    values, memory = (
        np.array([1, 2, np.nan, 4], np.float32),
        library.zeros(4, dtype=library.float32),
    )
    source = attach("a", {"left": values[:3].copy(), "right": values[1:] + (0 if agree else 1)})
    destination = attach("b", {"left": memory[:3], "right": memory[1:]}, share=False)
    refused = pytest.raises(tw.TensorwayError, match=r"shared among 'left', 'right'")
    with contextlib.nullcontext() if agree else refused:
        destination.pull(publish(source)).wait(WAIT)
    if not agree:
        with pytest.raises(tw.TensorwayError, match="cannot be read"):
            read(destination)
        return
    np.testing.assert_array_equal(memory, values)
    with source.write(2):
        pass
    memory[...] = 0
    destination.pull(source.name, tensors="left").wait(WAIT)
    np.testing.assert_array_equal(memory, [1, 2, np.nan, 0])


def test_a_staged_tensor_that_repeats_its_elements_is_compared(attach):
    rows, row = torch.ones(2, 3), torch.zeros(3)
    source = attach("a", {"w": rows})
    destination = attach("b", {"w": row.expand(2, 3)}, share=False)
    destination.pull(publish(source)).wait(WAIT)
    assert row.tolist() == [1] * 3
    rows[1] = 2
    with pytest.raises(tw.TensorwayError, match="'w'"):
        destination.pull(publish(source, 2)).wait(WAIT)


@pytest.mark.parametrize("shared", [True, False])
def test_tied_names_share_their_staged_copy_even_if_one_is_read_only(
    connect, unique, attach, shared
):
    client, result = connect("serve"), torch.zeros(2)
    head = (client.empty if shared else np.zeros)(2, "float32")
    embed = head.view()
    embed.flags.writeable = False
    tied = client.attach(unique("b"), {"embed": embed, "head": head})
    tied.pull(publish(attach("a", {"head": torch.ones(2)})), tensors="head").wait(WAIT)
    assert embed.tolist() == [1, 1]
    head += 1
    attach("c", {"embed": result}).pull(publish(tied, 2)).wait(WAIT)
    assert result.tolist() == [2, 2]
    (staging,) = tied._attachment.mapped._stagings
    assert staging.staged[0].address == staging.staged[1].address
