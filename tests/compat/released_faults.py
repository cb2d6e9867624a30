"""`make check-compat`: the model-based test finds the known faults of release 0.1.0.

This shows that the test can fail. The daemons and the client are all the release's.
"""

import json
import os
import subprocess
from pathlib import Path

from rigs import released
from rigs.manual import ROOT

# For each seed, the strand that fails and how.
FOUND = {
    4: ("weights", "wrong success"),  # tensors that differ are copied into a tie
    6: ("weights", "wrong read"),  # values from a rounded, changed replica pass for the trainer's
    9: ("weights", "after did not run"),
    12: ("weights", "changed inside read"),  # with snapshots, `write` does not wait for `read`
    2472: ("pages", "wrong page"),  # a copy from a cache that has gone reads the next one
}
PROGRAM = """
import json, random, sys, collections, tensorway
from rigs.model.runner import LENGTH, STRANDS, model_runner
from rigs.model.strand import Waits

found = {}
# The long pause lets each fault show even on a busy machine.
with model_runner(Waits(pause=0.3)) as runner:
    for seed, (strand, _) in json.loads(sys.argv[1]).items():
        operations = STRANDS[strand].draw(random.Random(int(seed)), LENGTH)
        failure = runner.play(strand, int(seed), operations, collections.Counter())
        found[seed] = failure and [strand, failure.finding.kind]
print(json.dumps([tensorway.__file__, found]))
"""


def test_the_model_finds_the_faults_of_the_release(tmp_path):
    # The folder offers the rigs, and not today's Tensorway.
    (tmp_path / "rigs").symlink_to(ROOT / "rigs")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [released.python(), "-c", PROGRAM, json.dumps(FOUND)]
    output = subprocess.check_output(command, cwd=tmp_path, env=env, timeout=300)
    package, found = json.loads(output)
    assert Path(package).resolve().is_relative_to(released.HOME.resolve())
    assert found == json.loads(json.dumps(FOUND))
