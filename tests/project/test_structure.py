"""Rules for the package's layout that `lint-imports` does not check."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import lightning_dp

ROOT = Path(lightning_dp.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in ROOT.rglob("*.py")
}


def imports_of(tree):
    """Also those inside functions and under `TYPE_CHECKING`."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in TREES else node.module


def classes():
    return [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_there_are_no_import_cycles():
    graph = {name: set(imports_of(tree)) for name, tree in TREES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= TREES.keys()


def test_no_class_name_is_defined_twice():
    counts = Counter(node.name.lstrip("_") for node in classes())
    assert [name for name, count in counts.items() if count > 1] == []
