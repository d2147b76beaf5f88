"""A loss of the distance from the origin."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Matrix, Point, Scalar
from jaxdrift._numerics.kinks import root
from jaxdrift._numerics.modules import unchecked
from jaxdrift._numerics.tables import short_sum
from jaxdrift.losses._base import Loss, LossLike, StructuredLoss, structured
from jaxdrift.losses._custom import as_loss
from jaxdrift.losses._regions import across_sphere


class Radial(StructuredLoss):
    """`profile(‖s‖₂)` in any dimension, for a loss `profile` in one dimension."""

    profile: Loss

    def __init__(self, profile: LossLike):
        self.profile = as_loss(profile, 1)

    @property
    def _inner(self) -> StructuredLoss:
        return structured(self.profile)

    @property
    def _dimension(self) -> None:
        return None

    @property
    def _is_staircase(self) -> bool:  # type: ignore[override]
        return self._inner._is_staircase

    @property
    def _may_hide_breaks(self) -> bool:  # type: ignore[override]
        # On a grid in two or three dimensions, the profile's breakpoints are spheres that nothing follows.
        return self._inner._may_hide_breaks or not self._is_staircase

    @property
    def _is_flat_far_away(self) -> bool:
        return self._inner._is_flat_far_away

    def _flat_radius(self, dimension: int) -> Scalar | None:
        return self._inner._flat_radius(1)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        positions = self._inner._breakpoints()
        # The profile is never asked below 0, so a break there must not land on one above.
        positions = jnp.where(positions > 0, positions, 0)
        return jnp.concatenate([-positions, jnp.zeros(1), positions])

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return self._inner._at(root(short_sum(point * point))[None], slack)

    def _blurred(self, point: Point, spread: Matrix) -> Scalar:
        distance, width = across_sphere(point, spread)
        return self._inner._blurred_sample(distance[None, None], width[None, None])[0]

    @property
    def _along_ray(self) -> StructuredLoss:
        return unchecked(_OnLine, profile=self.profile)

    def _without_closure(self, dimension: int) -> Loss:
        profile = self.profile._without_closure(1)
        return self if profile is self.profile else self._with(profile=profile)


class _OnLine(Radial):
    """The same in one dimension, where the breakpoints account for what the profile's do."""

    @property
    def _may_hide_breaks(self) -> bool:  # type: ignore[override]
        return self._inner._may_hide_breaks
