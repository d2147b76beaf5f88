"""How much space a solver must keep. All lengths are in standard deviations of the final position, per axis."""

import itertools
import math
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import Problem
from jaxdrift._numerics.arrays import Flag, Matrix, Point, Scalar
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.linear import dot
from jaxdrift._numerics.tables import reduce_together

# The boundary stays this far from any query, and from any feature of a loss that is flat beyond it.
CLEARANCE = 1.5
# A Gaussian tail beyond this is 6e-16.
ROUNDING_DEVIATIONS = 8.0

Distances = Float[Array, "paths rays"]


class Reach(eqx.Module):
    """What decides the width of a domain whose boundary has an effect of exp(−deviations²/2)."""

    deviations: Scalar | float
    drift: Point
    growth: Scalar
    features: Point | None
    scale: Scalar | None
    defined: Flag

    @property
    def speed(self) -> Point:
        """The fastest that the sheep drift, in a time of 1."""
        return self.drift

    def checks(self) -> Iterator[Check]:
        yield finite_loss(self.defined)
        yield grows_slowly_enough(self.growth < np.inf)

    @jax.jit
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

    def furthest(self) -> Point:
        """How far from the start the paths that matter end."""
        return self.drift + self.deviations + self.growth + (0 if self.features is None else self.features)

    def truncation(self, loss_range: tuple[Scalar, Scalar]) -> Scalar:
        """The error that the boundary leaves in the value."""
        scale = loss_range[1] - loss_range[0] if self.scale is None else self.scale
        return scale * jnp.exp(-(self.deviations**2) / 2) / self.deviations


def measure_reach(
    problem: Problem,
    *,
    to_axes: Matrix,
    rays: Matrix,
    total_drift: Scalar,
    deviations: float,
    flat: bool = True,
    bounds: Float[Array, " 2"] | None = None,
) -> Reach:
    """Probe the loss. `to_axes` takes a displacement to its coordinates, and row k of `rays` is the likeliest
    displacement that has coordinate k equal to 1. `flat` allows the shortcut for a loss that is constant far away.
    No sheep gets beyond the `bounds`."""
    drift = total_drift * problem.norm.either_way(to_axes)
    payments = problem.payments
    radius = payments.tail_radius(problem.dimension) if flat and payments.facts.is_flat_far_away else None
    if radius is not None:
        features = radius * jnp.linalg.norm(to_axes, axis=1) + abs(dot(to_axes, problem.origin))
        return Reach(deviations, drift, growth=jnp.ones(()), features=features, scale=None, defined=jnp.ones((), bool))

    # A loss that grows like exp(c·s) moves the paths that matter out by c, from the start or from where they drift to.
    inner, outer = np.arange(0.5, 4.5, 0.5), np.arange(0, 16.5, 0.5)
    distances = np.array([[0.0], [1]]) * drift.max() + np.concatenate([[0], inner, deviations + outer])[None]
    if len(rays) > 1:
        signs = np.array(list(itertools.product([1.0], *[[1.0, -1.0]] * (min(len(rays), 3) - 1))))
        signs = np.pad(signs, ((0, 0), (0, len(rays) - signs.shape[1])), constant_values=1)
        rays = jnp.concatenate([rays, dot(signs, rays) / len(rays) ** 0.5])
    directions = jnp.concatenate([rays, -rays])
    probes = problem.origin[None, None, None] + distances[..., None, None] * directions[None, None]
    losses = payments.sample(probes if bounds is None else jnp.clip(probes, *bounds))
    changes = abs(losses - losses[0, 0, 0])
    change = jnp.where(jnp.isfinite(changes), changes, 0).max(-1)

    damping = np.concatenate([[0], np.exp(-(inner**2) / 2), 0 * outer])[None]
    is_far = (np.arange(change.shape[1]) > len(inner))[None]
    scales, first_change = reduce_together(
        ("max", change * damping), ("min", jnp.where(is_far & (change > 0), change, jnp.inf)), axis=1
    )
    scales = jnp.where(
        scales > 0, scales, jnp.where(first_change < jnp.inf, first_change, 0) * math.exp(-(inner[-1] ** 2) / 2)
    )
    matters = jnp.log(change[:, 1 + len(inner) :]) - (outer * (deviations + outer / 2))[None] > jnp.log(scales)[:, None]
    reached = jnp.where(matters, np.append(outer[1:], np.inf)[None], 0)
    growth, _ = reduce_together(("max", reached), ("min", reached))
    return Reach(deviations, drift, growth, features=None, scale=scales[0], defined=~jnp.isnan(losses[0, 0, 0]))


def furthest_excursion(
    speed: Callable[[Distances, Scalar], tuple[Distances, Distances]], least: Float[Array, " rays"], deviations: Scalar
) -> Float[Array, " rays"]:
    """How far out along each ray a sheep can get, from `least`, with noise that is this many deviations in all.

    `speed(distances, τ)` is the outward drift there, and the noise's deviation. Against an inward drift the noise does
    most in a short burst, so it is tried over the whole time, in each quarter and in each sixteenth.
    """
    times = np.arange(0.5, 64) / 64
    bursts = np.concatenate([np.sqrt(n) * (np.floor(n * times)[:, None] == np.arange(n)) for n in (1, 4, 16)], 1)

    def advance(distances: Distances, now: tuple[Scalar, Array]) -> tuple[Distances, Distances]:
        drift, deviation = (jnp.where(jnp.isnan(each), 0, each) for each in speed(distances, now[0]))
        distances = jnp.fmax(distances + (drift + deviations * now[1][:, None] * deviation) / len(times), least[None])
        return distances, distances

    start = jnp.broadcast_to(least, (bursts.shape[1], len(least)))
    return jax.lax.scan(advance, start, (jnp.asarray(times), jnp.asarray(bursts)))[1].max((0, 1))


def grows_slowly_enough(passed: Flag) -> Check:
    return Check(
        passed,
        (
            "loss grows too fast for any grid to hold the paths that matter: faster than about exp(15·s/σ). "
            "The same limit holds for a running cost"
        ),
        Status.BAD_LOSS,
    )


def finite_loss(passed: Flag) -> Check:
    return Check(
        passed,
        (
            "loss is NaN or infinite at a point that the solver needs; define it everywhere, and if it overflows, "
            "scale it down or use float64"
        ),
        Status.BAD_LOSS,
    )
