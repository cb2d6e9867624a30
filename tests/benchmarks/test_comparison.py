"""The comparison rejects a peer that moves wrong bytes, and shows a peer that cannot run."""

from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import compare
from benchmarks.peers.cases import PagesCase, WeightsCase
from benchmarks.peers.ranks import CannotRunError, Scenario, best_times
from benchmarks.support.compare_chart import LIMIT, OURS, draw


@pytest.fixture(params=["weights", "pages"])
def case(request, tmp_path):
    if request.param == "pages":
        return PagesCase(2, 4, cached=3, moved=2)
    values = np.arange(1, 61, dtype=np.uint16)
    return WeightsCase.of({"w": values[:48].reshape(8, 6), "b": values[48:]}, tmp_path / "w", 4, 2)


class InProcess:
    setups = ("packed",)

    def __init__(self, case, flipped_bits):
        self.case, self.flipped_bits = case, flipped_bits
        self.memory = [case.allocate(rank) for rank in case.ranks]

    def clear(self):
        for memory in self.memory[self.case.sources :]:
            memory[...] = 0

    def run(self, setup, iteration):
        for source in range(self.case.sources):
            for peer in self.case.peers(source):
                flat = np.empty(self.case.pair_size(source, peer), np.uint16)
                self.case.packer(source, self.memory[source], peer, flat)(iteration)
                flat[-1] ^= self.flipped_bits
                self.case.packer(peer, self.memory[peer], source, flat)(iteration)

    def is_correct(self, iteration):
        ranks = self.case.ranks[self.case.sources :]
        return all(self.case.is_correct(rank, self.memory[rank], iteration) for rank in ranks)


def test_one_wrong_bit_disqualifies(case):
    assert list(best_times(InProcess(case, flipped_bits=0), link_bound=False)) == ["packed"]
    with pytest.raises(CannotRunError, match="wrong bytes"):
        best_times(InProcess(case, flipped_bits=1), link_bound=False)


def test_a_peer_that_cannot_run_is_shown(capsys):
    def missing():
        raise ImportError("No module named 'nixl_cu12'")

    runners = {name: lambda: {"slow": 4.0, "fast": 3.0} for name in compare.PEERS}
    runners |= {LIMIT: lambda: {"memcpy": 1.0}, OURS: lambda: {"defaults": 2.0}, "NIXL": missing}
    panel = compare.time_all(Scenario("A <case>: bytes", None, []), runners, only=None)
    compare.print_table([panel])
    assert "No module named 'nixl_cu12'" in capsys.readouterr().out
    texts = [each.text for each in ElementTree.fromstring(draw([panel])).iter()]
    assert {"A <case>", "NIXL", "cannot run this case", "3,000 ms · 1.50x"} <= set(texts)
    assert [result.value for result in compare.versus_best_peer(panel)] == [1.5]
