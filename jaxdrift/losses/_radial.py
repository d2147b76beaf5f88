"""A loss of the distance from the origin."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Matrix, Point, Scalar
from jaxdrift._numerics.kinks import root
from jaxdrift._numerics.modules import changed, unchecked
from jaxdrift._numerics.tables import short_sum
from jaxdrift.losses._base import Loss, LossLike, takes_time
from jaxdrift.losses._lowering import as_payoff, checked_loss
from jaxdrift.losses._payoff import Facts, Payoff, StructuredLoss
from jaxdrift.losses._regions import across_sphere


class Radial(StructuredLoss):
    """`profile(‖s‖₂)` in any dimension, for a loss `profile` in one dimension."""

    profile: Loss

    def __init__(self, profile: LossLike):
        self.profile = checked_loss(profile, 1)
        if takes_time(self.profile):
            raise ValueError("a Radial loss cannot take a profile of the time; write the loss as a function of (s, t)")

    _dimension: ClassVar[None] = None

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return self._lowered(len(point))._at(point, slack)

    def _lowered(self, dimension: int) -> StructuredLoss:
        return unchecked(_OfRadius, profile=as_payoff(self.profile, 1), is_on_ray=False)


class _OfRadius(StructuredLoss):
    """A `Radial` loss as solvers see it. On the ray, its breakpoints account for all that the profile's do."""

    profile: Payoff
    is_on_ray: bool = eqx.field(static=True)

    @property
    def _facts(self) -> Facts:  # type: ignore[override]
        inner = self.profile.facts
        # On a grid in two or three dimensions, the profile's breakpoints are spheres that nothing follows.
        return Facts(
            is_staircase=inner.is_staircase,
            is_flat_far_away=inner.is_flat_far_away,
            has_straight_tails=inner.is_flat_far_away,
            may_hide_breaks=inner.may_hide_breaks or not (inner.is_staircase or self.is_on_ray),
        )

    def _tail_radius(self, dimension: int) -> Scalar:
        return self.profile.tail_radius(1)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        positions = self.profile.breakpoints()
        # The profile is never asked below 0, so a break there must not land on one above.
        positions = jnp.where(positions > 0, positions, 0)
        return jnp.concatenate([-positions, jnp.zeros(1), positions])

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return self.profile.at(root(short_sum(point * point))[None], slack)

    def _blurred_at(self, point: Point, spread: Matrix) -> Scalar:
        distance, width = across_sphere(point, spread)
        return self.profile.blurred(distance[None, None], width[None, None])[0]

    def _along_ray(self) -> StructuredLoss:
        return changed(self, is_on_ray=True)
