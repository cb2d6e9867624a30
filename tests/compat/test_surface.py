"""Every public name, flag and proto field of release 0.1.0 is still there. More may be added."""

import json
from pathlib import Path

import pytest

import tensorway as tw
from tensorway.cli.main import main
from tensorway.core.release import RELEASE
from tests.compat import surface

FROZEN = Path(__file__).with_name("released") / "surface"


def test_every_call_that_worked_still_means_the_same():
    broken = []
    for name, released in json.loads((FROZEN / "python.json").read_text()).items():
        today = surface.parameters(name)
        for parameter, facts in released.items():
            if parameter not in today or not facts.items() <= today[parameter].items():
                broken.append(f"{name}: {parameter} was {facts}, and is {today.get(parameter)}")
        for parameter in today.keys() - released.keys():
            if "default" not in today[parameter]:
                broken.append(f"{name}: {parameter} is new, and has no default")
    assert broken == []


def test_errors_are_caught_by_the_same_handlers():
    for error in (tw.InputError, tw.WaitTimeoutError, tw.CancelledError):
        assert issubclass(error, tw.TensorwayError)
    assert issubclass(tw.WaitTimeoutError, TimeoutError)


def test_the_version_flag_gives_the_release(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"tensorway {RELEASE}\n"


@pytest.mark.parametrize(
    ("file", "describe"),
    [("command_line.txt", surface.command_line_facts), ("protos.txt", surface.proto_facts)],
)
def test_nothing_is_removed_or_changed(file, describe):
    released = (FROZEN / file).read_text().splitlines()
    assert sorted(set(released) - set(describe())) == []
