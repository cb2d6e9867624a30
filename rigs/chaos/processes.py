"""Finds the processes that a fault is aimed at."""

import contextlib

import psutil


def workers_of(agent: int) -> list[psutil.Process]:
    workers = []
    for child in psutil.Process(agent).children():
        with contextlib.suppress(psutil.Error):
            if "tensorway.nodeagent.workers.main" in child.cmdline():
                workers.append(child)
    return workers
