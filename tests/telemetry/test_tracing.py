import itertools
import json
import random
import time
import tracemalloc

import numpy as np
import pytest

from rigs.telemetry.probes import arrows, events, track_names
from tensorway.core.errors import TensorwayError
from tensorway.telemetry import tracing
from tensorway.telemetry.chrome import DaemonRecording, encode_trace
from tensorway.telemetry.recording import Point, Recording, Span


@pytest.fixture(autouse=True)
def stopped_afterwards():
    yield
    tracing.stop_recording()


def stop():
    return Recording.decode(Recording(0, 0).encode([tracing.stop_recording()]))


def draw(*sources):
    text = "".join(encode_trace(sources))
    assert "\n" not in text
    return json.loads(text)


def test_only_what_happens_while_recording_is_kept():
    with tracing.span("before", "cpu:0"):
        assert not tracing.is_tracing()
    tracing.start_recording()
    earliest = time.monotonic_ns()
    with tracing.span("send", "cpu:0", hop_out=(7, "a"), bytes=3):
        assert tracing.is_tracing()
    latest = time.monotonic_ns()
    tracing.add_span("kernel", "cuda:1", 5, 9, hop_in=(7, "a"))
    sent, kernel = stop().spans
    assert earliest <= sent.start_ns <= sent.end_ns <= latest
    assert (sent.name, sent.track, sent.args) == ("send", "cpu:0", {"bytes": 3})
    assert kernel == Span("kernel", "cuda:1", 5, 9, None, sent.hop_out, {})
    assert stop().spans == []


def test_a_second_recording_is_refused_and_spoils_nothing():
    tracing.start_recording()
    tracing.add_span("kept", "t", 1, 2)
    with pytest.raises(TensorwayError, match="already"):
        tracing.start_recording()
    assert [span.name for span in stop().spans] == ["kept"]


def test_a_span_that_is_stuck_shows_as_unfinished_and_gets_no_arrow():
    tracing.start_recording()
    with tracing.span("receive", "cpu:0", hop_in=1):
        (stuck,) = stop().spans
    assert stuck.args == {"unfinished": True}
    assert stuck.hop_in is None


def test_any_argument_gives_strict_json():
    tracing.start_recording()
    odd = {"nan": float("nan"), "id": 2**63 + 1, "count": np.int64(4), "long": "\n" * 9999}
    tracing.add_span("odd", "t", np.int64(1), 2, hop_out=(np.int64(3), 4), **odd)
    (span,) = stop().spans
    assert span.args == {"nan": "nan", "id": "9223372036854775809", "count": 4, "long": "\n" * 200}
    assert span.hop_out == "3|4"


def test_memory_is_bounded_and_the_trace_says_what_it_dropped():
    tracing.start_recording(max_spans=1200)
    tracemalloc.start()
    for number in range(30_000):
        tracing.add_span("copy", "cpu:0", number, number + 1, bytes=number)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1 << 20
    trace = draw(DaemonRecording("serve", stop()))
    assert sum(event["name"] == "copy" for event in events(trace, "X")) == 1200
    assert trace["otherData"]["dropped_events"] == 28_800
    assert "dropped 28,800 events" in events(trace, "i")[0]["name"]


def test_clocks_are_aligned_and_an_arrow_joins_the_ends_of_a_hop():
    send = Span("send", "cpu:0", 1_002_000, 1_005_000, "hop", None, {})
    receive = Span("receive", "cpu:1", 51_000, 58_000, None, "hop", {})
    orphan = Span("receive", "cpu:1", 60_000, 61_000, None, "sent too early", {})
    trace = draw(
        DaemonRecording("trainer", Recording(1_000_000, 1_020_000, [send])),
        DaemonRecording("serve", Recording(50_000, 70_000, [receive, orphan]), 950_000),
    )
    ((origin, target),) = arrows(trace)
    tracks = track_names(trace)
    assert (tracks[origin["pid"]], origin["ts"], origin["dur"]) == ("trainer/cpu:0", 2, 3)
    assert (tracks[target["pid"]], target["ts"], target["dur"]) == ("serve/cpu:1", 1, 7)


def test_spans_that_overlap_never_share_a_row():
    rng = random.Random(0)
    starts = [rng.randrange(100_000) for _ in range(500)]
    spans = [Span("send", "d", at, at + rng.randrange(900), None, None, {}) for at in starts]
    drawn = events(draw(DaemonRecording("n", Recording(0, 1, spans))), "X")[1:]
    assert len(drawn) == 500
    assert len({event["tid"] for event in drawn}) < 15
    for a, b in itertools.pairwise(sorted(drawn, key=lambda event: (event["tid"], event["ts"]))):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] < b["ts"]


def test_names_stay_text_and_samples_become_counters():
    name = '"},{"ph":"X" </script> é'
    recording = Recording(0, 9000, [Span("copy", name, 1, 9, None, None, {"set": name})])
    recording.points.append(Point("net eth0", 3000, 1.5))
    trace = draw(DaemonRecording("a\x1b[2J", recording))
    assert set(track_names(trace).values()) == {"a\\x1b[2J", f"a\\x1b[2J/{name}"}
    assert events(trace, "X")[1]["args"] == {"set": name}
    ((series, at, args),) = ((e["name"], e["ts"], e["args"]) for e in events(trace, "C"))
    assert (series, at, args) == ("net eth0", 3, {"value": 1.5})


def test_a_daemon_that_did_not_answer_leaves_a_note_and_does_not_shift_the_rest():
    trace = draw(
        DaemonRecording("up", Recording(5_000_000, 5_002_000)),
        DaemonRecording("down", Recording(0, 0, notes=["it did not answer"])),
    )
    assert [(event["ts"], event["dur"]) for event in events(trace, "X")] == [(0, 2), (0, 0)]
    assert trace["otherData"]["notes"] == ["down: it did not answer"]
