"""Daemons that stop, and start again."""

import signal

import pytest

import tensorway as tw
from rigs.commands import eventually
from rigs.faults import PAIR, SLOWLY, FaultyCluster, fails, unreadable, wait_until_copying, weights
from rigs.sets import WAIT, AttachedSet, waits_for
from tensorway.launch.daemon import Daemon


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with FaultyCluster(tmp_path_factory.mktemp("restarts"), PAIR, proxied=["serve"]) as cluster:
        yield cluster


@pytest.fixture
def twin(rig, tmp_path):
    """Starts another agent under the name `serve`."""
    started = []

    def start():
        arguments = [f"--coordinator={rig.coordinator}", f"--socket={rig.socket('serve')}2"]
        started.append(Daemon("twin", ["agent", "--name=serve", *arguments], tmp_path / "twin.log"))
        return started[-1]

    yield start
    for each in started:
        each.stop()


def test_a_restarted_coordinator_is_rebuilt_and_clients_keep_their_handles(rig):
    policy = rig.group("trainer", "policy", version=3, ranks=2)
    whole, spoiled = rig.group("serve", "whole", ranks=2, dim=1), rig.group("serve", "spoiled")
    whole.pull(policy)
    (pull,) = spoiled.start_pull(policy, hints=SLOWLY)
    wait_until_copying(pull, spoiled.arrays[0]["w"])
    rig.inject("kill", "agent")
    fails(pull, "coordinator")
    whole.check(3, weights(3))
    rig.undo_faults()

    sets = {each["name"]: (each["valid"], each["version"]) for each in rig.status()["sets"]}
    assert sets == {policy.name: (True, 3), whole.name: (True, 3), spoiled.name: (False, None)}
    unreadable(spoiled.handles[0])
    assert whole.pull(policy).bytes == 0
    policy.write(4, weights(4))
    for group in (whole, spoiled):
        group.pull(policy)
        group.check(4, weights(4))


def test_a_waiting_pull_outlives_a_quick_restart_of_the_coordinator(tmp_path):
    with FaultyCluster(tmp_path, PAIR, deadline=60) as rig:
        policy, rollout = rig.group("trainer", "policy"), rig.group("serve", "rollout", ranks=2)
        pulls = rollout.start_pull(policy, version=1)
        waits_for(pulls[0], "has not written version 1")
        rig.inject("kill", "agent")
        policy.write(1, weights(1))
        rig.undo_faults()
        assert [pull.wait(WAIT).version for pull in pulls] == [1, 1]
        rollout.check(1, weights(1))


def test_a_pull_that_was_held_while_cut_off_does_not_wait_for_ever_for_its_partner(rig):
    policy, rollout = rig.group("trainer", "policy", 1), rig.group("serve", "rollout", ranks=2)
    rig.inject("cut", "agent", "serve")
    eventually(lambda: "serve" not in rig.ready_nodes())
    pull = rollout.handles[0].pull(policy.name)
    rig.undo_faults()
    fails(pull, "coordinator")
    rollout.pull(policy)
    rollout.check(1, weights(1))


def test_a_restarted_agent_onboards_with_its_new_registers(rig, tmp_path):
    policy, before = rig.group("trainer", "policy", version=1), rig.group("serve", "rollout")
    before.pull(policy)
    rig.process("serve").kill()
    (changed := tmp_path / "changed.yaml").write_text("registers: {count: 2, size: 64KiB}" + PAIR)
    rig.restart("serve", cluster_file=changed)
    serve = next(node for node in rig.status()["nodes"] if node["name"] == "serve")
    assert (serve["state"], serve["devices"][0]["registers"]) == ("ready", [65536, 65536])
    with pytest.raises(tw.TensorwayError, match="the agent of node serve has gone"):
        before.pull(policy)
    after = AttachedSet(rig.client("serve"), before.name, weights(0))
    after.pull(policy)
    after.check(1, weights(1))


def test_a_second_live_agent_is_refused_and_the_first_goes_on(rig, twin):
    policy, rollout = rig.group("trainer", "policy"), rig.group("serve", "rollout")
    (pull,) = rollout.start_pull(policy, version=1)
    with pytest.raises(tw.InputError, match="an agent named 'serve' is already running"):
        twin().wait_ready(WAIT)
    policy.write(1, weights(1))
    pull.wait(WAIT)
    rollout.check(1, weights(1))


def test_an_old_incarnation_that_wakes_changes_nothing(rig, twin):
    policy, old = rig.group("trainer", "policy", version=1), rig.group("serve", "rollout")
    old.pull(policy)
    rig.inject("freeze", "agent", "serve")
    successor = twin()
    with tw.connect(successor.wait_ready(WAIT)) as client:
        new = AttachedSet(client, old.name, weights(0))
        rig.undo_faults()
        assert eventually(lambda: rig.process("serve").returncode) == 2
        assert [each["valid"] for each in rig.status()["sets"] if each["name"] == old.name] == [0]
        new.pull(policy)
        new.check(1, weights(1))
    successor.stop()
    rig.restart("serve")


@pytest.mark.parametrize("node", [None, "trainer"])
def test_sigterm_lets_a_running_copy_end_and_then_exits(tmp_path, node):
    with FaultyCluster(tmp_path, PAIR, deadline=WAIT) as rig:
        policy, rollout = rig.group("trainer", "policy", version=1), rig.group("serve", "rollout")
        (pull,) = rollout.start_pull(policy, hints=SLOWLY)
        wait_until_copying(pull, rollout.arrays[0]["w"])
        rig.process(node).send_signal(signal.SIGTERM)
        pull.wait(WAIT)
        rollout.check(1, weights(1))
        eventually(lambda: rig.process(node).returncode is not None)
        assert rig.process(node).returncode == 0
