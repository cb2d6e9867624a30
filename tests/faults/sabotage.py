"""A coordinator imports this as it starts, to make its Executor fail or stall for certain sets."""

import time

from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.sets import Sets
from tensorway.coordinator.schedule.scheduler import Scheduler

BUSY_SECONDS = 3.0
_plan, _attach, _schedule = Planning.plan, Sets.attach, Scheduler.schedule
_armed = []


def plan(self, problem):
    name = problem.destinations[0].name
    if name.startswith("explodes-in-planning"):
        raise RuntimeError("sabotaged")
    until = time.monotonic() + BUSY_SECONDS
    while name.startswith("takes-long") and time.monotonic() < until:
        pass
    return _plan(self, problem)


def attach(self, node, message):
    if message.set.startswith("explodes-in-attaching"):
        raise RuntimeError("sabotaged")
    if message.set.startswith("explodes-in-scheduling"):
        _armed.append(RuntimeError("sabotaged"))
    _attach(self, node, message)


def schedule(self):
    if _armed:
        raise _armed.pop()
    _schedule(self)


Planning.plan, Sets.attach, Scheduler.schedule = plan, attach, schedule
