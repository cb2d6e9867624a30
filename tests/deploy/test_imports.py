import subprocess
import sys

import pytest

import tensorway as tw

CLIENT = """
import sys
import tensorway as tw

with tw.connect(sys.argv[1]) as client:
    with client.attach("light", {"w": client.empty(4, "float32")}).write(version=1):
        print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_a_client_loads_no_heavy_library(relay_cluster):
    command = [sys.executable, "-c", CLIENT, relay_cluster.socket("trainer")]
    loaded = set(subprocess.check_output(command, text=True, timeout=60).split())
    assert "numpy" in loaded
    assert not loaded & {"cuda", "cupy", "grpc", "highspy", "ray", "torch"}


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("RayCluster", "ray", "ray"), ("TorchrunCluster", "torch.distributed", "torch")],
)
def test_a_missing_extra_is_named(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(tw.InputError, match=rf"tensorway\[{extra}\]"):
        getattr(tw, name)()
