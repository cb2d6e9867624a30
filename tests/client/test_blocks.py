"""`write` and `read` exclude each other, with `with` or `async with`, whatever interrupts them."""

import asyncio
import contextlib
import dis
import itertools
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, AttachedSet, weights
from tensorway.client.rpc.sender import Sender
from tensorway.protos.local_pb2 import Finalize
from tensorway.protos.streams.framing import FrameReader

ONE, TWO = weights(1), weights(2)
with_and_without_snapshots = pytest.mark.parametrize("snapshots", [0, 2])


@pytest.fixture
def written(connect, unique):
    """Attaches a staged set of one rank that holds version 1."""

    def attach(name="policy", **options):
        group = AttachedSet(connect("trainer"), unique(name), ONE, shared=False, **options)
        group.write(1, ONE)
        return group, group.handles[0]

    return attach


@pytest.fixture
def other_thread():
    with ThreadPoolExecutor(1) as executor:
        yield executor.submit


def enter(block):
    with block as version:
        return version


@with_and_without_snapshots
def test_a_write_waits_for_a_read_on_another_thread(written, other_thread, snapshots):
    group, handle = written(snapshots=snapshots)
    with handle.read() as version:
        assert other_thread(enter, handle.read(0)).result() == 1
        with pytest.raises(tw.WaitTimeoutError, match=r"could not write within 0\.05 s"):
            other_thread(enter, handle.write(2, timeout=0.05)).result()
        writing = other_thread(group.write, 2, TWO)
        with pytest.raises(TimeoutError):
            writing.result(0.1)
        assert enter(handle.read(0)) == version == 1
        np.testing.assert_array_equal(group.arrays[0]["w0"], ONE["w0"])
    writing.result(WAIT)
    group.check(2, TWO)


@with_and_without_snapshots
def test_a_read_or_write_waits_for_a_write_on_another_thread(written, other_thread, snapshots):
    _, handle = written(snapshots=snapshots)
    with handle.write(2):
        for verb, block in (("read", handle.read(0.05)), ("write", handle.write(3, 0.05))):
            with pytest.raises(tw.WaitTimeoutError, match=f"could not {verb} within"):
                other_thread(enter, block).result()
        for block in (handle.read(), handle.write(3)):
            with pytest.raises(tw.InputError, match="already inside write, on this thread"):
                enter(block)
        reading = other_thread(enter, handle.read())
        with pytest.raises(TimeoutError):
            reading.result(0.05)
    assert reading.result(WAIT) == 2


def test_a_block_is_still_a_context_manager_and_a_decorator(written):
    _, handle = written()
    unentered = handle.write(0)  # it is checked only when it is entered
    with contextlib.ExitStack() as stack:
        assert stack.enter_context(handle.read()) == 1
        with pytest.raises(tw.WaitTimeoutError):
            enter(handle.write(2, 0.01))
    block = handle.write(2)
    block.__enter__()
    assert hasattr(block, "__exit__")
    block.__exit__(None, None, None)

    @handle.read()
    def write_inside(version):
        with pytest.raises(tw.WaitTimeoutError):
            enter(handle.write(version, 0.01))
        return version

    assert [write_inside(3), write_inside(4)] == [3, 4]
    assert handle.read().__enter__() == 2  # dropping the block frees its lock
    enter(handle.write(3, WAIT))
    with pytest.raises(tw.InputError, match="versions must rise"):
        enter(unentered)


def test_a_second_task_reads_while_the_first_holds_up_a_pull(written):
    policy, _ = written()
    replica, handle = written("replica")
    policy.write(2, TWO)

    async def second():
        async with handle.read(WAIT) as version:
            return version, replica.arrays[0]["w0"].copy()

    async def first():
        async with handle.read(WAIT):
            pull = handle.pull(policy.name)
            task = asyncio.create_task(second())
            await asyncio.sleep(0.1)
            assert not task.done() and not pull.done()
            np.testing.assert_array_equal(replica.arrays[0]["w0"], ONE["w0"])
        return await task

    version, values = asyncio.run(first())
    assert version == 2
    np.testing.assert_array_equal(values, TWO["w0"])


@with_and_without_snapshots
def test_inside_write_means_the_task(written, snapshots):
    _, handle = written(snapshots=snapshots)

    async def read():
        async with handle.read(WAIT) as version:
            return version

    async def read_and_block_the_loop():
        return enter(handle.read())

    async def main():
        async with handle.write(2):
            with pytest.raises(tw.InputError, match="already inside write, in this task"):
                await read()
            with pytest.raises(tw.InputError, match="already inside write, on this thread"):
                await asyncio.create_task(read_and_block_the_loop())
            reading = asyncio.create_task(read())
            await asyncio.sleep(0.05)
            assert not reading.done()
        return await reading

    assert asyncio.run(main()) == 2


@with_and_without_snapshots
@pytest.mark.parametrize("verb", ["write", "read"])
def test_a_task_that_is_cancelled_at_any_await_frees_the_lock(written, snapshots, verb):
    _, handle = written(snapshots=snapshots)
    versions = itertools.count(2)

    async def use():
        async with handle.write(next(versions)) if verb == "write" else handle.read():
            await asyncio.sleep(0)

    class CancelledAt:
        """Runs `use`, and cancels the task as it suspends for the given time."""

        def __init__(self, suspension):
            self.suspension = suspension

        def __await__(self):
            coroutine, resume = use(), lambda: coroutine.send(None)
            for count in itertools.count():
                try:
                    awaited = resume()
                except StopIteration:
                    return
                if count == self.suspension:
                    asyncio.current_task().cancel()
                try:
                    yield awaited
                    resume = lambda: coroutine.send(None)  # noqa: E731
                except asyncio.CancelledError as error:
                    resume = lambda error=error: coroutine.throw(error)  # noqa: E731

    async def main():
        for suspension in itertools.count():
            task = asyncio.ensure_future(CancelledAt(suspension))
            await asyncio.wait([task])
            async with handle.write(next(versions), timeout=5):
                # This one is cancelled while it waits for the lock.
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(asyncio.create_task(use()), 0.01)
            if not task.cancelled():
                break
        task.result()
        return suspension

    assert asyncio.run(main()) >= 1


