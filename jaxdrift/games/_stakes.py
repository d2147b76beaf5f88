"""All that a sheep may pay at a point, by which a solver tells how far out the paths that matter go."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrift._numerics.arrays import Point, Scalar
from jaxdrift.games._coefficients import Coefficient
from jaxdrift.losses._base import StructuredLoss


class Stakes(StructuredLoss):
    """How far the loss is from that at the `origin`, plus the most that the cost could come to in a time `horizon`."""

    loss: StructuredLoss
    cost: Coefficient
    origin: Point
    horizon: Scalar
    _may_hide_breaks: ClassVar[bool] = True

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        times = self.horizon * (np.arange(0.5, 8) / 8 if "t" in self.cost.traits.reads else np.array([0.5]))
        costs = abs(jax.vmap(self.cost._at, (None, 0))(point, times))
        change = abs(self.loss._at(point, slack) - self.loss._at(self.origin, slack))
        return change + self.horizon * jnp.where(jnp.isnan(costs), 0, costs).max()
