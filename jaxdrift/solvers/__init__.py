"""Solvers. Each works with no arguments, and all of its settings are static."""

from jaxdrift._closed_form.solver import ClosedForm
from jaxdrift._lattice.recursion import Recursion
from jaxdrift._pde.explicit import ExplicitUpwind
from jaxdrift._pde.high_order import HighOrder
from jaxdrift._pde.implicit import ImplicitUpwind
from jaxdrift._radial.solver import Radial
from jaxdrift._sampled.solver import Sampled
from jaxdrift._schemes.solver import Solver
from jaxdrift.solvers._auto import Auto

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
