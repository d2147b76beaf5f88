"""Opening the pickles of earlier releases, which name each class by the module that it was then in."""

import importlib
import sys
from types import ModuleType

# For each of today's modules, those that held its classes.
_FORMERLY = {
    "_numerics.checks": "_validation.status",
    "_numerics.functions": "_validation.functions",
    "_studies.designing": "_design.designing",
    "_studies.playing": "_play.playing",
    "games._coefficients": "_games.coefficients",
    "games._continuous": "_games.continuous",
    "games._discrete": "_games.discrete",
    "games._schedule": "_games.schedule",
    "games._stopping": "_games.stopping",
    "games._symmetric": "_games.symmetric",
    "solvers._formulas": "solvers._closed_form _closed_form.solver",
    "solvers._grid.explicit": "solvers._explicit _pde.explicit",
    "solvers._grid.high_order": "solvers._high_order _pde.high_order",
    "solvers._grid.implicit": "solvers._implicit _pde.implicit",
    "solvers._lattice.recursion": "solvers._recursion _lattice.recursion",
    "solvers._radial.solver": "_radial.solver",
    "solvers._sampled.solver": "_sampled.solver",
}

for _now, _before in _FORMERLY.items():
    for _name in _before.split():
        sys.modules[f"jaxdrift.{_name}"] = importlib.import_module(f"jaxdrift.{_now}")
        # Python imports the package of a module first.
        _package = f"jaxdrift.{_name.partition('.')[0]}"
        sys.modules.setdefault(_package, ModuleType(_package))
