"""Reproduces the three cases of docs/operations.md, and finds each cause in the output."""

import json
import re
import subprocess

import pytest

import tensorway as tw
from rigs.commands import eventually
from rigs.telemetry.cluster import (
    SERVE_ADDRESS,
    TOKEN,
    in_own_network,
    instrumented_cluster,
    row_of,
    write,
)
from rigs.telemetry.probes import arrows, scrape, track_names, wait_counters


def shell(command):
    subprocess.run(command.split(), check=True, capture_output=True)


@in_own_network
def test_a_slow_link(tmp_path):
    """The link is declared at 10 Gbit, and carries 16 Mbit, which is 2 MB/s."""
    shell("tc qdisc add dev lo root handle 1: htb")
    shell("tc class add dev lo parent 1: classid 1:1 htb rate 16mbit")
    shell(f"tc filter add dev lo parent 1: protocol ip u32 match ip dst {SERVE_ADDRESS} flowid 1:1")
    with instrumented_cluster(tmp_path) as rig:
        write(rig.attach("trainer", "policy", 64 << 20), version=1)
        ((weights, _),) = rig.attach("serve", "rollout", 64 << 20)
        transfer = weights.pull("policy")
        eventually(lambda: transfer.progress()[0])

        def status_shows_it():
            shown = rig.run("status")
            speed = re.search(r"running +policy +rollout +1 +\d+% of 256 MiB +([\d.]+) MB/s", shown)
            waits = ("serve waits for trainer/cpu:0", "trainer waits for serve/cpu:0")
            return speed and 1 < float(speed[1]) < 4 and all(wait in shown for wait in waits)

        eventually(status_shows_it, 60)

        rig.counted("trainer", "link.send", "active_count")
        rig.counted("serve", "link.receive", "active_count")

        rate = ("tensorway_net_received_bytes_per_second", "lo")
        eventually(lambda: 1.5e6 < scrape(rig.http("serve"), TOKEN).get(rate, 0) < 2.5e6)

        rig.run("trace", "--duration-ms=2000", "-o", tmp_path / "slow.json")
        trace = json.loads((tmp_path / "slow.json").read_text())
        tracks, hops = track_names(trace), arrows(trace)
        assert {(tracks[a["pid"]], tracks[b["pid"]]) for a, b in hops} == {
            ("trainer/cpu:0", "serve/cpu:0")
        }
        received = [target for _, target in hops]
        megabytes_a_second = sum(e["args"]["bytes"] for e in received) / sum(
            e["dur"] for e in received
        )
        assert megabytes_a_second < 5
        transfer.cancel()


def test_a_stuck_rank(tmp_path):
    with instrumented_cluster(tmp_path) as rig:
        policy = rig.attach("trainer", "policy", 1024, ranks=4)
        write(policy, version=7)
        write(policy[:3], version=8)
        ((weights, array),) = rig.attach("serve", "rollout", 1024)
        transfer = weights.pull("policy", version=8)

        (entry,) = eventually(lambda: rig.status()["transfers"])
        shown = rig.run("status")
        assert f"Transfer {entry['id']}: rank 3 of policy has not written version 8" in shown
        assert row_of(shown, entry["id"]).startswith(f"{entry['id']} waiting policy rollout 8")
        assert row_of(shown, "policy").startswith("policy invalid")
        assert wait_counters(rig.http(), TOKEN)["transfer.version"]["active_count"] == 1

        write(policy[3:], version=8)
        transfer.wait(timeout=60)
        assert (array == 8).all()
        assert "has not written" not in rig.run("status")
        waits = wait_counters(rig.http(), TOKEN)["transfer.version"]
        assert waits["active_count"] == 0
        assert waits["max_time_us"] >= entry["seconds"] * 1e6 / 2


@in_own_network
def test_an_unreachable_peer(tmp_path):
    """Both nodes reach the coordinator, so both are ready; but no route leads to `serve`."""
    with instrumented_cluster(tmp_path) as rig:
        shell(f"ip route add table local unreachable {SERVE_ADDRESS}")
        write(rig.attach("trainer", "policy", 1024), version=1)
        ((weights, _),) = rig.attach("serve", "rollout", 1024)
        cause = rf"could not connect to serve/cpu:0 at {SERVE_ADDRESS}:\d+: No route to host"
        with pytest.raises(tw.TensorwayError, match=cause):
            weights.pull("policy").wait(timeout=60)

        shown = rig.run("status")
        assert row_of(shown, "serve").startswith("serve ready")
        assert re.search(cause, shown)

        last = rig.logged("trainer", "connection failed", will_retry=False)[-1]
        assert last["retry_count"] == last["retry_limit"] > 0
        assert (last["error"], last["rank"], last["size"]) == ("No route to host", None, None)
        assert "trainer" in last["local"] and SERVE_ADDRESS in last["remote"]
        attempts = rig.logged("trainer", "connection failed", remote=last["remote"])
        assert [each["retry_count"] for each in attempts] == list(range(last["retry_limit"] + 1))

        (entry,) = rig.status()["transfers"]
        assert re.search(
            cause, rig.logged(None, "transfer failed", transfer=entry["id"])[0]["message"]
        )
        assert rig.logged("trainer", "this node's part stopped", transfer=entry["id"])
