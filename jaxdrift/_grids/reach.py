"""How much space a solver must keep. All lengths are in standard deviations of the final position, per axis."""

from collections.abc import Iterator

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._games.common import AbstractGame
from jaxdrift._numerics.arrays import Matrix, Point, Scalar
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.linear import dot

# The boundary stays this far from any query, and from any feature of a loss that is flat beyond it.
CLEARANCE = 1.5


class Reach(eqx.Module):
    """What decides the width of a domain whose boundary has an effect of exp(−deviations²/2)."""

    deviations: float = eqx.field(static=True)
    drift: Point
    growth: Scalar
    features: Point | None
    scale: Scalar | None
    defined: Bool[Array, ""]

    def half_width(self, region: Point | float) -> Point:
        """The half-width that answers queries this far from the start."""
        anywhere = region + self.drift + self.deviations + self.growth
        if self.features is None:
            return anywhere
        # Where the loss is flat, the boundary matters only to a sheep that touches it and then comes back to a feature.
        # The drift opposes one of the two legs, so by Girsanov's theorem it helps only with the net distance.
        net = self.features + region
        help_from_drift = jnp.minimum(self.drift, jnp.hypot(self.deviations, net) - self.deviations)
        there_and_back = (self.deviations + help_from_drift + net) / 2
        return jnp.minimum(anywhere, jnp.maximum(there_and_back, jnp.maximum(self.features, region) + CLEARANCE))

    def truncation(self, loss_range: Float[Array, " 2"]) -> Scalar:
        """The error that the boundary leaves in the value."""
        scale = loss_range[1] - loss_range[0] if self.scale is None else self.scale
        return scale * np.exp(-(self.deviations**2) / 2) / self.deviations


def measure_reach(
    game: AbstractGame, *, to_axes: Matrix, rays: Matrix, total_drift: Scalar, deviations: float
) -> Reach:
    """Probe the loss. `to_axes` takes a displacement to its coordinates, and row k of `rays` is the likeliest
    displacement that has coordinate k equal to 1."""
    drift = total_drift * game.norm._either_way(to_axes)
    radius = game.loss._flat_radius(game.dimension)
    if radius is not None:
        features = radius * jnp.linalg.norm(to_axes, axis=1) + abs(dot(to_axes, game._origin))
        return Reach(deviations, drift, growth=jnp.ones(()), features=features, scale=None, defined=jnp.ones((), bool))

    # A loss that grows like exp(c·s) moves the paths that matter out by c, from the start or from where they drift to.
    inner, outer = np.arange(0.5, 4.5, 0.5), np.arange(0, 16.5, 0.5)
    distances = jnp.stack([jnp.zeros(()), drift.max()])[:, None] + np.concatenate([[0], inner, deviations + outer])
    if len(rays) > 1:
        rays = jnp.concatenate([rays, rays.sum(0, keepdims=True) / np.sqrt(len(rays))])
    losses = game.loss._sample(game._origin + distances[..., None, None] * jnp.concatenate([rays, -rays]))
    change = jnp.nan_to_num(abs(losses - losses[0, 0, 0]), nan=0, posinf=0).max(-1)
    near, far = change[:, 1 : 1 + len(inner)], change[:, 1 + len(inner) :]
    first_change = jnp.where(far > 0, far, far.max(1, keepdims=True)).min(1)
    scales = (near * np.exp(-(inner**2) / 2)).max(1)
    scales = jnp.where(scales > 0, scales, first_change * np.exp(-(inner[-1] ** 2) / 2))
    matters = jnp.log(far) - outer * (deviations + outer / 2) > jnp.log(scales)[:, None]
    growth = jnp.where(matters, np.append(outer[1:], np.inf), 0).max()
    return Reach(deviations, drift, growth, features=None, scale=scales[0], defined=~jnp.isnan(losses[0, 0]).any())


def loss_checks(reach: Reach) -> Iterator[Check]:
    yield finite_loss(reach.defined)
    yield Check(
        reach.growth < np.inf,
        lambda: "loss grows too fast for any grid to hold the paths that matter: faster than about exp(15·s/σ)",
        Status.BAD_LOSS,
    )


def finite_loss(passed: Bool[Array, ""]) -> Check:
    return Check(
        passed,
        lambda: (
            "loss is NaN or infinite at a point that the solver needs; define it everywhere, and if it overflows, "
            "scale it down or use float64"
        ),
        Status.BAD_LOSS,
    )
