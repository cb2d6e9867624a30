import subprocess
import sys
import threading

import pytest

from tensorway.telemetry import counters
from tensorway.telemetry.counters import WaitCounter, merge, snapshot, wait_counter


def test_a_wait_is_active_until_it_ends_and_then_adds_its_time(monkeypatch):
    clock = iter([1_000, 2_000, 9_000, 4_001_000])
    monkeypatch.setattr(counters, "monotonic_ns", lambda: next(clock))
    counter = WaitCounter()
    outer = counter.begin()
    with counter.waiting():
        assert counter.values() == values(2, 2, 0, 0)
    assert counter.values() == values(1, 2, 7, 7)
    counter.end(outer)
    assert counter.values() == values(0, 2, 4007, 4000)


def test_an_exception_ends_the_wait():
    counter = WaitCounter()
    with pytest.raises(KeyError), counter.waiting():
        raise KeyError
    assert counter.values()["active_count"] == 0


def test_no_count_is_lost_and_a_reader_never_sees_nonsense(request):
    usual = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(usual))
    sys.setswitchinterval(1e-6)
    counter = wait_counter("test.contended")

    def count():
        for _ in range(20_000):
            with wait_counter("test.contended").waiting():
                pass

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        seen = snapshot()["test.contended"]
        assert seen["active_count"] >= 0
        assert seen["max_time_us"] <= seen["total_time_us"]
    assert counter.values()["total_calls"] == 80_000
    assert counter.values()["active_count"] == 0


def test_merging_adds_all_but_the_longest_wait():
    workers = [{"a": values(1, 2, 30, 20)}, {"a": values(2, 5, 9, 4), "b": values(0, 1, 2, 2)}]
    assert merge(workers) == {"a": values(3, 7, 39, 20), "b": values(0, 1, 2, 2)}
    assert workers[0]["a"] == values(1, 2, 30, 20)


def test_counters_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("TENSORWAY_WAIT_COUNTERS", "0")
    counter = wait_counter("test.off")
    with counter.waiting():
        counter.end(counter.begin())
    assert counter.values() == values(0, 0, 0, 0)
    assert "test.off" not in snapshot()


def test_what_instrumented_code_imports_is_light():
    program = (
        "import sys\n"
        "from tensorway.telemetry import connection_log, counters, logs, metrics, tracing\n"
        "print({'prometheus_client', 'psutil', 'pynvml', 'http.server'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def values(active, calls, total, longest):
    return {
        "active_count": active,
        "total_calls": calls,
        "total_time_us": total,
        "max_time_us": longest,
    }
