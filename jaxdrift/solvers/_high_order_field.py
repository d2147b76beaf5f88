"""The extrapolated potential, and the estimate of its error."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._numerics.arrays import Point, Scalar, epsilon
from jaxdrift._numerics.linear import dot
from jaxdrift.losses._jumps import Staircase
from jaxdrift.solvers._grid_field import GridField, Level

# The grids have cells in these proportions. The first, the scout, serves only the error estimate.
LEVELS = np.array([1, 2, 3, 4])


def extrapolation(*powers: int) -> np.ndarray:
    """The shares of the finest levels that cancel errors in these powers of the spacing."""
    return np.linalg.inv([LEVELS[-1 - len(powers) :] ** -float(power) for power in (0, *powers)])[:, 0]


class HighOrderField(GridField):
    """`doubted` is the coarsest level again, from a loss raised by all that its averages may have missed.
    `blurred_away` is the share of the loss's relief that the finest level sees and the coarsest does not."""

    scout: Level | None
    doubted: Level | None
    weights_turn: Bool[Array, ""]
    blurred_away: Scalar
    truncation: Scalar
    peclet: Scalar
    time_steps: int = eqx.field(static=True)

    def error(self, point: Point, time: Scalar) -> Scalar:
        theta = jnp.maximum(1 - time, epsilon())
        # Two answers can agree by chance at one point, but seldom at its neighbours too.
        offsets = np.concatenate([np.zeros((1, len(point))), 4 * np.eye(len(point)), -4 * np.eye(len(point))])
        nearby = point + dot(offsets, self.levels[-1].grid.axes.T)
        levels = self.levels if self.scout is None else (self.scout, *self.levels)
        values = jnp.stack([jax.vmap(self.on_level, (None, 0, None))(level, nearby, theta) for level in levels])
        size = abs(values[-1]).max()

        error = self._grid_error(values, size, theta) + epsilon() * np.sqrt(self.time_steps) * size
        if self.doubted is not None:
            error += 3 * abs(self.on_level(self.doubted, point, theta) - values[-len(self.levels), 0])
        # The boundary's effect on a small potential is smaller in proportion, as both come from the same rare paths.
        spread = (self.loss_range[1] - self.loss_range[0]) / self.baseline.scale
        boundary = self.truncation * jnp.minimum(1, 0.01 + size / jnp.clip(spread, epsilon(), 1))
        error = error * self.baseline.scale + boundary + epsilon() * abs(self.baseline.restore(values[-1, 0]))
        return jnp.where(time >= 1, 0, error)

    def _grid_error(self, values: Float[Array, "levels nearby"], size: Scalar, theta: Scalar) -> Scalar:
        """The error of space and time steps. The constants are empirical, from random games with closed forms."""

        def without(*powers: int) -> Array:
            return dot(extrapolation(*powers), values[-1 - len(powers) :])

        best = without(2, 4)
        second_order, fourth_order = abs(values[-1] - best).max(), abs(without(2) - best).max()
        spacing, peclet = self.levels[-1].grid.spacing.max() / jnp.sqrt(theta), self.peclet

        # A kink of the norm leaves errors of order h³ that depend on where it falls, and so do not extrapolate.
        from_kinks = 0.06 * peclet**2 * spacing * size
        if not isinstance(self.game.loss, Staircase):
            from_kinks += 0.25 * (spacing + peclet) * second_order
        if self.scout is None:
            regular = 2 * fourth_order
        else:
            sixth_order = jnp.fmin(abs(without(2, 4, 6) - best).max(), fourth_order)
            regular = 4 * jnp.where(peclet > 0.25, fourth_order, sixth_order) + 0.05 * fourth_order
            from_kinks += regular
        from_jumps = 4e-4 * peclet * spacing * size if self.game.loss._flat_radius(1) is not None else 0
        # Nothing extrapolates once the coarsest level is past a Péclet number of 1.
        unresolved = jnp.where(peclet > 0.5, second_order + fourth_order, 0)
        # Nor does the error of a feature that is only a few cells wide, which is of first order.
        unresolved += 6 * self.blurred_away * second_order
        return regular + jnp.where(self.weights_turn, from_kinks, 0) + from_jumps + unresolved
