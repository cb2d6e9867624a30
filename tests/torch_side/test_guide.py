import re
from pathlib import Path

GUIDE = Path(__file__).parents[2] / "docs" / "weight-sync.md"


def test_the_guide_runs(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    try:
        exec(compile("\n".join(blocks), GUIDE.name, "exec"), names)
    finally:
        if "cluster" in names:
            names["cluster"].close()
    assert names["version"] == 2
