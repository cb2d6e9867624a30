"""Linux refuses to send descriptors while their user has more in transit than it may have open."""

import subprocess
import sys

import pytest

# The limit does not apply to root. The reader begins only once the writer has reached it.
PROGRAM = """
import asyncio, os, resource, socket, sys, threading, time
from tensorway.nodeagent.aio.frames import FramedSocket
from tensorway.protos.local_pb2 import ToAgent
from tensorway.protos.streams.framing import FrameReader, FrameWriter, close_all

if os.getuid() == 0:
    os.setuid(54321)
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
ours, theirs = socket.socketpair()
counts = []

def read_late():
    time.sleep(0.1)
    reader = FrameReader(theirs)
    while len(counts) < 8:
        for _, fds in reader.read():
            counts.append(len(fds))
            close_all(fds)

def client():
    for _ in range(8):
        FrameWriter(ours).send(ToAgent(id=1), [0] * 50)

async def agent():
    frames = FramedSocket(ours, print, lambda: None)
    for _ in range(8):
        frames.send(ToAgent(id=1), [0] * 50)
    while reading.is_alive():
        await asyncio.sleep(0.01)

(reading := threading.Thread(target=read_late, daemon=True)).start()
client() if sys.argv[1] == "client" else asyncio.run(agent())
reading.join()
print(sum(counts))
"""


@pytest.mark.parametrize("sender", ["client", "agent"])
def test_a_sender_waits_for_a_busy_reader(sender):
    command = [sys.executable, "-c", PROGRAM, sender]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=60) == b"400\n"
