"""Opening the pickles of earlier releases, which name each class by the module that it was then in."""

import importlib
import sys
from types import ModuleType

from jaxdrift.games._coefficients import Coefficient

# For each of today's modules, those that held some of its classes.
_FORMERLY = {
    "_numerics.checks": "_validation.status",
    "_numerics.functions": "_validation.functions",
    "_studies.designing": "_design.designing",
    "_studies.playing": "_play.playing",
    "games._coefficients": "_games.schedule _games.stopping",
    "games._continuous": "_games.continuous",
    "games._discrete": "_games.discrete",
    "games._symmetric": "_games.symmetric",
    "losses._base": "losses._custom losses._sums",
    "solvers": """solvers._closed_form solvers._explicit solvers._high_order solvers._implicit solvers._recursion
        _closed_form.solver _pde.explicit _pde.high_order _pde.implicit
        _lattice.recursion _radial.solver _sampled.solver""",
}


class _Traits(tuple):
    """What release 705a32b kept of a traced `Coefficient`."""

    def __new__(cls, *fields: object) -> "_Traits":
        return super().__new__(cls, fields)


def _register(name: str, module: object) -> None:
    sys.modules[f"jaxdrift.{name}"] = module  # type: ignore[assignment]
    # Python imports the package of a module first.
    package = f"jaxdrift.{name.partition('.')[0]}"
    sys.modules.setdefault(package, ModuleType(package))


for _now, _before in _FORMERLY.items():
    for _name in _before.split():
        _register(_name, importlib.import_module(f"jaxdrift.{_now}"))
_coefficients = ModuleType("jaxdrift._games.coefficients")
vars(_coefficients).update(Coefficient=Coefficient, Traits=_Traits)
_register("_games.coefficients", _coefficients)
