"""Solvers. Each works with no arguments, and all of its settings are static."""

from jaxdrift._core.solver import Solver
from jaxdrift.solvers._auto import Auto
from jaxdrift.solvers._formulas import ClosedForm
from jaxdrift.solvers._grid.explicit import ExplicitUpwind
from jaxdrift.solvers._grid.high_order import HighOrder
from jaxdrift.solvers._grid.implicit import ImplicitUpwind
from jaxdrift.solvers._lattice.recursion import Recursion
from jaxdrift.solvers._radial.solver import Radial
from jaxdrift.solvers._sampled.solver import Sampled

__all__ = [
    "Auto",
    "ClosedForm",
    "ExplicitUpwind",
    "HighOrder",
    "ImplicitUpwind",
    "Radial",
    "Recursion",
    "Sampled",
    "Solver",
]
