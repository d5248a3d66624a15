"""Check that imports inside the package point only downwards, and that no modules import each other in a circle."""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    {"__main__"},
    {"_cli"},
    {"_report"},
    {"__init__"},
    {"_certify", "_checks", "streams"},
    {"_fit"},
    {"_results"},
    {"predictives", "rates"},
    {"_updates"},
    {"_objective"},
    {"losses", "divergences"},
    {"_models", "datasets"},
    {"_data"},
    {"_engines", "bounds"},
    {"_validation", "_names"},
    {"_errors"},
]
"""A part may import from itself and from the lines below its own."""

DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}

METHODS_THAT_MAY_IMPORT_UPWARDS = {"plot", "report", "update"}
"""Conveniences on the results, which import the layer that does the work inside the call."""


def module_name(path: Path, package: Path) -> str:
    """The dotted name of a source file."""
    parts = path.relative_to(package.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def part_of(module: str) -> str:
    """The top-level part of the package in which a module lies."""
    return f"{module}.__init__".split(".")[1]


def imported_names(node: ast.AST) -> Iterator[str]:
    """The dotted name of everything that some code imports."""
    if isinstance(node, ast.FunctionDef) and node.name in METHODS_THAT_MAY_IMPORT_UPWARDS:
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported_names(child)


def import_graph(package: Path) -> dict[str, set[str]]:
    """For each module of the package, the others that it imports."""
    paths = {module_name(path, package): path for path in sorted(package.rglob("*.py"))}
    graph = {}
    for module, path in paths.items():
        names = imported_names(ast.parse(path.read_text(encoding="utf-8")))
        homes = {name if name in paths else name.rpartition(".")[0] for name in names}
        graph[module] = (homes & paths.keys()) - {module}
    return graph


def faults(graph: dict[str, set[str]]) -> Iterator[str]:
    """Each part that has no layer, each import that does not point downwards, and the first circle."""
    if unplaced := {part_of(module) for module in graph} - DEPTH.keys():
        yield from (f"{part} has no layer" for part in sorted(unplaced))
        return
    for module, imports in graph.items():
        for imported in sorted(imports):
            own, reached = part_of(module), part_of(imported)
            if reached != own and DEPTH[reached] <= DEPTH[own]:
                yield f"{module} imports {imported}, which is not below it"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"A circle of imports: {' <- '.join(error.args[1])}"


if __name__ == "__main__":
    messages = list(faults(import_graph(Path(__file__).parent.parent / "src" / "postbayes")))
    print("\n".join(messages) or "Imports follow the layers.")
    sys.exit(bool(messages))
