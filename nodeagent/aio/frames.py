"""Sends and receives framed messages on a Unix socket, from the agent's loop.

The agent uses one for each client, worker and job loader. Sending never blocks: messages are
queued, and the socket is closed if the other end leaves too many of them unread.
"""

import asyncio
import errno
import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence

from google.protobuf.message import DecodeError, Message

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_UNREAD_MESSAGES
from tensorway.protos.streams.framing import IN_TRANSIT_PAUSE, FrameReader, close_all, packets

log = logging.getLogger(__name__)


class FramedSocket:
    """`on_frame` owns the descriptors that it is given.

    `on_close` is called once, after closing.
    """

    def __init__(
        self,
        sock: socket.socket,
        on_frame: Callable[[bytes, list[int]], None],
        on_close: Callable[[], object],
    ) -> None:
        sock.setblocking(False)
        self.closed = False
        self._socket = sock
        self._reader = FrameReader(sock)
        self._on_frame, self._on_close = on_frame, on_close
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        self._awaiting_room = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock, self._read)

    @property
    def is_backed_up(self) -> bool:
        return self._awaiting_room

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        if self.closed:
            return
        for data, passed in packets(message, fds):
            self._unsent.append((memoryview(data), [os.dup(fd) for fd in passed]))
        if len(self._unsent) > MAX_UNREAD_MESSAGES:
            self.close()
        elif not self._awaiting_room:
            self._write()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        self._reader.close()
        while self._unsent:
            close_all(self._unsent.pop()[1])
        self._loop.call_soon(self._on_close)

    def _read(self) -> None:
        frames: deque[tuple[bytes, list[int]]] = deque()
        try:
            frames.extend(self._reader.read())
            while frames and not self.closed:
                self._on_frame(*frames.popleft())
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            self.close()
        except (InputError, DecodeError) as error:
            log.warning("closing a local connection: %s", error)
            self.close()
        finally:
            for _, fds in frames:
                close_all(fds)

    def _write(self) -> None:
        if self.closed:
            return
        try:
            while self._unsent:
                data, fds = self._unsent[0]
                sent = (
                    socket.send_fds(self._socket, [data], fds) if fds else self._socket.send(data)
                )
                close_all(fds)
                self._unsent.popleft()
                if sent < len(data):
                    self._unsent.appendleft((data[sent:], []))
        except BlockingIOError:
            self._awaiting_room = True
            self._loop.add_writer(self._socket, self._write)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                self.close()
                return
            self._awaiting_room = True
            self._loop.remove_writer(self._socket)
            self._loop.call_later(IN_TRANSIT_PAUSE, self._write)
        else:
            if self._awaiting_room:
                self._awaiting_room = False
                self._loop.remove_writer(self._socket)
