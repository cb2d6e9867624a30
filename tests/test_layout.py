"""The rules of the repository's layout that import-linter cannot check."""

import ast
from collections import defaultdict

from rigs import sets
from rigs.manual import ROOT

PACKAGES = (
    "tensorway",
    "backends",
    "coordinator",
    "nodeagent",
    "planner",
    "protos",
    "benchmarks",
    "rigs",
)
MOST_MODULES = 14


def modules_by_folder():
    folders = defaultdict(list)
    for package in PACKAGES:
        files = list((ROOT / package).rglob("*.py"))
        assert files, package
        for file in files:
            if "_pb2" not in file.name:
                folders[file.parent.relative_to(ROOT)].append(file.name)
    return folders


def imports_of_tests():
    """Yields each file of the tests with each dotted name that it imports."""
    for file in (ROOT / "tests").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield file.relative_to(ROOT).as_posix(), prefix + alias.name


def test_every_folder_says_what_lives_there():
    files = [ROOT / folder / "__init__.py" for folder in modules_by_folder()]
    assert [
        file
        for file in files
        if not (file.exists() and ast.get_docstring(ast.parse(file.read_text())))
    ] == []


def test_no_folder_has_many_more_than_a_dozen_modules():
    counts = {
        str(folder): sum(not name.startswith("__") for name in names)
        for folder, names in modules_by_folder().items()
    }
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}


def test_no_test_imports_another_test_or_a_conftest():
    imports = list(imports_of_tests())
    assert ("tests/test_layout.py", "rigs.sets") in imports
    assert [
        (file, name)
        for file, name in imports
        if any(part == "conftest" or part.startswith("test_") for part in name.split("."))
    ] == []


def test_pytest_explains_failed_assertions_in_the_rigs():
    # pytest adds this name to every module whose assertions it rewrites.
    assert "@pytest_ar" in vars(sets)
