"""Pickles name the module of each class, so the modules that held a public class in a release still resolve."""

import importlib
import sys

_MOVED = {
    "_numerics": "_validation",
    "_numerics.checks": "_validation.status",
    "_studies": "_design",
    "_studies.designing": "_design.designing",
    "_studies.playing": "_play.playing",
    "solvers._closed_form": "_closed_form.solver",
    "solvers._explicit": "_pde.explicit",
    "solvers._high_order": "_pde.high_order",
    "solvers._implicit": "_pde.implicit",
    "solvers._recursion": "_lattice.recursion",
}

sys.modules.update({f"jaxdrift.{old}": importlib.import_module(f"jaxdrift.{new}") for old, new in _MOVED.items()})
