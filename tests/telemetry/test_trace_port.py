"""The trace protocol, with no socket."""

import io
import json
import random

import pytest

from tensorway.core.errors import TensorwayError
from tensorway.core.system.access import Credentials
from tensorway.telemetry.ports.trace import serve_traces


class FakeConnection:
    def __init__(self, data):
        self.read_line = io.BytesIO(data).readline
        self.written = []
        self.write = self.written.append


def echo_duration(duration_ms):
    return json.dumps({"traceEvents": [], "asked": duration_ms})


def answers(data, token=None, tracer=echo_duration):
    connection = FakeConnection(data)
    serve_traces(connection, Credentials(token), tracer)
    assert all(line.index(b"\n") == len(line) - 1 for line in connection.written)
    return [json.loads(line) for line in connection.written]


def test_each_line_gets_one_answer():
    assert answers(b'{"cmd": "PING"}\n{"cmd": "TRACE", "duration_ms": 500}\n') == [
        {"status": "ok"},
        {"status": "ok", "trace": {"traceEvents": [], "asked": 500}},
    ]


@pytest.mark.parametrize("line", [b'{"cmd":"PING"}\r\n', b'\xef\xbb\xbf {"cmd":"PING"}'])
def test_a_request_as_people_really_send_it(line):
    assert answers(line) == [{"status": "ok"}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"", "JSON object"),
        (b"PING", "JSON object"),
        (b'["PING"]', "JSON object"),
        (b"\xff\xfe", "JSON object"),
        pytest.param(b"[" * 30_000, "JSON object", id="deep"),
        pytest.param(b'{"cmd": %s}' % (b"9" * 5000), "JSON object", id="long number"),
        (b"{}", '"cmd"'),
        (b'{"cmd": ["PING"]}', '"cmd"'),
        (b'{"cmd": "PING", "durations": 1}', "durations"),
        (b'{"cmd": "TRACE"}', "duration_ms"),
        *(
            (b'{"cmd": "TRACE", "duration_ms": %s}' % value, "duration_ms")
            for value in (b"0", b"-1", b"60001", b"NaN", b"1e999", b"true", b'"5"', b"null")
        ),
    ],
)
def test_anything_else_is_an_error_and_the_next_request_is_served(line, cause):
    refusal, after = answers(line + b'\n{"cmd": "PING"}\n')
    assert refusal["status"] == "error"
    assert cause in refusal["error"]
    assert after == {"status": "ok"}


def test_a_tracer_that_refuses_gives_its_reason():
    def busy(_):
        raise TensorwayError("busy")

    line = b'{"cmd": "TRACE", "duration_ms": 1}\n'
    assert answers(line, tracer=busy) == [{"status": "error", "error": "busy"}]


@pytest.mark.parametrize("presented", [None, "", "secre", "secret!", 5, ["secret"], "\ud800"])
def test_a_wrong_token_is_refused_before_anything_is_recorded(presented):
    line = json.dumps({"cmd": "TRACE", "duration_ms": 1, "token": presented}).encode()
    (refusal,) = answers(line, "secret", tracer=lambda _: pytest.fail("it recorded"))
    assert refusal == {"status": "error", "error": '"token" is missing or wrong'}


def test_the_right_token_is_admitted():
    assert answers(b'{"cmd": "PING", "token": "secret"}\n', "secret") == [{"status": "ok"}]


def test_fuzzed_requests_each_get_one_well_formed_answer():
    rng = random.Random(8)
    outcomes = set()
    for _ in range(5000):
        line = bytearray(b'{"cmd": "TRACE", "duration_ms": 500, "token": "secret"}')
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(line))
            alphabet = rng.choice([b'{}[]",:\\u-e.09 ', bytes(range(11, 256))])
            line[at : at + rng.randrange(3)] = rng.choices(alphabet, k=rng.randrange(3))
        (answer,) = answers(bytes(line) + b"\n", "secret")
        outcomes.add(answer["status"])
        if answer["status"] == "ok":
            assert json.loads(line)["token"] == "secret"
            assert 0 < answer["trace"]["asked"] <= 60_000
    assert outcomes == {"ok", "error"}
