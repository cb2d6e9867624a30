"""The docs' promises name only tests that exist, and state the limits that the code has."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("tensorway", "coordinator", "nodeagent", "planner", "backends", "protos")


@pytest.mark.parametrize("page", ["promises.md", "security.md"])
def test_every_test_that_a_page_names_exists(page):
    named = re.findall(r"`([^`]+)::([^`]+)`", (ROOT / "docs" / page).read_text())
    assert len(named) > 10
    for file, test in named:
        assert f"\ndef {test}(" in (ROOT / "tests" / file).read_text(), (file, test)


def test_the_stated_limits_are_those_of_the_code():
    files = [file for each in FOLDERS for file in (ROOT / each).rglob("*.py")]
    source = "".join(file.read_text() for file in files if file.name != "tuning.py")
    defined = dict(re.findall(r"^(MAX_\w+) = ([\d_ <]+\d|\d)\b", source, re.MULTILINE))
    page = (ROOT / "docs" / "limits.md").read_text()
    stated = dict(re.findall(r"^\| `(MAX_\w+)` \| ([\d,^]+) \|", page, re.MULTILINE))
    assert stated.keys() >= set(re.findall(r'check_limit\(\s*"(MAX_\w+)"', source)) != set()
    for name, text in stated.items():
        base, _, power = text.replace(",", "").partition("^")
        number, _, shift = defined[name].partition("<<")
        assert int(base) ** int(power or 1) == int(number) << int(shift or 0), name
