"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["config/baton_config"],
    ["wire/baton_wire", "kernels/baton_kernels"],
    ["engine/baton_engine"],
    ["services/worker/baton_worker"],
    ["services/gateway/baton_gateway", "services/prefill/baton_prefill", "services/decode/baton_decode"],
    ["baton"],
]
LAYER_OF = {Path(package).name: at for at, packages in enumerate(LAYERS) for package in packages}
MODULES = {
    ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for packages in LAYERS
    for folder in map(ROOT.joinpath, packages)
    for path in folder.rglob("*.py")
}


def imports(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module


def test_no_modules_import_each_other_and_no_package_imports_one_above_or_beside_it():
    needs = {name: set(imports(path)) & MODULES.keys() for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(MODULES)
    packages = {(name.split(".")[0], other.split(".")[0]) for name in needs for other in needs[name]}
    assert [pair for pair in packages if len(set(pair)) > 1 and LAYER_OF[pair[0]] <= LAYER_OF[pair[1]]] == []
