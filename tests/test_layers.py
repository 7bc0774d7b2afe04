"""Each folder of the package imports only those below it. docs/architecture.md draws the same order."""

import ast
import graphlib

from tests.running import ROOT

LAYERS = [
    *(
        "config",
        "migrations",
        "data",
        "engine",
        "costs",
        "runs",
        "models",
        "train",
        "grading",
        "evaluation",
        "features",
    ),
    *("exporting", "cloud", "serving", "sweeps", "pipelines", "campaign", "stages", "api", "public", "cli"),
]
"""The lowest first."""


def imports_by_module():
    """All imports count, those inside functions and those for type checkers too."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for root in (ROOT / "training", ROOT / "kernels")
        for path in root.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                inner = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name] |= {each if each in paths else node.module for each in inner}
    del graph["staticfire"]  # which imports nothing until a name is used
    return graph


def importers(package):
    graph = imports_by_module()
    return {name for name, used in graph.items() if any(f"{each}.".startswith(f"{package}.") for each in used)}


def test_a_folder_imports_only_those_below_it():
    def height(module):
        return LAYERS.index(module.split(".")[1]) if module.startswith("staticfire.") else -1

    graph = imports_by_module()
    assert not [(name, used) for name in graph for used in graph[name] if height(used) > height(name)]


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter(imports_by_module()).static_order())  # raises, and names the circle
    assert order.index("staticfire.train.loop") < order.index("staticfire.train.training")


def test_only_the_adapters_import_modal_and_nothing_imports_the_checkouts_scripts_or_trl():
    assert {name.split(".")[-1] for name in importers("modal")} == {"modal_backend", "on_modal"}
    assert not importers("modal_app") | importers("local_runner") | importers("trl")
    assert not any(name.startswith("staticfire_kernels") for name in importers("staticfire"))
