"""Solvers. Each works with no arguments, and all of its settings are static."""

from jaxdrift.solvers._closed_form import ClosedForm
from jaxdrift.solvers._explicit import ExplicitUpwind
from jaxdrift.solvers._high_order import HighOrder
from jaxdrift.solvers._implicit import ImplicitUpwind
from jaxdrift.solvers._recursion import Recursion

__all__ = ["ClosedForm", "ExplicitUpwind", "HighOrder", "ImplicitUpwind", "Recursion"]
