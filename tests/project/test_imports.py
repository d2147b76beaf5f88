import ast
import graphlib
import re
from pathlib import Path

import jaxdrift

PACKAGE = Path(jaxdrift.__file__).parent

# Each imports only from those after it.
LAYERS = """
_cli plot boosting __init__ training _sweep _studies solvers _core games losses steps norms _native _numerics
"""


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def file_of(parts):
    """The file that defines a dotted name."""
    path = PACKAGE.parent.joinpath(*parts)
    return next(filter(Path.exists, [path.with_suffix(".py"), path / "__init__.py"]), None) or file_of(parts[:-1])


def needs():
    """The files of ours that each file imports or includes, at its top or anywhere else."""
    python = {
        file: {file_of(parts) for parts in imported_parts(file) if parts[0] == "jaxdrift"}
        for file in PACKAGE.rglob("*.py")
    }
    return python | {
        file: {
            (file.parent / name).resolve() for name in re.findall(r'#include "(?!xla)(.*)"', file.read_text("utf-8"))
        }
        for file in [*PACKAGE.glob("_native/*.h"), *PACKAGE.glob("_native/*/*")]
        if file.suffix in (".h", ".cpp", ".cu")
    }


def test_imports_and_includes_run_one_way():
    layers, graph = ["__main__", *LAYERS.split()], needs()

    def rank(file):
        return layers.index(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))

    assert graph[PACKAGE / "_native/kernels/cpu.cpp"]
    assert [(file, other) for file, others in graph.items() for other in others if rank(other) < rank(file)] == []
    graphlib.TopologicalSorter(graph).prepare()


def test_nothing_private_is_imported_from_other_libraries():
    for file in PACKAGE.rglob("*.py"):
        for first, *rest in imported_parts(file):
            assert first == "jaxdrift" or not any(part.startswith("_") or part == "internal" for part in rest), file


def test_importing_changes_no_setting_and_a_missing_extra_is_named(python):
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxdrift
assert before == jax.config.values
assert not {"matplotlib", "sklearn", "xarray", "typer"} & sys.modules.keys()
sys.modules.update(matplotlib=None, sklearn=None)
for name in ("plot", "boosting"):
    try:
        __import__(f"jaxdrift.{name}")
    except ImportError as error:
        print(error)
"""
    plot, boosting = python(code, JAX_ENABLE_X64="0").splitlines()
    assert "jaxdrift[plot]" in plot
    assert "jaxdrift[boosting]" in boosting
