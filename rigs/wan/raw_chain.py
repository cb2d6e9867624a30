"""One node of a chain of raw TCP connections: `raw_chain.py BYTES OWN_ADDRESS NEXT_ADDRESS`.

The first node has no address of its own, and the last has no next one: pass "-". The first sends
once for each line of its input, and prints the seconds until the last node has everything. A relay
passes on whatever has arrived, which is the best that a chain can do.
"""

import socket
import sys
import time

PORT = 7500


def dial(address: str) -> socket.socket:
    connection = socket.create_connection((address, PORT), 60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def send(data: memoryview, onward: socket.socket) -> None:
    for _ in sys.stdin:
        started = time.perf_counter()
        onward.sendall(data)
        onward.recv(1)
        print(time.perf_counter() - started, flush=True)


def relay(data: memoryview, back: socket.socket, onward: socket.socket | None) -> None:
    at = 0
    while count := back.recv_into(data[at:]):
        if onward:
            onward.sendall(data[at : at + count])
        if (at := (at + count) % len(data)) == 0:
            back.sendall(onward.recv(1) if onward else b"!")


def main(size: int, own: str, following: str) -> None:
    data = memoryview(bytearray(b"x") * size)
    if own == "-":
        print(flush=True)
        send(data, dial(following))
        return
    onward = None if following == "-" else dial(following)
    with socket.create_server((own, PORT)) as server:
        print(flush=True)
        server.settimeout(60)
        relay(data, server.accept()[0], onward)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
