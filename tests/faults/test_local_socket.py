"""An agent survives a local client that bypasses our library and sends malformed requests."""

import contextlib
import fcntl
import math
import os
import random
import socket
import stat
import struct
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest

from rigs.chaos.processes import workers_of
from rigs.commands import eventually
from rigs.faults import PAIR, FaultyCluster, unique, weights
from rigs.planner.builders import sharded
from rigs.sets import WAIT
from tensorway.client.rpc.requests import build_copy
from tensorway.core.limits import MAX_MESSAGE_BYTES
from tensorway.core.system import linux
from tensorway.core.tensors.dtypes import DType
from tensorway.protos import local_pb2 as pb
from tensorway.protos.convert.layouts import encode_rank_layout
from tensorway.protos.requests_pb2 import Request
from tensorway.protos.streams.framing import FrameReader, FrameWriter

SIZE = 4096
GROUP, OUTSIDER = 54321, 54322


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    group = GROUP if os.getuid() == 0 else os.getgid()
    arguments = {"trainer": [f"--socket-group={group}"]}
    with FaultyCluster(
        tmp_path_factory.mktemp("local"), PAIR, agent_args=arguments, deadline=10
    ) as cluster:
        yield cluster


class Raw(contextlib.AbstractContextManager):
    def __init__(self, rig):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(WAIT)
        self.socket.connect(rig.socket("serve"))
        self.send = FrameWriter(self.socket).send
        self._reader, self._replies = FrameReader(self.socket), {}

    def __exit__(self, *_):
        self.socket.close()

    def ask(self, message, fds=()):
        self.send(message, fds)
        return self.reply(message.id)

    def reply(self, number):
        while number not in self._replies:
            for body, _ in self._reader.read():
                if (message := pb.ToClient.FromString(body)).HasField("reply"):
                    self._replies[message.reply.id] = message.reply
        return self._replies.pop(number)


@contextlib.contextmanager
def memfd(size=SIZE, seals=linux.F_SEAL_SHRINK):
    with open(linux.memfd_create("test", linux.MFD_ALLOW_SEALING), "rb") as file:
        os.ftruncate(file.fileno(), size)
        fcntl.fcntl(file, linux.F_ADD_SEALS, seals)
        yield file.fileno()


def attach(name="raw", size=SIZE, segment=0, offset=0, stride=1, attachment=None):
    """An attach request for one tensor of SIZE bytes."""
    message = pb.ToAgent(id=1, attach=pb.Attach(timeout=WAIT))
    rank = message.attach.rank
    rank.set, rank.world_size, rank.device, rank.versioned = name, 1, "cpu:0", True
    rank.state.attachment = attachment or random.getrandbits(63)
    layout = sharded(name, ["serve/cpu:0"], {"w": (SIZE,)}, dtype=DType.uint8)
    rank.layout.CopyFrom(encode_rank_layout(layout.ranks[0]))
    message.attach.memory.banks.add(
        segments=[pb.MemoryMap.Segment(size=size)],
        segment=np.int32(segment).tobytes(),
        offset=np.int64(offset).tobytes(),
        strides=np.array([stride] + [0] * 7, np.int64).tobytes(),
    )
    return message


def attached(rig):
    return {each["name"] for each in rig.status()["sets"]}


@pytest.fixture
def unharmed(rig):
    """Checks afterwards that the agent kept its worker and stream, leaked nothing, and copies."""
    policy, rollout = rig.group("trainer", "policy", version=1), rig.group("serve", "rollout")
    rollout.pull(policy)
    agent = psutil.Process(rig.process("serve").pid)
    workers, descriptors = workers_of(agent.pid), agent.num_fds()
    yield
    eventually(lambda: agent.num_fds() <= descriptors)
    eventually(lambda: attached(rig) == {policy.name, rollout.name})
    policy.write(2, weights(2))
    rollout.pull(policy)
    rollout.check(2, weights(2))
    assert workers_of(agent.pid) == workers
    assert rig.process("serve").log.read_text().count("onboarded") == 1
    assert all("Traceback" not in rig.process(node).log.read_text() for node in (None, "serve"))


def test_the_socket_is_its_owners_or_a_groups(rig):
    own, shared = os.stat(rig.socket("serve")), os.stat(rig.socket("trainer"))
    assert (stat.S_IMODE(own.st_mode), own.st_uid) == (0o600, os.getuid())
    assert stat.S_IMODE(shared.st_mode) == 0o660
    assert shared.st_gid == (GROUP if os.getuid() == 0 else os.getgid())


@pytest.mark.skipif(os.getuid() != 0, reason="acting as another user needs root")
@pytest.mark.parametrize(
    ("node", "group", "admitted"),
    [("serve", GROUP, False), ("trainer", OUTSIDER, False), ("trainer", GROUP, True)],
)
def test_another_user_gets_in_only_through_the_group(rig, node, group, admitted):
    folder, name = os.path.split(rig.socket(node))
    os.chmod(folder, 0o711)
    script = (
        f"import os, socket; os.setgroups([]); os.setgid({group}); os.setuid({OUTSIDER}); "
        f"s = socket.socket(socket.AF_UNIX); s.connect({name!r}); assert s.recv(1)"
    )
    ran = subprocess.run([sys.executable, "-Sc", script], cwd=folder, capture_output=True)
    assert ran.returncode == 0 if admitted else b"PermissionError" in ran.stderr


