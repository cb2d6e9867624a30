"""Clients for a daemon's HTTP and trace ports, and helpers that read a Chrome trace."""

import http.client
import json
import socket

from prometheus_client.parser import text_string_to_metric_families

from tensorway.core.system.address import LOOPBACK, Address

ANY_PORT = Address(LOOPBACK, 0)


def fetch(address, path, method="GET", token=None, body=None):
    connection = http.client.HTTPConnection(*address, timeout=20)
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def wait_counters(address, token=None):
    status, body = fetch(address, "/handler/wait_counter_values", "POST", token)
    assert status == 200
    return json.loads(body)


def scrape(address, token=None):
    """Returns /metrics as {(metric's name, *label values): value}, with labels sorted by name."""
    status, body = fetch(address, "/metrics", token=token)
    assert status == 200
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(body.decode())
        for sample in family.samples
    }


def exchange(address, data):
    """Sends bytes, ends the stream, and returns all that comes back."""
    with socket.create_connection(address, timeout=30) as sock:
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        with sock.makefile("rb") as answer:
            return answer.read()


def ask(address, **request):
    return json.loads(exchange(address, json.dumps(request).encode() + b"\n"))


def events(trace, phase):
    return [event for event in trace["traceEvents"] if event["ph"] == phase]


def track_names(trace):
    named = (event for event in events(trace, "M") if event["name"] == "process_name")
    return {event["pid"]: event["args"]["name"] for event in named}


def arrows(trace):
    """Returns, for each arrow, the outermost slices in which it starts and ends.

    It also checks that Perfetto would draw the arrow in that direction.
    """
    rows = {}
    for event in events(trace, "X"):
        rows.setdefault((event["pid"], event["tid"]), []).append(event)

    def enclosing(end):
        row = rows[end["pid"], end["tid"]]
        found = (e for e in row if e["ts"] <= end["ts"] <= e["ts"] + e["dur"])
        return sorted(found, key=lambda event: event["ts"])

    finishes = {event["id"]: event for event in events(trace, "f")}
    assert len(finishes) == len(events(trace, "s"))
    joined = []
    for start in events(trace, "s"):
        origins, targets = enclosing(start), enclosing(finishes[start["id"]])
        # Perfetto attaches an arrow to the innermost slices, and reverses it if the target slice
        # starts first.
        assert start["ts"] < finishes[start["id"]]["ts"]
        assert origins[-1]["ts"] < targets[-1]["ts"]
        joined.append((origins[0], targets[0]))
    return joined
