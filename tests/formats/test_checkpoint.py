import errno
import json
import os
import random
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system import linux
from tensorway.core.tensors.box import Box
from tensorway.formats.checkpoints.checkpoint import Checkpoint
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.output import OutputFolder, check_output

W = np.arange(24, dtype=np.float32).reshape(4, 6)


def read(checkpoint, name, box, dtype=np.float32):
    out = np.empty(box.extent, dtype)
    checkpoint.read(name, box, out)
    return out


def raw_file(path, described, data=b""):
    header = json.dumps(described).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def test_an_index_says_which_file_holds_what(tmp_path):
    save_file({"w": W, "stale": W}, tmp_path / "one.safetensors")
    save_file({"w": W + 9, "v": -W}, tmp_path / "two.safetensors")
    index = {"weight_map": {"w": "one.safetensors", "v": "two.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    checkpoint = Checkpoint(".", DataDir(tmp_path))
    assert checkpoint.stored().catalog.names == ("v", "w")
    assert np.array_equal(read(checkpoint, "w", Box((1, 2), (2, 3))), W[1:3, 2:5])
    assert np.array_equal(read(checkpoint, "v", Box((0, 5), (4, 1))), -W[:, 5:])

    (tmp_path / "two.safetensors").unlink()
    with pytest.raises(InputError, match=r"two\.safetensors.*No such file"):
        Checkpoint(".", DataDir(tmp_path))


def test_a_slice_beyond_4_gib(tmp_path):
    path, rows = tmp_path / "big.safetensors", 5 << 10
    raw_file(path, {"w": {"dtype": "U8", "shape": [rows, 1 << 20], "data_offsets": [0, 5 << 30]}})
    with path.open("r+b") as file:
        file.seek((5 << 30) - 3, os.SEEK_END)
        file.write(b"end")
    last = read(Checkpoint(str(path), DataDir()), "w", Box((rows - 1, (1 << 20) - 4), (1, 4)), "u1")
    assert last.tobytes() == b"\0end"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[:-1], "truncated"),
        (lambda raw: raw[:20], "truncated"),
        (lambda raw: raw + b"x", "corrupt"),
        (lambda raw: b"", "not a safetensors file"),
        (lambda raw: b"PK\x03\x04" * 30, "not a safetensors file"),
        (lambda raw: b"version https://git-lfs", "Git LFS"),
        (lambda raw: raw.replace(b"[4,6]", b"[4,7]"), "'w' of shape"),
        (lambda raw: raw.replace(b'"F32"', b'"F4" '), "whole-byte"),
        (lambda raw: raw.replace(b"{", b"["), "corrupt header"),
    ],
)
def test_damaged_files(tmp_path, damage, message):
    path = tmp_path / "m.safetensors"
    save_file({"w": W}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"m\.safetensors.*{message}"):
        Checkpoint(str(path), DataDir())


def test_a_mangled_header_is_refused_or_still_readable(tmp_path):
    path = tmp_path / "m.safetensors"
    save_file({"w": W, "s": np.ones((), np.int8)}, path, {"k": "v"})
    clean, chance, refused = path.read_bytes(), random.Random(1), 0
    for _ in range(1500):
        raw = bytearray(clean)
        raw[chance.randrange(len(raw) - 97)] = chance.choice(b'0159-.e,:"[]{}\\\0\xff')
        path.write_bytes(raw)
        try:
            checkpoint = Checkpoint(str(path), DataDir())
        except InputError:
            refused += 1
            continue
        for name, holding in checkpoint.stored().items():
            read(checkpoint, name, holding.boxes[0], f"u{holding.dtype.itemsize}")
    assert refused > 1000


def test_a_file_replaced_after_planning(tmp_path):
    save_file({"w": W}, tmp_path / "m.safetensors")
    checkpoint = Checkpoint(".", DataDir(tmp_path))
    save_file({"w": W.reshape(6, 4)}, tmp_path / "m.safetensors")
    with pytest.raises(TensorwayError, match="changed while the job ran"):
        read(checkpoint, "w", Box.whole((4, 6)))


