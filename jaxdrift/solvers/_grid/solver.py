"""What the solvers on grids share."""

import abc
import dataclasses
import math
from typing import Self

import equinox as eqx

from jaxdrift._core.plan import Batch, Plan
from jaxdrift._core.potential import Request
from jaxdrift._core.solver import Scheme
from jaxdrift._numerics.checks import as_count, as_size
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.solvers._grid.sizes import StackPlan


class GridSolver(Scheme):
    points: int | None = eqx.field(static=True)
    memory_limit: float = eqx.field(static=True)

    def _convert(self, points: int | None, memory_limit: float, least: int = 9) -> None:
        self.points = None if points is None else as_count(points, "points", least=least)
        self.memory_limit = as_size(memory_limit, "memory_limit", infinite=True)

    def refusal(self, game: AbstractGame) -> str | None:
        if game.dimension <= 3:
            return None
        is_list = isinstance(game, Game) and game.steps is None and game._picks_variance
        remedy = "give one diffusion" if is_list else "try game.discretize(rounds), with few rounds"
        if isinstance(game, Game) and (game.drift is not None or "diffusion" in game._functions):
            remedy = "give a constant diffusion, and no drift but a function that points along s"
        return (
            f"{type(self).__name__} solves d = 1, 2 or 3, not d={game.dimension}; {remedy}. A Ball or a Radial loss, "
            "with the 2-norm and one isotropic diffusion, is solved in any dimension. solvers.Sampled() simulates "
            "other games with one diffusion, up to d=100"
        )

    def refined(self, game: AbstractGame, factor: float) -> Self:
        points = self.points or self._pinned(self._plan(game, Request())).points or 0
        return dataclasses.replace(self, points=8 * math.ceil(points // 2 * factor / 4) + 1)

    @abc.abstractmethod
    def _on_grids(self, game: Game, request: Request, batch: Batch) -> StackPlan: ...

    def _fit(self, game: AbstractGame, request: Request, batch: Batch) -> Plan:
        assert isinstance(game, Game)
        plan = self._on_grids(game, request, batch)
        plan.check_size(game, "use fewer points or times")
        return plan

    def _pinned(self, plan: Plan) -> Self:
        assert isinstance(plan, StackPlan)
        return dataclasses.replace(self, points=2 * plan.half_cells + 1)
