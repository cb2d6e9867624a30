import io

from rich.console import Console

from rigs.telemetry.cluster import row_of
from tensorway.cli.views.status import render

NAME = "[bold]a[/bold] :smile: \x1b[2J\n\u202e"


def transfer(**changes):
    return {
        "id": "t1",
        "source": "policy",
        "destinations": ["rollout"],
        "state": "running",
        "version": 0,
        "bytes": 1 << 30,
        "written": 0,
        "seconds": 100.0,
        "waiting_for": "",
        "error": None,
    } | changes


def status(*transfers, nodes=(), sets=()):
    cache = {"hits": 1, "misses": 2}
    return {"nodes": nodes, "sets": sets, "transfers": transfers, "plan_cache": cache}


def text(now, before=None, live=False):
    console = Console(file=io.StringIO(), width=1000, color_system=None)
    console.print(render(now, before, live))
    return console.file.getvalue()


def test_speed_is_since_the_last_look_and_not_since_the_request():
    before, now = transfer(written=500_000_000), transfer(written=550_000_000, seconds=102.0)
    row = row_of(text(status(now), status(before)), "t1")
    assert row == "t1 running policy rollout 0 51% of 1 GiB 25 MB/s 102 s"


def test_a_stalled_or_restarted_transfer_has_no_speed():
    before = status(transfer(written=9))
    for written in (9, 0):
        assert " 0 B/s " in text(status(transfer(written=written, seconds=101.0)), before)


def test_old_transfers_give_way_but_none_that_is_under_way():
    ended = [transfer(id=f"e{n}", state="done") for n in range(30)]
    going = [transfer(id=f"g{n}", state="waiting", bytes=0) for n in range(30)]
    first_words = {line.split(" ")[0] for line in text(status(*ended, *going)).splitlines()}
    assert first_words & {each["id"] for each in ended} == {f"e{n}" for n in range(20, 30)}
    assert first_words >= {each["id"] for each in going}


def test_names_stay_text_in_every_place():
    devices = [{"name": NAME, "registers": [8, 8, 1024]}]
    node = {"name": NAME, "state": "lost", "devices": devices, "networks": [NAME]}
    tensor_set = {"name": NAME, "origin": NAME, "devices": [NAME], "version": None, "bytes": 0}
    tensor_set |= {"world_size": 2, "ranks": 1, "versioned": True, "valid": False}
    failed = transfer(source=NAME, destinations=[NAME], waiting_for=NAME, error=NAME)
    shown = text(status(failed, nodes=[node], sets=[tensor_set]))
    assert shown.count("[bold]a[/bold] :smile: \\x1b[2J\\n\\u202e") == 10
    assert shown.replace("\n", "").isprintable()
    assert "2 x 8 B + 1 x 1 KiB" in shown


def test_a_live_view_starts_with_what_is_under_way_since_its_end_may_be_cropped():
    now = status(transfer(id="old", state="done"), transfer(id="new", waiting_for="rank 3"))
    first_words = [line.split()[:2] for line in text(now, live=True).splitlines()[1:4]]
    assert first_words == [["new", "running"], ["old", "done"], ["Transfer", "new:"]]
