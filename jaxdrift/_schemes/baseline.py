"""Keeping the potential in the range where floating point is accurate."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxdrift._calculus.tables import reduce_together
from jaxdrift._games.common import AbstractGame
from jaxdrift._validation.arrays import Scalar

Range = tuple[Scalar, Scalar]


class Baseline(eqx.Module):
    """A shift and a scale that are taken off the loss before the time loop, and put back after it.

    The game commutes with both. Without the shift, a round's change in a large loss falls below float32's last place.
    """

    shift: Scalar
    scale: Scalar

    def remove(self, losses: Float[Array, "*grid"]) -> Float[Array, "*grid"]:
        """A loss that is not finite fails its game, and would only slow the loop."""
        return jnp.where(jnp.isfinite(losses), (losses - self.shift) / self.scale, 0)

    def restore(self, potential: Float[Array, "*grid"]) -> Float[Array, "*grid"]:
        return potential * self.scale + self.shift

    def for_game(self, game: AbstractGame) -> "Baseline":
        """A running cost does not shrink with the loss."""
        return self if game.running_cost is None else Baseline(self.shift, jnp.ones_like(self.scale))

    def magnified(self, losses: Range, wanted: Bool[Array, ""]) -> "Baseline":
        """If that is `wanted`, with the largest potential near the largest number whose square is finite."""
        largest, limits = jnp.maximum(losses[1] - self.shift, self.shift - losses[0]), jnp.finfo(self.scale.dtype)
        scale = _power_of_two_in(largest) * 2.0 ** (24 - limits.maxexp // 2)
        return Baseline(
            self.shift, jnp.where(wanted & (scale >= limits.tiny) & (scale < self.scale), scale, self.scale)
        )


def measure_baseline(losses: Float[Array, "*grid"], central: Bool[ArrayLike, "*grid"]) -> tuple[Baseline, Range, Range]:
    """The baseline, the range of the losses, and their range in the `central` cells, where most sheep end."""
    losses = jnp.where(jnp.isnan(losses), jnp.inf, losses)
    least, most, low, high = reduce_together(
        ("min", losses),
        ("max", losses),
        ("min", jnp.where(central, losses, jnp.inf)),
        ("max", jnp.where(central, losses, -jnp.inf)),
    )
    # A shift costs small values their relative accuracy, so it is the least that will do, and only where it helps.
    nearest = jnp.minimum(jnp.maximum(low, 0), high)
    shift = jnp.where(abs(nearest) > high - low, nearest, 0)
    largest = jnp.minimum(jnp.maximum(most - shift, shift - least), 1)
    scale = jnp.where(largest >= jnp.finfo(losses.dtype).tiny, _power_of_two_in(largest), 1)
    return Baseline(shift, scale), (least, most), (low, high)


def is_finite(losses: Range) -> Bool[Array, ""]:
    return jnp.isfinite(losses[0]) & jnp.isfinite(losses[1])


def _power_of_two_in(x: Scalar) -> Scalar:
    """The largest power of two that is at most x. Scaling by it rounds nothing."""
    bits = jax.lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    digits = jnp.finfo(x.dtype).nmant
    return jax.lax.bitcast_convert_type(bits >> digits << digits, x.dtype)
