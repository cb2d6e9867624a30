import os
import pickle
import random
import re
import runpy
import sys

import numpy as np
import pytest
import torch

from tensorway.core.errors import InputError
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.formats.checkpoints import files
from tensorway.formats.checkpoints.checkpoint import Checkpoint
from tensorway.formats.checkpoints.data_dir import DataDir
from tests.formats.distributed import save_distributed

W = torch.arange(35.0).reshape(7, 5)


def bits(tensor):
    flat = tensor.contiguous().flatten().view(torch.uint8).numpy()
    return flat.view(f"u{tensor.itemsize}").reshape(tuple(tensor.shape))


def read_all(folder):
    checkpoint, arrays = Checkpoint(str(folder), DataDir()), {}
    for name, holding in checkpoint.stored().items():
        arrays[name] = np.zeros(holding.shape, f"u{holding.dtype.itemsize}")
        checkpoint.read(name, Box.whole(holding.shape), arrays[name])
    return arrays


def test_any_box_of_any_dtype_and_memory_order(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SPAN_BYTES", 40)
    torch.manual_seed(0)
    tensors = {
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "transposed": W.T,
        "permuted": torch.randn(4, 5, 6).permute(2, 0, 1),
        "large": torch.randn(90, 70),
    }
    for dtype in DType:
        raw = torch.randint(2 if dtype is DType.bool else 256, (7, 5 * dtype.itemsize))
        tensors[dtype.name] = raw.byte().view(getattr(torch, dtype.name))
    save_distributed({"model": tensors, "step": 7}, tmp_path)
    checkpoint, chance = Checkpoint(".", DataDir(tmp_path)), random.Random(0)
    assert {name: (x.dtype, x.shape) for name, x in checkpoint.stored().items()} == {
        f"model.{name}": (DType.of(x.dtype), x.shape) for name, x in tensors.items()
    }
    for name, tensor in [*tensors.items()] * 8:
        offset = tuple(chance.randint(0, n // 2) for n in tensor.shape)
        ends = (chance.randint((n + 1) // 2, n) for n in tensor.shape)
        box = Box(offset, tuple(end - at for at, end in zip(offset, ends, strict=True)))
        out = np.zeros(box.extent, f"u{tensor.itemsize}")
        checkpoint.read(f"model.{name}", box, out)
        assert np.array_equal(out, bits(tensor)[box.slices]), name


def test_code_in_the_metadata_does_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_distributed({"w": W}, tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.planner_data = MakesAFolder()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert np.array_equal(read_all(tmp_path)["w"], bits(W))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("__0_1.distcp", None, r"__0_1\.distcp: No such file"),
        ("__0_1.distcp", lambda raw: raw[:-1], r"__0_1\.distcp is truncated"),
        ("__0_1.distcp", lambda raw: bytes(len(raw)), r"'w' in .*__0_1\.distcp is corrupt"),
        (".metadata", None, "has not finished saving"),
        (".metadata", lambda raw: raw[:-9], r"\.metadata is corrupt"),
        (".metadata", lambda raw: raw.replace(b"__0_1", b"../01"), "outside its folder"),
        (".metadata", lambda raw: raw.replace(b"float32", b"float16"), "says float16"),
        (".metadata", lambda raw: raw.replace(b"float32", b"float33"), "'w' has an unknown dtype"),
    ],
)
def test_damage_is_refused_by_name(tmp_path, name, damage, message):
    save_distributed({"w": W}, tmp_path)
    raw = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if damage:
        (tmp_path / name).write_bytes(damage(raw))
    with pytest.raises(InputError, match=message):
        read_all(tmp_path)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_mangled_file_is_refused_or_still_readable(tmp_path, name):
    save_distributed({"w": W}, tmp_path)
    clean, chance, refused = (tmp_path / name).read_bytes(), random.Random(1), 0
    for _ in range(200):
        raw = bytearray(clean)
        raw[chance.randrange(len(raw))] = chance.randrange(256)
        (tmp_path / name).write_bytes(raw)
        try:
            read_all(tmp_path)
        except InputError:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_a_pickled_checkpoints_refusal_says_how_to_convert_it(tmp_path, monkeypatch, zipped):
    monkeypatch.chdir(tmp_path)
    torch.save({"w": W}, "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    for path in (".", "pytorch_model.bin"):
        with pytest.raises(InputError, match=r"pytorch_model\.bin.* is a pickled") as refusal:
            Checkpoint(path, DataDir())
    module, mode = re.search(r"`python -m (\S+) (\S+) FILE FOLDER`", str(refusal.value)).groups()
    monkeypatch.setattr(sys, "argv", [module, mode, "pytorch_model.bin", "converted"])
    runpy.run_module(module, run_name="__main__")
    assert np.array_equal(read_all("converted")["w"], bits(W))
