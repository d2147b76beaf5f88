"""A least variance of 0, on a line.

The adversary can then leave a sheep at rest, where it gets the least loss within the drift that is still to come. The
potential meets that in sharp kinks, which an upwind step would smear by √h. So it is enforced as an obstacle.
"""

import jax
import jax.numpy as jnp

from jaxdrift._games.continuous import Game
from jaxdrift._games.schedule import drift_to_go
from jaxdrift._native.chain import Chain
from jaxdrift._pde.averaging import in_coordinates_of
from jaxdrift._pde.grid import Grid
from jaxdrift._pde.obstacle import eroded, stops_on
from jaxdrift._pde.stencil import Stencil
from jaxdrift._pde.terms import chain_on
from jaxdrift._schemes.baseline import Baseline
from jaxdrift._schemes.timetable import Timetable, period_bounds
from jaxdrift._validation.arrays import Scalar


def at_rest(
    game: Game, grids: Grid, times: Timetable, baseline: Baseline, too_low: Scalar, stencils: Stencil
) -> Chain[Stencil]:
    """`too_low` is below every loss."""
    loss, grids = in_coordinates_of(game, game._loss, grids)
    bounds, (odd, even) = period_bounds(times), game._norm._on_line(jnp.ones(()))

    def rule(grid: Grid, stencil: Stencil, theta: Scalar) -> Chain[Stencil]:
        stops = stops_on(
            eroded(loss, drift_to_go(game._scheduled_delta, theta) * jnp.stack([odd - even, odd + even])), grid
        )
        # The variance may have been changed since the game was built.
        losses, at_edge = (jnp.where(game._diffusions.min() == 0, each, too_low) for each in stops[:2])
        return chain_on(grid, stencil, stops._replace(losses=losses, at_edge=at_edge).stages(baseline))

    return jax.vmap(jax.vmap(rule, (None, 0, 0)))(grids, stencils, (bounds[:, 1:] + bounds[:, :-1]) / 2)
