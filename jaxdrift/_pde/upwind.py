"""What the two monotone schemes share."""

from typing import ClassVar

from jaxdrift._pde.grid import Domain
from jaxdrift._pde.high_order import HighOrder
from jaxdrift._pde.solver import GridSolver
from jaxdrift._schemes.interface import Request


class UpwindSolver(GridSolver):
    _best_order: ClassVar = 1.0
    _remedy: ClassVar = "use solvers.HighOrder()"

    def _judge(self) -> HighOrder:
        return HighOrder(memory_limit=self.memory_limit)


def monotone_domain(request: Request) -> Domain:
    """Always wider than the drift, which bounds the upwind viscosity, and so the stable time step."""
    return Domain(request.region, deviations=5.0, flat=False)
