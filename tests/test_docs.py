"""Runs the code in the README and the guides, and checks the links and paths that they name.

The code that needs Ray, torchrun or a shell runs in tests/deploy, and vLLM's in tests/engines.
"""

import copy
import re
import subprocess

import pytest

import tensorway as tw
from rigs.manual import PAGES, ROOT, blocks
from tensorway.formats.config.cluster import load_cluster


@pytest.mark.parametrize(
    "page",
    [
        "docs/weight-sync.md",
        "docs/deltas.md",
        "docs/kv-transfer.md",
        "docs/trainers.md",
        "docs/quantized.md",
    ],
)
def test_a_guide_runs(page, tmp_path, monkeypatch):
    code, names = "\n".join(blocks(page, "python")), {}
    assert "assert " in code
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(code, page, "exec"), names)
    finally:
        if "cluster" in names:
            names["cluster"].close()


def test_the_readmes_loop_serves_the_trained_weights(tmp_path, monkeypatch):
    import torch

    model, inputs, outputs = torch.nn.Linear(4, 2), torch.ones(4), []
    names = {
        "model": model,
        "engine": copy.deepcopy(model),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "loss_of": lambda module: module(inputs).sum(),
        "generate": lambda module: outputs.append(module(inputs)),
        "steps": 3,
        "rollouts": 1,
    }
    untrained = model(inputs)
    (tmp_path / "cluster.yaml").write_text("nodes: {only: {devices: [cpu:0]}}")
    with tw.LocalCluster(tmp_path / "cluster.yaml") as cluster:
        monkeypatch.setenv("TENSORWAY_AGENT", cluster.socket("only"))
        exec(blocks("README.md", "python")[0], names)
    assert names["version"] == 2
    assert torch.equal(outputs[0], model(inputs))
    assert not torch.equal(outputs[0], untrained)


def test_the_sample_cluster_file_loads(tmp_path):
    (tmp_path / "cluster.yaml").write_text(blocks("docs/files.md", "yaml")[0])
    assert "gateway" in load_cluster(tmp_path / "cluster.yaml").topology.by_name


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, path, anchor)
        for page in PAGES
        for path, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", without_code_blocks(page))
        )
    ]
    assert any(anchor for _, _, anchor in links)
    broken = []
    for page, path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_path_in_backticks_exists():
    """A page may leave out a path's first folders, as in `faults/test_chaos.py`."""
    listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    files = subprocess.check_output(listed, cwd=ROOT, text=True, timeout=60).splitlines()
    paths = [file.split("/") for file in files]
    known = {"/".join(p[i:j]) for p in paths for j in range(len(p) + 1) for i in range(j)}
    top_folders = tuple({f"{path[0]}/" for path in paths if len(path) > 1})
    named = [
        (page, path)
        for page in PAGES
        for path in re.findall(r"`([\w.][\w./-]*)(?:::[^`]*)?`", without_code_blocks(page))
        if path.startswith(top_folders) or re.search(r"\w\.(py|c|h|proto|md)$", path)
    ]
    assert named
    known.add("coordinator/transfers")  # This is a track in a trace.
    assert [
        f"{page.name}: {path}"
        for page, path in named
        if path.rstrip("/") not in known and not (ROOT / path).exists()
    ] == []


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/python-api.md").read_text()
    classes = (tw.Client, tw.TensorSet, tw.Transfer, tw.Selection)
    members = [name for cls in classes for name in vars(cls) if not name.startswith("_")]
    assert [
        name for name in (*tw.__all__, *members) if not re.search(rf"[`. ]{name}\b", page)
    ] == []
