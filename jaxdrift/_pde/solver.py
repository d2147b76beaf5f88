"""What the solvers on grids share."""

import abc
import dataclasses
import math
from typing import ClassVar

import equinox as eqx

from jaxdrift._games.continuous import Game
from jaxdrift._pde.plan import GridPlan
from jaxdrift._schemes.interface import Request, Solver, check_size
from jaxdrift._validation.arrays import as_count, as_size
from jaxdrift._validation.status import GameError


class GridSolver(Solver):
    points: int | None = eqx.field(static=True)
    memory_limit: float = eqx.field(static=True)

    _solves: ClassVar = Game

    def _convert(self, points: int | None, memory_limit: float) -> None:
        self.points = None if points is None else as_count(points, "points", least=9)
        self.memory_limit = as_size(memory_limit, "memory_limit", infinite=True)

    @abc.abstractmethod
    def _fit(self, game: Game, request: Request) -> GridPlan: ...

    def _plan(self, game: Game, request: Request) -> GridPlan:
        if game.dimension > 3:
            raise GameError(
                f"{type(self).__name__} solves d = 1, 2 or 3, not d={game.dimension}; try game.discretize(rounds). "
                "A Ball or a Radial loss, with the 2-norm and isotropic noise, is solved in any dimension"
            )
        plan = self._fit(game, request)
        check_size(plan, "use fewer points or times")
        return plan

    def _pinned(self, plan: GridPlan) -> "GridSolver":
        return dataclasses.replace(self, points=2 * plan.half_cells + 1)

    def _refined(self, plan: GridPlan, factor: float) -> "GridSolver":
        return dataclasses.replace(self, points=8 * math.ceil(plan.half_cells * factor / 4) + 1)
