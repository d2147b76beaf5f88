import ast
from pathlib import Path

import jaxdrift

PACKAGE = Path(jaxdrift.__file__).parent

# Each imports only from those after it.
LAYERS = """
_cli plot boosting __init__ _renamed _checking _sweeps _storage _play _design _tuning _solving solvers _radial _pde
_lattice _closed_form _schemes _games losses steps norms _native _calculus _display _validation _interrupts
"""


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_run_one_way():
    rank = {name: index for index, name in enumerate(["__main__", *LAYERS.split()])}
    for file in PACKAGE.rglob("*.py"):
        own = rank[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for first, second, *_ in ([*parts, "__init__"] for parts in imported_parts(file)):
            assert first != "jaxdrift" or rank.get(second, rank["__init__"]) >= own, f"{file} imports {second}"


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
