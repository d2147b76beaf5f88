"""The solver for radial games."""

import dataclasses
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np

from jaxdrift._games.continuous import Game
from jaxdrift._games.noise import diffusions_of
from jaxdrift._games.schedule import values_of
from jaxdrift._pde.high_order import HighOrder
from jaxdrift._radial.either import EitherPlan
from jaxdrift._radial.plan import RadialPlan, is_isotropic, least_length
from jaxdrift._schemes.interface import DEFAULT_MEMORY_LIMIT, Plan, Request, Solver, check_size
from jaxdrift._validation.arrays import as_count, as_size, known
from jaxdrift._validation.status import GameError


class Radial(Solver):
    """A `Ball` or `Radial` loss with the 2-norm and isotropic noise, in any dimension; their default for d ≥ 2.

    It solves along one ray, on four grids, and extrapolates. `points` are those of the finest. The solution has an
    `error_estimate`. In d = 2 or 3, noise that turns out not to be isotropic goes to `HighOrder()`. In more dimensions
    it is refused, and derivatives in the noise keep it isotropic. `memory_limit` is in GB.
    """

    points: int | None = eqx.field(static=True)
    memory_limit: float = eqx.field(static=True)

    _solves: ClassVar = Game
    _best_order: ClassVar = 6.0
    _remedy: ClassVar = "declare any jumps in the loss"
    _estimates_error: ClassVar = True

    def __init__(self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT):
        self.points = None if points is None else as_count(points, "points", least=33)
        self.memory_limit = as_size(memory_limit, "memory_limit", infinite=True)

    def _applies(self, game: Any) -> bool:
        return super()._applies(game) and _is_radial(game)

    def _for_any_noise(self, game: Game) -> Solver:
        return HighOrder(memory_limit=self.memory_limit) if game.dimension <= 3 else self

    def _plan(self, game: Game, request: Request) -> Plan:
        if not _is_radial(game):
            raise GameError(
                "Radial solves a Ball or a Radial loss with the 2-norm and one diffusion; leave the solver out"
            )
        d, noise = game.dimension, game.diffusion if game.steps is None else game.steps
        # In many dimensions a typical δ is many deviations, which the cells must resolve.
        cells = self.points - 1 if self.points else least_length(d, request.region) * max(48, 4 * math.sqrt(d))
        perturbs = request.estimate and game._loss._along_ray._may_hide_breaks  # type: ignore[union-attr]
        switches = np.size(values_of(game.delta)) - 1
        plan: Plan = RadialPlan(request, d, 4 * math.ceil(cells / 8), switches, perturbs, self.memory_limit)
        if d in (2, 3) and isinstance(noise, jax.core.Tracer):
            plan = EitherPlan(plan, self._for_any_noise(game)._plan(game, request), self.memory_limit)  # type: ignore[arg-type]
        elif _is_known_anisotropic(game):
            plan = self._for_any_noise(game)._plan(game, request)
        check_size(plan, "use fewer points or times")
        return plan

    def _pinned(self, plan: Any) -> Solver:
        if not isinstance(plan, RadialPlan):
            return HighOrder(memory_limit=self.memory_limit)._pinned(plan)
        return dataclasses.replace(self, points=2 * plan.half_cells + 1)

    def _refined(self, plan: Any, factor: float) -> Solver:
        if not isinstance(plan, RadialPlan):
            return HighOrder(memory_limit=self.memory_limit)._refined(plan, factor)
        return dataclasses.replace(self, points=8 * math.ceil(plan.half_cells * factor / 4) + 1)


def is_default_for(game: Game) -> bool:
    return game.dimension > 1 and _is_radial(game) and not _is_known_anisotropic(game)


def _is_radial(game: Game) -> bool:
    return game._loss._along_ray is not None and game._norm._is_euclidean and not game._picks_variance


def _is_known_anisotropic(game: Game) -> bool:
    """In the dimensions that a full grid can solve."""
    if game.dimension not in (2, 3) or (noise := known(game.diffusion if game.steps is None else game.steps)) is None:
        return False
    with np.errstate(all="ignore"):
        return not is_isotropic(
            (noise if game.steps is None else diffusions_of(noise, None)).reshape(-1, game.dimension)
        )
