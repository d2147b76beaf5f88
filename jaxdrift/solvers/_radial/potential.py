"""Queries, with points in d dimensions, on a game that was solved along a ray."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._core.potential import NODES_PER_AXIS, LimitPotential
from jaxdrift._numerics.arrays import Flag, Point, Scalar
from jaxdrift._numerics.failures import straight_through, without_second_derivative
from jaxdrift._numerics.linear import combine, dot
from jaxdrift.solvers._grid.potential import GridPotential
from jaxdrift.solvers._radial.ray import radius_of


class RadialPotential(LimitPotential):
    """`anisotropy` holds the snapshots of ψ, as `step_with_anisotropy` defines it, if the noise may vary."""

    ray: GridPotential
    anisotropy: Float[Array, "levels times cells"] | None

    def stops(self, point: Point, time: Scalar) -> Scalar:
        return self.ray.stops(radius_of(point), time)

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        return self.ray.error(radius_of(point), time)

    def query_errors(self, point: Point, time: Scalar) -> tuple[Scalar, Scalar] | None:
        return self.ray.query_errors(radius_of(point), time)

    def payoff_range(self) -> Scalar:
        return self.ray.payoff_range()

    def differentiable_in_loss(self) -> Flag:
        return self.ray.differentiable_in_loss()

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        origin, deviations, region = self.problem.origin, self.problem.noise.deviations, self.request.region
        if len(origin) <= 3:
            return super().nodes(time)
        # A mesh would not fit in memory, and the diagonal of the region meets nearly every radius that it does.
        along = jnp.linspace(-region, region, NODES_PER_AXIS[1] if region else 1)[:, None]
        return origin[None] + along * jnp.where(origin < 0, -deviations, deviations)[None]

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        # The radius has no second derivative at the origin. So close to it, the potential is linear in the square.
        least, square = jax.lax.stop_gradient(self.ray.grids.axes[-1, 0, 0] / 8) ** 2, (point * point).sum()
        is_close = square < least
        radii = jnp.stack([jnp.sqrt(jnp.where(is_close, least, square)), jnp.zeros(())])
        there, centre = jax.vmap(self.ray.before_deadline, (0, None))(radii[:, None], theta)
        potential = jnp.where(is_close, centre + (there - centre) * (square / least), there)
        if self.anisotropy is None:
            return potential
        responses = self.ray.on_levels(self.anisotropy, radii[:1], theta, len(self.ray.level_weights))
        response = self.ray.loss.baseline.scale * combine(self.ray.level_weights, list(responses)) / radii[0] ** 2
        diffusion = self.problem.noise.matrices[0]
        variance = jnp.trace(diffusion) / len(point)
        traceless = (diffusion - variance * jnp.eye(len(point))) / variance
        # It is zero on the ray, which has its first derivative and lacks the second.
        traceless = straight_through(0 * traceless, traceless) + without_second_derivative(traceless)
        return potential + response * dot(point, dot(traceless, point))
