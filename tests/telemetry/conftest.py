import logging
import os

import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("TENSORWAY_SAMPLE", "TENSORWAY_LOG", "TENSORWAY_CONNECTION_LOG")):
            monkeypatch.delenv(name)
    # Another test may have set up a daemon's logging in this process.
    monkeypatch.setattr(logging.getLogger("tensorway"), "propagate", True)
