"""Check that imports inside the package point only downwards."""

import ast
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
    {"predictives"},
    {"_updates"},
    {"rates"},
    {"_objective"},
    {"losses", "divergences"},
    {"_models"},
    {"datasets"},
    {"_data"},
    {"_engines", "bounds"},
    {"_validation"},
    {"_errors", "_names"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}

METHODS_THAT_MAY_IMPORT_UPWARDS = {"plot", "report", "update"}
"""Conveniences on the results, which import the layer that does the work inside the call."""


def imports(node: ast.AST) -> Iterator[tuple[int, str]]:
    """The line of each import from the package, and the top-level part that it reaches."""
    if isinstance(node, ast.FunctionDef) and node.name in METHODS_THAT_MAY_IMPORT_UPWARDS:
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        base = (
            "" if isinstance(node, ast.Import) else f"{'postbayes.relative' if node.level else node.module}."
        )
        for alias in node.names:
            package, *parts = f"{base}{alias.name}".split(".")
            if package == "postbayes":
                yield node.lineno, parts[0] if parts and parts[0] in DEPTH else "__init__"
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def faults(package: Path) -> Iterator[str]:
    """Each import that points upwards, and each part that has no layer."""
    for path in sorted(package.rglob("*.py")):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        if own not in DEPTH:
            yield f"{path}: {own} has no layer"
            continue
        for line, reached in imports(ast.parse(path.read_text(encoding="utf-8"))):
            if DEPTH[reached] < DEPTH[own]:
                yield f"{path}:{line}: {own} imports {reached}, which is above it"


if __name__ == "__main__":
    found = list(faults(Path(__file__).parent.parent / "src" / "postbayes"))
    print("\n".join(found) or "Imports follow the layers.")
    sys.exit(bool(found))
