"""The extrapolated potential, and the estimate of its error."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._games.schedule import values_of
from jaxdrift._pde.field import GridField
from jaxdrift._validation.arrays import Point, Scalar, epsilon

# The grids have cells in these proportions. The first serves only the error estimate.
LEVELS = np.array([1, 2, 3, 4])


def extrapolation(*powers: int) -> np.ndarray:
    """The shares of the finest levels that cancel errors in these powers of the spacing."""
    return np.linalg.inv([LEVELS[-1 - len(powers) :] ** -float(power) for power in (0, *powers)])[:, 0]


class HighOrderField(GridField):
    """If it `is_perturbed`, the first level began from a loss raised by all that its averages may have missed.
    `unresolved_share` is the share of the loss's variation that the finest level sees and the coarsest does not."""

    is_perturbed: bool = eqx.field(static=True)
    has_extremum: Bool[Array, ""]
    unresolved_share: Scalar
    truncation: Scalar
    peclet: Scalar
    time_steps: int = eqx.field(static=True)

    def error(self, point: Point, time: Scalar) -> Scalar:
        theta = jnp.maximum(1 - time, epsilon())
        values = self.around(point, theta, 4)
        size = abs(values[-1]).max()

        error = self._grid_error(values[self.is_perturbed :], size, theta) + epsilon() * self.time_steps**0.5 * size
        if self.is_perturbed:
            error += 3 * abs(values[0, 0] - values[-len(self.shares), 0])
        # The boundary's effect on a small potential is smaller in proportion, as both come from the same rare paths.
        spread = (self.loss_range[1] - self.loss_range[0]) / self.baseline.scale
        boundary = self.truncation * jnp.minimum(1, 0.01 + size / jnp.clip(spread, epsilon(), 1))
        error = error * self.baseline.scale + boundary + epsilon() * abs(self.baseline.restore(values[-1, 0]))
        return jnp.where(time >= 1, 0, error if self.rounding is None else error + self.rounding.error)

    def _grid_error(self, values: Float[Array, "levels nearby"], size: Scalar, theta: Scalar) -> Scalar:
        """The error of space and time steps. The orders are derived, and the constants are fitted on the games of
        tests/random_games.py with the seeds below 10."""

        def without(*powers: int) -> np.ndarray:
            return np.pad(extrapolation(*powers), (len(values) - 1 - len(powers), 0))

        # How far each lower or higher order of extrapolation lies from the answer.
        others = [without(), without(2)] + ([without(2, 4, 6)] if len(values) == len(LEVELS) else [])
        weights = (np.array(others) - without(2, 4))[..., None]
        gaps = abs(jnp.where(weights != 0, weights * values[None], 0).sum(1)).max(1)
        second_order, fourth_order = gaps[0], gaps[1]
        spacing, peclet = self.grids.spacing[-1].max() / jnp.sqrt(theta), self.peclet

        # A kink of the norm leaves errors of order h³ that depend on where it falls, and so do not extrapolate.
        from_kinks = 0.06 * peclet**2 * spacing * size
        if not self.game._loss._is_staircase:
            from_kinks += 0.25 * (spacing + peclet) * second_order
        if len(values) < len(LEVELS):
            regular = 2 * fourth_order
        else:
            sixth_order = jnp.fmin(gaps[2], fourth_order)
            regular = 4 * jnp.where(peclet > 0.25, fourth_order, sixth_order) + 0.05 * fourth_order
            from_kinks += regular
        from_jumps = 4e-4 * peclet * spacing * size if self.game._loss._is_flat_far_away else 0
        # Nothing extrapolates once the coarsest level is past a Péclet number of 1.
        unresolved = jnp.where(peclet > 0.5, second_order + fourth_order, 0)
        # Nor does the error of a feature that is only a few cells wide, which is of first order.
        unresolved += 6 * self.unresolved_share * second_order
        # A step in which δ changes is off by the square of its length, in a way that depends on where the change falls.
        switches, longest_step = np.size(values_of(self.game.delta)) - 1, 4 / self.time_steps
        if switches:
            unresolved += 0.1 * switches**0.5 * peclet / spacing * longest_step**2 * size
        return regular + jnp.where(self.has_extremum, from_kinks, 0) + from_jumps + unresolved
