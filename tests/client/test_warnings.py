"""Rounding that a destination did not ask for is a warning, and `snapshot_dtype` can avoid it."""

import asyncio
import linecache
import time
import warnings

import ml_dtypes
import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, AttachedSet

VALUES = np.array([7.013, 7.014, 7.002], np.float32)
ROUNDED = VALUES.astype(ml_dtypes.bfloat16).astype(np.float32)
MODEL = {"layer.router.w": VALUES, "layer.mlp.w": VALUES}


def waited(handle, pull):
    pull.wait(WAIT)


def awaited(handle, pull):
    async def main():
        await pull

    asyncio.run(main())


def read_at_once(handle, pull):
    with handle.read(WAIT):
        pass


def read_later(handle, pull):
    while not pull.done():
        time.sleep(0.001)

    async def main():
        async with handle.read(WAIT):
            pass

    asyncio.run(main())


@pytest.mark.parametrize(
    ("finish", "line"),
    [
        (waited, "pull.wait(WAIT)"),
        (awaited, "await pull"),
        (read_at_once, "with handle.read(WAIT):"),
        (read_later, "async with handle.read(WAIT):"),
    ],
)
def test_a_warning_comes_once_at_the_users_line(connect, unique, finish, line):
    options = {"snapshots": 1, "snapshot_dtype": {"*.mlp.*": None, "*": "bfloat16"}}
    policy = AttachedSet(connect("trainer"), unique("policy"), MODEL, **options)
    policy.write(1, MODEL)
    handle = AttachedSet(connect("serve"), unique("replica"), MODEL).handles[0]
    with warnings.catch_warnings(record=True, action="always") as caught:
        finish(handle, pull := handle.pull(policy.name))
        (warning,) = caught
        result = pull.wait(WAIT)
        read_at_once(handle, pull)
    assert caught == [warning] and issubclass(warning.category, UserWarning)
    assert warning.category is tw.TransferWarning
    assert linecache.getline(warning.filename, warning.lineno).strip() == line
    assert result.warnings == [text := str(warning.message)]
    assert "'layer.router.w'" in text and "mlp" not in text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "casts",
    [
        {"*.router.*": None, "*": "bfloat16"},
        {"absent.*": "float16", "layer.mlp.w": "bfloat16", "*.mlp.*": "float16"},
        {"*.router.*": "float64", "*": "bfloat16"},
    ],
)
def test_an_exempt_tensor_keeps_its_values(connect, unique, casts, tied):
    router = VALUES.copy()
    model = {"layer.router.w": router, "layer.mlp.w": router if tied else VALUES.copy()}
    policy = connect("trainer").attach(unique("policy"), model, snapshots=2, snapshot_dtype=casts)
    with policy.write(1):
        pass
    engine = {"layer.router.w": VALUES * 0, "layer.mlp.w": np.zeros(3, ml_dtypes.bfloat16)}
    replica = connect("serve").attach(unique("replica"), engine)
    assert replica.pull(policy.name, verify=True).wait(WAIT).warnings == []
    assert engine["layer.router.w"].tolist() == VALUES.tolist()
    assert engine["layer.mlp.w"].tolist() == ROUNDED.tolist()


@pytest.mark.parametrize(
    ("casts", "words"),
    [({"*": "int8"}, "floating-point"), ({3: "float16"}, "a glob, not 3"), ({"*": "x"}, "unknown")],
)
def test_bad_snapshot_dtypes_are_refused(connect, casts, words):
    with pytest.raises(tw.InputError, match=words):
        connect("trainer").attach("s", MODEL, snapshots=1, snapshot_dtype=casts)
