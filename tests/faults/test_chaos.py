import itertools

import pytest

from rigs import netns
from rigs.chaos.cluster import chaos_cluster
from rigs.chaos.rounds import RoundRunner
from rigs.chaos.seeded_faults import KINDS, faults

FAULTS = 20


def sequence(seed):
    return list(itertools.islice(faults(seed), FAULTS))


def test_a_seed_stands_for_one_sequence_with_every_kind_of_fault():
    assert sequence(1) == sequence(1) != sequence(2)
    assert {(fault.act, fault.part) for fault in sequence(1)} == set(KINDS)


def test_twenty_faults_give_no_wrong_read_and_no_hang(tmp_path):
    if reason := netns.unavailable():
        pytest.skip(reason)
    with chaos_cluster(tmp_path, deadline=2.0) as cluster:
        totals = RoundRunner(cluster, 2.0, print).run(sequence(1))
    assert (totals.wrong, totals.hangs, totals.unusable) == ([], [], [])
    assert totals.faults == FAULTS and totals.during_transfer >= FAULTS / 2
    assert totals.reads > FAULTS and totals.completed and totals.failed and totals.deltas