@pytest.mark.parametrize(
    ("lie", "words"),
    [
        ({"size": 2 * SIZE}, "claims 8,192 bytes but has 4,096"),
        ({"offset": 1}, "outside the memory"),
        ({"offset": -1}, "outside the memory"),
        ({"stride": 2}, "outside the memory"),
        ({"stride": -1}, "outside the memory"),
        ({"stride": 2**62}, "outside the memory"),
        ({"offset": 2**63 - 1}, "outside the memory"),
        ({"segment": 1}, "outside the memory"),
        ({"segment": -1}, "outside the memory"),
    ],
)
def test_a_false_memory_map_is_refused(rig, unharmed, lie, words):
    with Raw(rig) as raw, memfd() as fd:
        assert words in raw.ask(attach(**lie), [fd]).error.message
        assert not raw.ask(attach(), [fd]).HasField("error")


def test_false_descriptors_are_refused(rig, unharmed):
    with (
        Raw(rig) as raw,
        tempfile.TemporaryFile() as file,
        memfd(seals=0) as shrinkable,
        memfd(seals=linux.F_SEAL_SHRINK | linux.F_SEAL_WRITE) as unwritable,
        memfd() as good,
    ):
        file.truncate(SIZE)
        for fd in (file.fileno(), raw.socket.fileno(), shrinkable):
            assert "sealed against shrinking" in raw.ask(attach(), [fd]).error.message
        assert raw.ask(attach(), [unwritable]).HasField("error")
        for fds in ([], [good, good]):
            assert "descriptors were passed" in raw.ask(attach(), fds).error.message


def test_a_client_cannot_use_anothers_rank_or_the_command_lines_requests(rig, unharmed):
    with Raw(rig) as owner, Raw(rig) as other, memfd() as fd:
        owner.ask(attach(attachment=5), [fd])
        lock = pb.ToAgent(id=2, lock=pb.Lock(attachment=5, write=1))
        assert "not attached" in other.ask(lock).error.message
        other.ask(pb.ToAgent(id=3, detach=5))
        job = pb.ToAgent(id=4, request=Request(node_call={"node": "serve"}))
        assert "cannot ask that" in other.ask(job).error.message
        assert not owner.ask(lock).HasField("error")


def test_an_attach_that_its_client_gave_up_on_leaves_nothing(rig, unharmed):
    with Raw(rig) as raw, memfd() as fd:
        raw.send(attach(name := unique("raw"), attachment=5), [fd])
        raw.ask(pb.ToAgent(id=2, detach=5))
        raw.reply(1)
        assert name not in attached(rig)


def test_a_repeated_request_is_one_transfer(rig, unharmed):
    copy = pb.ToAgent(id=1, request=Request(copy=build_copy(name := unique("absent"), ["nowhere"])))
    with Raw(rig) as raw:
        raw.send(copy)
        raw.send(copy)
        raw.ask(pb.ToAgent(id=2, request=Request(inspect=1)))
        assert [each["source"] for each in rig.status()["transfers"]].count(name) == 1


def test_a_timeout_that_is_no_number_is_refused(rig, unharmed):
    with Raw(rig) as raw:
        lock = pb.ToAgent(id=1, lock=pb.Lock(timeout=math.nan))
        assert "must be a number" in raw.ask(lock).error.message


@pytest.mark.parametrize("header", [(MAX_MESSAGE_BYTES + 1, 0), (1, 1)], ids=["long", "no fd"])
def test_a_false_header_closes_the_connection_at_once(rig, unharmed, header):
    with Raw(rig) as raw, pytest.raises(EOFError):
        raw.socket.sendall(struct.pack("<II", *header))
        raw.reply(1)


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((0, 1, 1, 1, 3))):
        at = rng.randrange(len(data))
        data[at : at + 1] = rng.choice([rng.randbytes(1)] * 6 + [b"\xff", b"\0", b"\x7f", b"\1\1"])
    return bytes(data)


def test_fuzzed_frames_harm_nobody(rig, unharmed):
    rng, first = random.Random(7), attach("fuzz", attachment=5)
    pull = build_copy("fuzz-source", ["fuzz"], 1)
    pull.pulling_rank = 0
    seeds = [first] * 4 + [
        pb.ToAgent(id=2, remap=pb.Remap(attachment=5, memory=first.attach.memory)),
        pb.ToAgent(id=3, lock=pb.Lock(attachment=5, write=1, timeout=1)),
        pb.ToAgent(id=4, unlock=pb.Unlock(attachment=5, lock=3)),
        pb.ToAgent(id=5, suspend=pb.Suspend(attachment=5, timeout=1)),
        pb.ToAgent(id=6, request=Request(copy=pull)),
        pb.ToAgent(id=7, request=Request(await_tag={"set": "fuzz", "tag": "t"})),
        pb.ToAgent(id=8, detach=5),
    ]
    survived = 0
    for _ in range(400):
        with Raw(rig) as raw, memfd() as fd, contextlib.suppress(EOFError, ConnectionError):
            if rng.random() < 0.5:
                raw.ask(first, [fd])
            for seed in rng.choices(seeds, k=3):
                body = mutate(rng, seed.SerializeToString())
                frame = struct.pack("<II", len(body), 1) + body
                socket.send_fds(raw.socket, [frame], [fd])
            raw.ask(pb.ToAgent(id=1 << 40, abandon=0))
            survived += 1
    assert 40 < survived < 400