def test_slow_steps_leave_the_loop_running_and_keep_the_lock_until_they_end(connect, unique):
    """The function that lists the tensors is called in the same step as the staging copy."""
    tensors, stalls = {"w": np.zeros(4)}, threading.Event()
    stalled, resumed = threading.Event(), threading.Event()

    def list_tensors():
        if stalls.is_set():
            stalled.set()
            assert resumed.wait(WAIT)
        return tensors

    handle = connect("trainer").attach(unique("policy"), list_tensors)

    async def write(version, timeout):
        async with handle.write(version, timeout):
            stalls.set()

    async def main():
        task = asyncio.create_task(write(1, WAIT))
        while not stalled.is_set():
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(tw.WaitTimeoutError):
            await write(2, 0.05)
        resumed.set()
        await write(2, WAIT)
        assert task.cancelled()

    asyncio.run(main())
    assert enter(handle.read()) == 2


# Just after one of these, an interrupt finds everything as it was just before.
NO_EFFECT = {
    code
    for name, code in dis.opmap.items()
    if name.startswith(("LOAD_", "BUILD_", "POP_JUMP", "STORE_FAST", "PRECALL", "PUSH_N", "KW_"))
}


class CtrlC:
    """Raises KeyboardInterrupt in one thread, at the `point`-th bytecode that has had an effect."""

    def __init__(self, point, files=""):
        self.left, self.files, self.previous = point, files, (None, None)

    def start(self):
        sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before `settrace`
        sys.settrace(self.trace)

    def trace(self, frame, event, _):
        if not frame.f_code.co_filename.endswith(self.files):
            return None
        frame.f_trace = self.trace  # without it first, Python 3.15 skips most frames' bytecodes
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        if event == "opcode":
            line, opcode = self.previous
            self.previous = frame.f_lineno, frame.f_code.co_code[frame.f_lasti]
            self.left -= line != frame.f_lineno or opcode not in NO_EFFECT
            if self.left < 0:
                raise KeyboardInterrupt
        return self.trace


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("verb", "snapshots"), [("write", 0), ("write", 2), ("read", 0), ("read", 2), ("async", 2)]
)
def test_ctrl_c_at_any_bytecode_frees_the_lock(connect, unique, other_thread, verb, snapshots):
    array, versions = np.zeros(1), itertools.count(1)
    handle = connect("trainer").attach(unique("policy"), {"w": array}, snapshots=snapshots)

    def write():
        with handle.write(version := next(versions), timeout=5):
            array[0] = version

    def read():
        with handle.read(timeout=5) as version:
            assert array[0] == version

    async def attempt(point):
        """Returns the interrupt, whose traceback stays alive, as in `except` or at a prompt."""
        tracer = sys.gettrace()
        try:
            if verb == "async":
                # asyncio's own code does not survive an interrupt at every point.
                CtrlC(point, ("/blocks.py", "client/locks.py", "tensor_set.py")).start()
                async with handle.write(version := next(versions), timeout=5):
                    array[0] = version
            else:
                CtrlC(point).start()
                write() if verb == "write" else read()
            sys.settrace(tracer)
        except KeyboardInterrupt as interrupt:
            sys.settrace(tracer)
            return interrupt
        return None

    async def main():
        for point in itertools.count():
            interrupt = await attempt(point)
            if verb != "read":
                try:
                    read()
                except tw.TensorwayError as error:
                    assert "holds no version" in str(error)
            other_thread(write).result(WAIT)
            if interrupt is None:
                break
        return point

    write()
    assert asyncio.run(main()) > 100
    read()


def test_ctrl_c_never_leaves_half_a_message():
    ours, theirs = socket.socketpair()
    large, small = Finalize(id=1, tensors={"names": ["x" * (4 << 20)]}), Finalize(id=2)

    def interrupt_and_then_read():
        reader, frames = FrameReader(theirs), []
        theirs.recv(1, socket.MSG_PEEK)  # the large message has begun, and fills the socket
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.05)
        while len(frames) < 2:
            frames += reader.read()
        return [Finalize.FromString(body) for body, _ in frames]

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as executor, ours, theirs:
            ours.settimeout(WAIT), theirs.settimeout(WAIT)
            sender, reading = Sender(ours), executor.submit(interrupt_and_then_read)
            with pytest.raises(KeyboardInterrupt):
                sender.send(large)
            sender.send(small)
            assert reading.result(WAIT) == [large, small]
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_connect_waits_as_long_as_it_is_told_for_the_socket(relay_cluster, tmp_path, monkeypatch):
    path, clock = tmp_path / "late.sock", [0.0]

    class FastTime:
        monotonic = staticmethod(lambda: clock[0])

        @staticmethod
        def sleep(_):
            clock[0] += 1
            if clock[0] == 25:
                path.symlink_to(relay_cluster.socket("serve"))

    monkeypatch.setattr("tensorway.client.rpc.connection.time", FastTime)
    with tw.connect(path, timeout=30) as client:
        assert client.node == "serve" and clock[0] == 25
    with pytest.raises(tw.TensorwayError, match="cannot reach an agent"):
        tw.connect(tmp_path / "never.sock", timeout=30)
    assert clock[0] == 25 + 31
