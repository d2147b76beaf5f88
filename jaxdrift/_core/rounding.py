"""What rounding does to a potential, and keeping it in the range where floating point is accurate."""

import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxdrift._core.potential import RELATIVE_ERROR
from jaxdrift._core.problem import LimitProblem, Problem
from jaxdrift._numerics.arrays import Flag, Scalar, epsilon, float_type
from jaxdrift._numerics.checks import Check, GameError, Status
from jaxdrift._numerics.linear import dot, inverse
from jaxdrift._numerics.tables import reduce_together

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

    def for_game(self, problem: Problem) -> "Baseline":
        """What is paid on the way need not shrink with the final loss."""
        return self if problem.stays_in_range else Baseline(self.shift, jnp.ones_like(self.scale))

    def magnified(self, losses: Range, wanted: Flag) -> "Baseline":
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


def is_finite(losses: Range) -> Flag:
    return jnp.isfinite(losses[0]) & jnp.isfinite(losses[1])


def _power_of_two_in(x: Scalar) -> Scalar:
    """The largest power of two that is at most x. Scaling by it rounds nothing."""
    bits = jax.lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    digits = jnp.finfo(x.dtype).nmant
    return jax.lax.bitcast_convert_type(bits >> digits << digits, x.dtype)


USE_FLOAT64 = "turn on float64 with jax.config.update('jax_enable_x64', True), or set JAX_ENABLE_X64=1"

# The share of the loss's size beyond which a game is refused.
_SPOILED = 1e-3
WARNED_ERROR = 2e-5


class Rounding(NamedTuple):
    """A bound on the error from rounded positions, and the size of the loss where most sheep end."""

    error: Scalar
    size: Scalar

    @classmethod
    def of(cls, misplacement: Scalar, central: Range) -> "Rounding":
        """Moving every sheep by this many deviations moves the value by less than that share of the loss's range."""
        low, high = central
        size = jnp.maximum(-low, high)
        # Positions so coarse that they all coincide show no range.
        return cls(jnp.where(misplacement > 1, size + 1, misplacement * (high - low)), size)

    def check(self) -> Check:
        remedy = USE_FLOAT64 if epsilon() > 1e-10 else "scale the steps up"
        message = (
            f"start is so far from the origin that {float_type().name} cannot hold the sheep's positions, and the "
            f"value could be off by {{:.2g}}; move the game to the origin, or {remedy}"
        )
        return Check(~(self.error > _SPOILED * self.size), message, Status.SPOILED_BY_ROUNDING, (self.error,))


def position_rounding(problem: LimitProblem, central: Range) -> Rounding | None:
    """For a continuous game; None if its loss is sampled relative to the start."""
    problem = jax.lax.stop_gradient(problem)
    if problem.near_start(problem.loss)[1] is not None:
        return None
    return Rounding.of(epsilon() / 2 * dot(abs(inverse(problem.noise.spread)), abs(problem.origin)).max(), central)


def after_rounds(rounds: int) -> float:
    """The relative error after this many rounds. Most roundings cancel, but a change below half a unit in the last
    place is lost every time. The share of an eighth is from `Square`, where that is worst."""
    return epsilon() * (4 + rounds**0.5 + rounds / 8)


def check_rounds(rounds: int) -> None:
    """Refuse so many rounds that rounding could spoil the value, and warn of those that cost it digits."""
    if epsilon() / 2 * rounds > RELATIVE_ERROR:
        message = f"{float_type().name} would lose too much of each of {rounds:,} rounds to rounding; {USE_FLOAT64}"
        raise GameError(message, Status.SPOILED_BY_ROUNDING)
    error = after_rounds(rounds)
    if error > WARNED_ERROR:
        message = f"{rounds:,} rounds in {float_type().name} can leave a relative error of {error:.0e}; {USE_FLOAT64}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
