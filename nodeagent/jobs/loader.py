"""The process that loads and saves one job's tensors on one node.

`JobHost` starts it. It answers the agent's requests one at a time. When the agent closes the
socket, it removes the files that were not committed, and exits.
"""

import contextlib
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system.daemon import allow_most_descriptors
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.nodeagent.jobs.host import DATA_DIR_VARIABLE, URLS_VARIABLE
from tensorway.nodeagent.jobs.sets import JobSets
from tensorway.protos import jobs_pb2 as pb
from tensorway.protos.convert.values import encode_error
from tensorway.protos.coordinator_pb2 import Call
from tensorway.protos.requests_pb2 import Reply
from tensorway.protos.streams.framing import FrameReader, FrameWriter
from tensorway.telemetry.logs import set_up_logging

_GRACE_SECONDS = 2.0
_log = logging.getLogger("tensorway.jobs")


def main() -> None:
    # `connect_to_parent` is not used, because it has the process killed as soon as the agent dies,
    # which would leave no time to remove files.
    sock = socket.socket(fileno=int(sys.argv[1]))
    root, urls = os.environ[DATA_DIR_VARIABLE], tuple(os.environ[URLS_VARIABLE].splitlines())
    sets = JobSets(os.environ["TENSORWAY_AGENT"], DataDir(Path(root) if root else None, urls))
    committing = threading.Lock()
    _prepare_process()
    try:
        threading.Thread(target=_watch, args=(sock, committing), daemon=True).start()
        _serve(sock, sets, committing)
    except (SystemExit, EOFError, ConnectionError):
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sets.close_outputs()
    # The agent sees the client's socket close, and releases what is still attached.
    os._exit(0)


def _prepare_process() -> None:
    set_up_logging("loader")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Ctrl-C at the agent's terminal reaches this process too, but the agent decides when it ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Each mapped file of a checkpoint, and each staged file, holds a descriptor.
    allow_most_descriptors()


def _serve(sock: socket.socket, sets: JobSets, committing: threading.Lock) -> None:
    reader, writer = FrameReader(sock), FrameWriter(sock)
    while True:
        for body, _ in reader.read():
            call = Call.FromString(body)
            request = pb.Request.FromString(call.job)
            with committing if request.HasField("commit") else contextlib.nullcontext():
                reply = _answer(sets, request)
            try:
                writer.send(Reply(id=call.id, payload=reply.SerializeToString()))
            except InputError as error:  # the reply is larger than a message may be
                reply = pb.Reply(error=encode_error(error))
                writer.send(Reply(id=call.id, payload=reply.SerializeToString()))


def _answer(sets: JobSets, request: pb.Request) -> pb.Reply:
    try:
        return sets.answer(request)
    except TensorwayError as error:
        return pb.Reply(error=encode_error(error))
    except Exception as error:
        _log.exception("a job's request failed")
        return pb.Reply(error=encode_error(TensorwayError(f"{type(error).__name__}: {error}")))


def _watch(sock: socket.socket, committing: threading.Lock) -> None:
    """Ends the process when the agent closes the socket.

    It interrupts a long load or save, but first lets a commit finish renaming its files.
    """
    hung_up = select.poll()
    hung_up.register(sock, select.POLLRDHUP)
    hung_up.poll()
    committing.acquire(timeout=_GRACE_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main()
