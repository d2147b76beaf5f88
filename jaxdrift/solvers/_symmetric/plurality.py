"""The limit of many classes with the edge norm and the plurality loss, in closed form."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

from jaxdrift._core.plan import Plan
from jaxdrift._core.potential import Request
from jaxdrift._numerics.arrays import Point, Scalar, show
from jaxdrift._numerics.checks import Check
from jaxdrift.games._symmetric import Multiclass
from jaxdrift.solvers._symmetric.limit_potential import LimitField


class PluralityField(LimitField):
    """With the edge norm the drift is constant, so the scores are independent and normal."""

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        leads = (point[0] - point[1:] + self.game.delta * theta) * jnp.sqrt(len(point) / theta)
        # The sheep that lose from a long lead have an own score of about minus half of it.
        centre = jax.lax.stop_gradient(-jnp.clip(leads.min(), 0, 80) / 2)
        own = centre + np.linspace(-10, 10, 201)
        losing = -jnp.expm1(log_ndtr(own[:, None] + leads[None]).sum(1))
        return (losing * jnp.exp(-own * own / 2)).sum() * (0.1 / np.sqrt(2 * np.pi))

    def region_check(self, point: Point) -> Check:
        return Check(jnp.isfinite(point).all(), lambda: f"the scores must be finite, but are {show(point)}")


@dataclasses.dataclass(frozen=True)
class PluralityPlan(Plan[Multiclass, None]):
    request: Request

    def survey(self, game: Multiclass) -> None:
        return None

    def updates(self, game: Multiclass) -> float:
        return 1e4 * game.classes

    def run(self, game: Multiclass, survey: None) -> PluralityField:
        return PluralityField(game, self.request, 0, math.sqrt(2 / game.classes))
