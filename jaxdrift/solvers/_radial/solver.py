"""The solver for radial games."""

import math

import jax
import numpy as np

from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, Batch
from jaxdrift._core.potential import Request
from jaxdrift._core.solver import EstimatingScheme
from jaxdrift._numerics.interpolation import stacked_levels
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._schedule import switches
from jaxdrift.solvers._grid.solver import GridSolver
from jaxdrift.solvers._radial.plan import RadialPlan, least_length, profile_of


class Radial(GridSolver, EstimatingScheme):
    """A `Ball` or `Radial` loss with the 2-norm and isotropic noise, in any dimension.

    It solves along one ray, on four grids, and extrapolates. `points` are those of the finest. The solution has an
    `error_estimate`. In d = 2 and 3, first derivatives in the noise include its anisotropy, and second ones in that are
    NaN. In more dimensions, derivatives in the noise keep it isotropic.

    It takes a running cost and stopping. A function for the cost, δ or the drift must be the same in every direction
    from the origin, which is checked, and derivatives keep it so. `memory_limit` is in GB.
    """

    def __init__(self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT):
        self._convert(points, memory_limit, least=33)

    def refusal(self, game: AbstractGame) -> str | None:
        if isinstance(game, Game) and (
            "diffusion" in game._functions or isinstance(game.drift, jax.Array | np.ndarray)
        ):
            term = "a diffusion that is a function" if "diffusion" in game._functions else "a constant drift"
            return f"Radial cannot take {term}; in d = 2 or 3 use solvers.HighOrder()"
        has_one_diffusion = isinstance(game, Game) and not game._picks_variance
        if game._loss._along_ray is not None and game._norm._is_euclidean and has_one_diffusion:
            return None
        return "Radial solves a Ball or a Radial loss with the 2-norm and one diffusion; leave the solver out"

    def _on_grids(self, game: Game, request: Request, batch: Batch) -> RadialPlan:
        d = game.dimension
        # In many dimensions a typical δ is many deviations, which the cells must resolve.
        cells = self.points - 1 if self.points else least_length(d, request.region) * max(48, 4 * math.sqrt(d))
        cells *= 3 if game._adversary_stops and not self.points else 1
        is_raised = request.estimate and profile_of(game)._may_hide_breaks
        return RadialPlan(
            request=request,
            dimension=d,
            levels=stacked_levels(with_raised=is_raised, with_coarser=request.estimate),
            half_cells=4 * math.ceil(cells / 8),
            target=None,
            memory_limit=self.memory_limit,
            switches=switches(game.delta),
            is_raised=is_raised,
            follows_anisotropy=batch.varies_noise and d in (2, 3),
        )