def test_a_file_rewritten_with_the_same_shapes_during_a_load(tmp_path):
    save_file({"w": W}, tmp_path / "m.safetensors")
    os.utime(tmp_path / "m.safetensors", (0, 0))
    checkpoint = Checkpoint(".", DataDir(tmp_path))
    read(checkpoint, "w", Box((0, 0), (2, 6)))
    checkpoint.check_unchanged()
    save_file({"w": W + 1}, tmp_path / "m.safetensors")
    with pytest.raises(TensorwayError, match=r"m\.safetensors changed while the job ran"):
        checkpoint.check_unchanged()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], r"no \.safetensors file"),
        (["a", "b"], "name the one to load"),
        (["model-00001-of-00002"], "one part of a model"),
        (["rank-0"], "does not say where its shards lie"),
    ],
)
def test_folders_that_are_no_checkpoint(tmp_path, files, message):
    for name in files:
        save_file({name: W}, tmp_path / f"{name}.safetensors")
    with pytest.raises(InputError, match=message):
        Checkpoint(str(tmp_path), DataDir())


def test_a_named_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "m.safetensors")
    with pytest.raises(InputError, match="not a regular file"):
        Checkpoint("m.safetensors", DataDir(tmp_path))


def test_the_hub_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"tensorway\[hf\]"):
        Checkpoint("hf://owner/model", DataDir())


@pytest.fixture
def data(tmp_path):
    for folder in ("data/linked", "data/indexed", "data-2"):
        (tmp_path / folder).mkdir(parents=True)
    outside, root = tmp_path / "data-2/model.safetensors", tmp_path / "data"
    save_file({"w": W}, outside)
    save_file({"w": W}, root / "inside.safetensors")
    (root / "door").symlink_to(outside.parent)
    (root / "dangling").symlink_to(outside.parent / "new")
    (root / "linked/model.safetensors").symlink_to(outside)
    (root / "alias.safetensors").symlink_to("inside.safetensors")
    index = {"weight_map": {"w": "../../data-2/model.safetensors"}}
    (root / "indexed/model.safetensors.index.json").write_text(json.dumps(index))
    return DataDir(root)


@pytest.mark.parametrize(
    "path", ["../data-2", "{}-2/model.safetensors", "door", "linked", "indexed"]
)
def test_loads_stay_in_the_data_dir(data, path):
    with pytest.raises(InputError, match="outside"):
        Checkpoint(path.format(data.root), data)


@pytest.mark.parametrize("path", ["../out", "{}-2", "door/out", "dangling", "new/../../out"])
def test_saves_stay_in_the_data_dir(data, path):
    for attempt in (lambda p: check_output(p, data, [], 0), lambda p: OutputFolder(p, data)):
        with pytest.raises(InputError, match="outside"):
            attempt(path.format(data.root))


@pytest.mark.parametrize("path", ["alias.safetensors", "{}/inside.safetensors"])
def test_links_and_absolute_paths_inside_are_fine(data, path):
    assert np.array_equal(read(Checkpoint(path.format(data.root), data), "w", Box.whole((4, 6))), W)


def test_a_save_replaces_a_link_and_not_its_target(data):
    output = OutputFolder("linked", data)
    output.write("model.safetensors", [b"new"])
    output.commit()
    output.close()
    assert (data.root / "linked/model.safetensors").read_bytes() == b"new"
    assert (data.root / "door/model.safetensors").read_bytes() != b"new"


@pytest.mark.parametrize("nameless", [True, False])
def test_a_full_disk_leaves_the_earlier_files(tmp_path, monkeypatch, nameless):
    if not nameless:
        # Opening a folder to write fails with EISDIR, as it does without O_TMPFILE.
        monkeypatch.setattr(linux, "O_TMPFILE", 0)

    def until_full():
        yield b"new"
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for name in "ab":
        (tmp_path / name).write_bytes(b"old")
    output = OutputFolder(".", DataDir(tmp_path))
    output.write("a", [b"new"])
    with pytest.raises(TensorwayError, match=r"cannot write \./b: No space left"):
        output.write("b", until_full())
    assert len(os.listdir(tmp_path)) == (2 if nameless else 4)
    output.close()
    assert {f.name: f.read_bytes() for f in tmp_path.iterdir()} == {"a": b"old", "b": b"old"}


def test_a_home_path_makes_no_folder_named_tilde(tmp_path):
    with pytest.raises(InputError, match="~/out is not relative to the agent's --data-dir"):
        OutputFolder("~/out", DataDir(tmp_path))
    assert os.listdir(tmp_path) == []


def test_an_abandoned_save_leaves_no_folder(tmp_path):
    output = OutputFolder("deep/er", DataDir(tmp_path))
    output.write("a", [b"new"])
    output.close()
    assert os.listdir(tmp_path) == []
