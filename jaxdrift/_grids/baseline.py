"""Keeping the potential in the range where floating point is accurate."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Scalar


class Baseline(eqx.Module):
    """A shift and a scale that are taken off the loss before the time loop, and put back after it.

    The game commutes with both. Without the shift, a round's change in a large loss falls below float32's last place.
    """

    shift: Scalar
    scale: Scalar

    def __init__(self, losses: Float[Array, "*grid"], central: Float[Array, "*centre"]):
        losses, central = jax.lax.stop_gradient((losses, central))
        # A shift costs small values their relative accuracy, so it is the least that will do, and only where it helps.
        nearest = jnp.clip(0, central.min(), central.max())
        self.shift = jnp.where(abs(nearest) > jnp.ptp(central), nearest, 0)
        largest = abs(losses - self.shift).max()
        self.scale = jnp.where(largest > 0, jnp.ldexp(1.0, jnp.minimum(jnp.frexp(largest)[1], 0)), 1)

    def remove(self, losses: Float[Array, "*grid"]) -> Float[Array, "*grid"]:
        return (losses - self.shift) / self.scale

    def restore(self, potential: Float[Array, "*grid"]) -> Float[Array, "*grid"]:
        return potential * self.scale + self.shift
