"""Solvers. Each works with no arguments, and all of its settings are static."""

from jaxdrift._core.solver import Solver
from jaxdrift.solvers._auto import Auto
from jaxdrift.solvers._formulas import ClosedForm
from jaxdrift.solvers._lattice.recursion import Recursion
from jaxdrift.solvers._on_grids import ExplicitUpwind, HighOrder, ImplicitUpwind, Radial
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
