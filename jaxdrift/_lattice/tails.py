"""Small values. A band of 8 deviations leaves an error of 10⁻¹⁵ of the loss, which can be all of a tail.

The boundary of a `Reach` with k deviations has an effect of exp(−k²/2). A value of about exp(−z²/2) keeps nine digits
if k² = z² + 6.4². Before the solve, z comes from how far the sheep must go to reach a change in the loss.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._lattice.window import likeliest_rays
from jaxdrift._schemes.reach import ROUNDING_DEVIATIONS, Reach
from jaxdrift._validation.arrays import Scalar, epsilon, float_type


def underflow_deviations() -> float:
    """The Gaussian tail beyond this is below the least float."""
    return math.sqrt(-2 * math.log(np.finfo(float_type()).tiny))


def tail_deviations(game: DiscreteGame, reach: Reach, region: float) -> Scalar:
    """z, for the least potential in the region."""
    if reach.features is not None:
        return region + (reach.drift + reach.features).max()
    distances, rays = np.arange(0, math.ceil(underflow_deviations()) + 1.0), likeliest_rays(game)
    losses = game._stakes._sample(
        game._origin[None, None] + distances[:, None, None] * jnp.concatenate([rays, -rays])[None]
    )
    return region + reach.drift.max() + jnp.where(losses != losses[0, 0], distances[:, None], distances[-1]).min()


def deviations_of(share: Scalar) -> Scalar:
    """z, for a value that is this share of the loss's size."""
    return jnp.sqrt(-2 * jnp.log(jnp.minimum(share, 1)))


def for_tail(reach: Reach, tail: Scalar) -> Reach:
    """The reach that keeps the digits of a value this many deviations out."""
    digits = math.sqrt(-2 * math.log(max(1.2e-9, epsilon())))
    needed = jnp.hypot(jnp.minimum(tail, underflow_deviations()), digits)
    return dataclasses.replace(reach, deviations=jnp.maximum(needed, ROUNDING_DEVIATIONS))
