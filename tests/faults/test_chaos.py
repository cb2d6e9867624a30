import itertools

import pytest

from rigs import netns
from rigs.chaos.conductor import Conductor
from rigs.chaos.schedule import KINDS, faults
from rigs.chaos.stage import staged

FAULTS = 20


def schedule(seed):
    return list(itertools.islice(faults(seed), FAULTS))


def test_a_seed_stands_for_one_schedule_with_every_kind_of_fault():
    assert schedule(1) == schedule(1) != schedule(2)
    assert {(fault.act, fault.part) for fault in schedule(1)} == set(KINDS)


def test_twenty_faults_give_no_wrong_read_and_no_hang(tmp_path):
    if reason := netns.unavailable():
        pytest.skip(reason)
    with staged(tmp_path, deadline=2.0) as stage:
        tally = Conductor(stage, 2.0, print).play(schedule(1))
    assert (tally.wrong, tally.hangs, tally.unusable) == ([], [], [])
    assert tally.faults == FAULTS and tally.during_transfer >= FAULTS / 2
    assert tally.reads > FAULTS and tally.completed and tally.failed
