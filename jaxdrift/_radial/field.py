"""Queries, with points in d dimensions, on a game that was solved along a ray."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._calculus.kinks import root
from jaxdrift._pde.blend import BlendedField
from jaxdrift._schemes.continuous_field import region_nodes
from jaxdrift._validation.arrays import Point, Scalar


class RadialField(BlendedField):
    def coordinates(self, point: Point) -> Float[Array, " axes"]:
        return root((point * point).sum())[None]

    def value(self) -> Scalar:
        return self.before_deadline(self.game._origin, jnp.ones(()))

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        # The radius has no second derivative at the origin. So close to it, the potential is linear in the square.
        least, square = jax.lax.stop_gradient(self.grids.axes[-1, 0, 0] / 8) ** 2, (point * point).sum()
        is_close = square < least
        radii = jnp.stack([jnp.sqrt(jnp.where(is_close, least, square)), jnp.zeros(())])
        there, centre = jax.vmap(super().before_deadline, (0, None))(radii[:, None], theta)
        return jnp.where(is_close, centre + (there - centre) * (square / least), there)

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        game, region = self.game, self.request.region
        if game.dimension <= 3:
            return region_nodes(game, region, {1: 601, 2: 121, 3: 41}[game.dimension])
        # A mesh would not fit in memory, and the diagonal of the region meets nearly every radius that it does.
        along = jnp.linspace(-region, region, 601 if region else 1)[:, None]
        return game._origin[None] + along * jnp.where(game._origin < 0, -game._deviations, game._deviations)[None]
