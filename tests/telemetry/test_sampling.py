import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rigs.commands import eventually
from rigs.telemetry.probes import ANY_PORT, ask, events, fetch, scrape
from tensorway.core.errors import InputError
from tensorway.core.system.access import Credentials
from tensorway.telemetry.instruments import Instruments
from tensorway.telemetry.sampling import process, sampler
from tensorway.telemetry.sampling.sampler import Rates, Sample

SAMPLERS = """
import os, time
from tensorway.telemetry.sampling.sampler import Sample

class Queue:
    def sample(self):
        print("chatter")
        return [Sample("queue_depth", {"queue": 'a"\\n'}, 7)]

class BadName:
    def sample(self):
        return [Sample("queue depth", {}, 1)]

class Stuck:
    def sample(self):
        time.sleep(600)

class NeverReady:
    def __init__(self):
        time.sleep(600)

class Crash:
    def __init__(self):
        os._exit(3)
"""
QUEUE = ("tensorway_queue_depth", 'a"\n')
UP = ("tensorway_sampling_up",)


@pytest.fixture
def agent(monkeypatch, tmp_path, caplog):
    (tmp_path / "mine.py").write_text(SAMPLERS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TENSORWAY_SAMPLE_INTERVAL_MS", "20")
    caplog.set_level(logging.INFO, "tensorway")

    def make(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return Instruments("node", ANY_PORT, ANY_PORT, Credentials(), sample=True)

    yield make
    assert not daemons()


def daemons(parent=None):
    children = psutil.Process(parent).children()
    return [c for c in children if alive(c) and any("sampling.daemon" in w for w in c.cmdline())]


def alive(child):
    try:
        return child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def scrape_with(node, *keys):
    return eventually(lambda: (s := scrape(node.http)) and all(map(s.get, keys)) and s)


def test_with_no_sampler_on_no_daemon_starts(agent):
    with agent(TENSORWAY_SAMPLE_GPU="0") as node:
        assert not daemons()
        assert UP not in scrape(node.http)


@pytest.mark.parametrize("variable", ["TENSORWAY_SAMPLE_NET", "TENSORWAY_SAMPLE_INTERVAL_MS"])
def test_a_misspelt_switch_is_named(agent, variable):
    with pytest.raises(InputError, match=variable):
        agent(TENSORWAY_SAMPLE_CPU="1", **{variable: "often"}).__enter__()


def test_samples_appear_in_metrics_and_traces_between_the_two_handshakes(agent, caplog):
    cores = ("tensorway_process_cpu_cores", str(os.getpid()), "agent")
    with agent(TENSORWAY_SAMPLE_CPU="1", TENSORWAY_SAMPLE_NET="true") as node:
        # Scraping is itself work for this process, and traffic on loopback.
        seen = scrape_with(node, UP, cores, ("tensorway_net_sent_bytes_per_second", "lo"))
        resident = seen["tensorway_process_resident_bytes", str(os.getpid()), "agent"]
        assert resident == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
        assert not any("gpu" in key[0] for key in seen)
        trace = ask(node.trace, cmd="TRACE", duration_ms=100)["trace"]
    series = {event["name"] for event in events(trace, "C")}
    assert {"cpu_busy_ratio", "net_received_bytes_per_second lo"} <= series
    said = [message for message in caplog.messages if "sampling" in message]
    assert said == ["the sampling daemon is ready", "the sampling daemon has finished"]


def test_gpu_meters_are_converted_and_unsupported_ones_left_out(agent, tmp_path):
    source = Path(__file__).with_name("nvml_meters.c")
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    nvlink = ("tensorway_gpu_nvlink_sent_bytes_per_second", "0")
    expected = {
        ("busy_ratio", "0"): 0.25,
        ("busy_ratio", "1"): 0.5,
        ("memory_used_bytes", "0"): 8 << 30,
        ("memory_used_bytes", "1"): 16 << 30,
        ("power_watts", "0"): 350.5,
        ("pcie_sent_bytes_per_second", "0"): 10_240,
        ("pcie_sent_bytes_per_second", "1"): 10_240,
        ("pcie_received_bytes_per_second", "0"): 20_480,
        ("pcie_received_bytes_per_second", "1"): 20_480,
        ("nvlink_sent_bytes_per_second", "0"): pytest.approx(1_024_000, rel=0.02),
        ("nvlink_received_bytes_per_second", "0"): pytest.approx(3_072_000, rel=0.02),
    }

    def meters():
        seen = scrape_with(node, nvlink)
        return {(k[0][14:], k[1]): v for k, v in seen.items() if k[0].startswith("tensorway_gpu_")}

    with agent(TENSORWAY_SAMPLE_GPU="1", LD_LIBRARY_PATH=str(tmp_path)) as node:
        # One rate may be off, if the daemon lost the CPU between the reading and the clock.
        eventually(lambda: meters() == expected)


def test_samplers_that_fail_or_hang_are_named_and_stop_no_other(agent, caplog):
    with agent(TENSORWAY_SAMPLERS="mine:Stuck, mine:Missing, mine:BadName, mine:Queue") as node:
        assert scrape_with(node, UP, QUEUE)[QUEUE] == 7
        eventually(lambda: caplog.messages.count("a sampler failed") == 2)
    failed = {record.sampler for record in caplog.records if record.msg == "a sampler failed"}
    assert failed == {"mine:Missing", "mine:BadName"}
    assert "the sampling daemon has finished" in caplog.messages


@pytest.mark.parametrize("name", ["mine:Crash", "mine:NeverReady"])
def test_the_agent_goes_on_if_the_daemon_is_never_ready(agent, caplog, monkeypatch, name):
    if name == "mine:NeverReady":
        monkeypatch.setattr(process, "READY_SECONDS", 0.5)
    with agent(TENSORWAY_SAMPLERS=name) as node:
        eventually(lambda: "died before it was ready; going on" in caplog.text)
        assert scrape(node.http)[UP] == 0


def test_the_agent_goes_on_if_the_daemon_dies_later_and_shows_no_stale_sample(agent, caplog):
    with agent(TENSORWAY_SAMPLERS="mine:Queue", TENSORWAY_TOKEN="s3cret") as node:
        scrape_with(node, UP, QUEUE)
        (daemon,) = daemons()
        assert "TENSORWAY_TOKEN" not in daemon.environ()
        daemon.kill()
        eventually(lambda: "the sampling daemon died; going on without it" in caplog.text)
        assert QUEUE not in scrape(node.http)
        assert fetch(node.http, "/healthz")[0] == 200
        notes = ask(node.trace, cmd="TRACE", duration_ms=1)["trace"]["otherData"]["notes"]
        assert notes == ["node: the sampling daemon is not running"]


def test_a_frozen_daemon_does_not_hold_up_the_agents_exit(agent):
    with agent(TENSORWAY_SAMPLERS="mine:Queue") as node:
        scrape_with(node, UP)
        (daemon,) = daemons()
        daemon.send_signal(signal.SIGSTOP)
    eventually(lambda: not alive(daemon))


def test_the_daemon_exits_when_the_agent_is_killed_even_with_a_stuck_sampler(agent):
    program = (
        "import time\n"
        "from tensorway.telemetry.sampling.process import SamplingProcess\n"
        "sampling = SamplingProcess(['mine:Stuck'], 0.02)\n"
        "while not sampling.ready: time.sleep(0.01)\n"
        "print(flush=True)\n"
        "time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        try:
            parent.stdout.readline()
            (daemon,) = daemons(parent.pid)
        finally:
            parent.kill()
    eventually(lambda: not alive(daemon))


def test_rates_skip_a_total_that_is_new_or_has_started_again(monkeypatch):
    clock = iter([10.0, 12.0])
    monkeypatch.setattr(sampler, "monotonic", lambda: next(clock))

    def totals(**values):
        return [Sample("sent", {"interface": name}, value) for name, value in values.items()]

    rates = Rates()
    assert rates.per_second(totals(a=100, b=900)) == []
    assert rates.per_second(totals(a=160, b=5, c=1)) == totals(a=30)
