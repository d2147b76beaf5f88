"""Queries, with points in d dimensions, on a game that was solved along a ray."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._core.potential import NODES_PER_AXIS, region_nodes
from jaxdrift._numerics.arrays import Matrix, Point, Scalar
from jaxdrift._numerics.failures import without_derivative
from jaxdrift._numerics.kinks import root
from jaxdrift._numerics.linear import combine, dot
from jaxdrift.losses._base import loss_at
from jaxdrift.solvers._grid.potential import GridField


class RadialField(GridField):
    """`anisotropy` holds the snapshots of ψ, as `step_with_anisotropy` defines it, if the noise may vary."""

    anisotropy: Float[Array, "levels times cells"] | None

    def coordinates(self, point: Point) -> Float[Array, " axes"]:
        return root((point * point).sum())[None]

    def loss_of_coordinates(self, coordinates: Float[Array, " axes"]) -> Scalar:
        return loss_at(self.game._loss, jnp.pad(coordinates, (0, self.game.dimension - 1)))

    def _unless_stopped(self, potential: Scalar, point: Point) -> Scalar:
        return super()._unless_stopped(potential, jnp.pad(point, (0, self.game.dimension - len(point))))

    def _at_start(self) -> Float[Array, " levels"]:
        return self.on_levels(self.snapshots, self.coordinates(self.game._origin), jnp.ones(()), 1)

    def value(self) -> Scalar:
        return self.before_deadline(self.game._origin, jnp.ones(()))

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        # The radius has no second derivative at the origin. So close to it, the potential is linear in the square.
        least, square = jax.lax.stop_gradient(self.grids.axes[-1, 0, 0] / 8) ** 2, (point * point).sum()
        is_close = square < least
        radii = jnp.stack([jnp.sqrt(jnp.where(is_close, least, square)), jnp.zeros(())])
        there, centre = jax.vmap(super().before_deadline, (0, None))(radii[:, None], theta)
        potential = jnp.where(is_close, centre + (there - centre) * (square / least), there)
        if self.anisotropy is None:
            return potential
        responses = self.on_levels(self.anisotropy, radii[:1], theta, len(self.level_weights))
        response = self.loss.baseline.scale * combine(self.level_weights, list(responses)) / radii[0] ** 2
        diffusion = self.game._diffusions[0]
        variance = jnp.trace(diffusion) / len(point)
        traceless = (diffusion - variance * jnp.eye(len(point))) / variance
        return potential + response * dot(point, dot(_to_first_order(traceless), point))

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        game, region = self.game, self.request.region
        if game.dimension <= 3:
            return region_nodes(game, region, NODES_PER_AXIS[game.dimension])
        # A mesh would not fit in memory, and the diagonal of the region meets nearly every radius that it does.
        along = jnp.linspace(-region, region, NODES_PER_AXIS[1] if region else 1)[:, None]
        return game._origin[None] + along * jnp.where(game._origin < 0, -game._deviations, game._deviations)[None]


@jax.custom_jvp
def _to_first_order(anisotropy: Matrix) -> Matrix:
    """Zero, as it is on the ray, with its own first derivative. The ray lacks the second, which is NaN."""
    return jnp.where(jnp.isnan(anisotropy), anisotropy, 0)


@_to_first_order.defjvp
def _first_order_tangent(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    return _to_first_order(*primals), tangents[0] * (1 + without_derivative(primals))
